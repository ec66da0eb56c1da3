"""The operations that this process knows."""

from __future__ import annotations

import importlib
import re
from functools import cache
from typing import TYPE_CHECKING, Any

from cktune.errors import InputError, unknown_name
from cktune.model.types import Layout

if TYPE_CHECKING:
    from cktune.model.operation import Operation

DEFAULT_OP = "gemm"
"""What a file, a kernel set or a command means when it names no operation."""

_BUILT_IN = DEFAULT_OP, "conv", "elementwise", "grouped", "moe"
"""Each is `OPERATION` in ops/NAME/operation.py, which is imported on first use."""
_registered: dict[str, Operation[Any]] = {}


def register_operation(operation: Operation[Any]) -> None:
    """Call it as its module is imported, since that is how a worker process learns of it."""
    name = operation.name
    if not re.fullmatch(r"[a-z][a-z0-9]*", name):  # It goes into kernels' ids and names.
        raise InputError(f"An operation's name is lower-case letters and digits, not {name!r}.")
    if name in operation_names():
        raise InputError(f"There is already an operation called {name}.")
    _registered[name] = operation


def operation_names() -> tuple[str, ...]:
    return *_BUILT_IN, *_registered


def operations() -> tuple[Operation[Any], ...]:
    return *map(_built_in, _BUILT_IN), *_registered.values()


def operation_named(name: object) -> Operation[Any]:
    """Letter case is free."""
    plain = str(name).strip().lower()
    if plain in _BUILT_IN:
        return _built_in(plain)
    if plain not in _registered:
        raise unknown_name("op", name, operation_names())
    return _registered[plain]


@cache
def default_op_for(layout: Layout) -> str:
    """The first operation that lists the layout. An id or a set may leave that one unsaid."""
    return next(name for name in operation_names() if layout in operation_named(name).layouts)


@cache
def _built_in(name: str) -> Operation[Any]:
    operation: Operation[Any] = importlib.import_module(f"cktune.ops.{name}.operation").OPERATION
    return operation
