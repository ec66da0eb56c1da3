"""What the table of any user's kernel states, whether it names a source or a Python function."""

import itertools
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cktune.errors import InputError, unknown_name
from cktune.model.expressions import Expression
from cktune.model.types import DataType, Layout

Value = int | str
Constants = tuple[tuple[str, Value], ...]

PROBLEM_NAMES = (
    "m",
    "n",
    "k",
    "batch",
    "alpha",
    "beta",
    "lda",
    "ldb",
    "ldc",
    "stride_a",
    "stride_b",
    "stride_c",
)
_REQUIRED = "dtype", "layout"
_OPTIONAL = "name", "b_dtype", "out_dtype", "constants", "constraints", "alignment"
_MOST_COMBINATIONS = 100_000


@dataclass(frozen=True)
class Recipe(ABC):
    name: str
    source: Path
    entry: str
    """The function, with any template arguments."""
    types: tuple[DataType, DataType, DataType]
    layout: Layout
    constants: tuple[tuple[str, tuple[Value, ...]], ...]
    constraints: tuple[Expression, ...]
    alignment: int
    table: Mapping[str, Any] = field(compare=False, repr=False)
    """What it was read from, with absolute paths, so that it reads back from anywhere."""

    @property
    @abstractmethod
    def default_arch(self) -> str:
        """What it serves if its table has no `arch`."""

    def combinations(self) -> Iterator[Constants]:
        """The constants' values that pass every constraint on constants alone."""
        names = [name for name, _ in self.constants]
        rules = [rule for rule in self.constraints if rule.names <= set(names)]
        for values in itertools.product(*(values for _, values in self.constants)):
            chosen = dict(zip(names, values, strict=True))
            if all(rule(chosen) for rule in rules):
                yield tuple(chosen.items())


def check_fields(
    table: Mapping[str, Any], kind: str, required: Sequence[str], optional: Sequence[str]
) -> None:
    """`required` and `optional` are the fields that only this kind of kernel has."""
    known = *required, *_REQUIRED, *_OPTIONAL, *optional
    if unknown := [name for name in table if name not in known]:
        raise unknown_name(f"field for {kind}", unknown[0], (*known, "arch"))
    if absent := [name for name in (*required, *_REQUIRED) if name not in table]:
        raise InputError(f"{kind} needs `{absent[0]}`.")


def shared_fields(
    table: Mapping[str, Any], function: str, absolute_paths: Mapping[str, Any]
) -> dict[str, Any]:
    """The fields of a Recipe, other than its source and entry."""
    if not re.fullmatch(r"[\w-]{1,64}", name := str(table.get("name", function)), re.ASCII):
        raise InputError(f"name is {name!r}. Use up to 64 letters, digits, _ and -.")
    constants, dtype = _constants(table.get("constants", {})), DataType.of(table["dtype"])
    return {
        "name": name,
        "types": (
            dtype,
            DataType.of(table.get("b_dtype", dtype)),
            DataType.of(table.get("out_dtype", dtype.default_output)),
        ),
        "layout": Layout(table["layout"]),
        "constants": constants,
        "constraints": expressions(
            table.get("constraints", ()), (*PROBLEM_NAMES, *dict(constants))
        ),
        "alignment": _alignment(table.get("alignment", 1)),
        "table": _portable(table, absolute_paths),
    }


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def existing_path(folder: Path, name: Any, what: str, is_folder: bool) -> Path:
    path = Path(os.path.realpath(folder / Path(name).expanduser()))
    if not (os.path.isdir if is_folder else os.path.isfile)(path):
        raise InputError(f"the {what} {path} does not exist.")
    return path


def _constants(table: Any) -> tuple[tuple[str, tuple[Value, ...]], ...]:
    if not isinstance(table, Mapping):
        raise InputError("constants must be a table, such as { TILE = [16, 32] }.")
    constants = {name: tuple(dict.fromkeys(listed(values))) for name, values in table.items()}
    for name, values in constants.items():
        if not (name.isidentifier() and name.isascii()) or name in PROBLEM_NAMES:
            raise InputError(f"{name!r} cannot name a constant.")
        words = [re.fullmatch(r"[\w:.+-]+", v, re.ASCII) for v in values if isinstance(v, str)]
        if not values or not all(words) or not all(isinstance(v, Value) for v in values):
            raise InputError(f"the values of {name} must be whole numbers, booleans or words.")
    if math.prod(map(len, constants.values())) > _MOST_COMBINATIONS:
        raise InputError(f"the constants have over {_MOST_COMBINATIONS:,} combinations.")
    return tuple(sorted(constants.items()))


def expressions(value: Any, known: Collection[str]) -> tuple[Expression, ...]:
    return tuple(Expression.parse(item, known) for item in listed(value))


def _alignment(value: Any) -> int:
    if type(value) is not int or value not in (1 << power for power in range(9)):
        raise InputError(f"alignment is {value!r}, and must be a power of two up to 256 bytes.")
    return value


def _portable(table: Mapping[str, Any], paths: Mapping[str, Any]) -> dict[str, Any]:
    types = {name: DataType.of(value) for name, value in table.items() if name.endswith("dtype")}
    constants = {name: listed(values) for name, values in table.get("constants", {}).items()}
    return {**table, **types, **paths, "constants": constants}
