"""How to build and launch a user's kernel, read from a table of a kernel set."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from cktune.errors import InputError, unknown_name
from cktune.model.arch import Backend
from cktune.model.expressions import Expression
from cktune.model.plan import Slot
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
SCALAR_FORMATS = {
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "fp16": "e",
    "fp32": "f",
    "fp64": "d",
    "bool": "?",
}
_C_SPELLINGS = {
    "int": "int32",
    "unsigned": "uint32",
    "long": "int64",
    "size_t": "uint64",
    "half": "fp16",
    "float": "fp32",
    "double": "fp64",
}
_BACKENDS = {".cu": Backend.CUDA, ".cuh": Backend.CUDA, ".hip": Backend.HIP}
_REQUIRED = ("source", "entry", "dtype", "layout", "arguments")
_OPTIONAL = (
    "name",
    "b_dtype",
    "out_dtype",
    "constants",
    "constraints",
    "grid",
    "block",
    "shared_bytes",
    "workspace_bytes",
    "alignment",
    "include_dirs",
    "flags",
)
_REFUSED_FLAGS = {
    r"--?(arch|gencode|generate-code|code|gpu-architecture|gpu-code|offload-arch)(=.*)?": (
        "cktune sets the target, from the device or --arch"
    ),
    r"-dc|-rdc(=true)?|--relocatable-device-code(=true)?|-fgpu-rdc": "device code is not linked",
    r"--?std=(c|gnu)\+\+(98|03|11|14)": "the file is compiled as C++17 or later",
}
_MOST_COMBINATIONS = 100_000


class ScalarArgument(NamedTuple):
    kind: str
    """A key of SCALAR_FORMATS."""
    value: Expression


@dataclass(frozen=True)
class Recipe:
    name: str
    source: Path
    entry: str
    """The function, with any template arguments."""
    types: tuple[DataType, DataType, DataType]
    layout: Layout
    constants: tuple[tuple[str, tuple[Value, ...]], ...]
    constraints: tuple[Expression, ...]
    grid: tuple[Expression, ...]
    block: tuple[Expression, ...]
    shared_bytes: Expression
    workspace_bytes: Expression
    arguments: tuple[Slot | ScalarArgument, ...]
    alignment: int
    flags: tuple[str, ...]
    table: Mapping[str, Any] = field(compare=False, repr=False)
    """What it was read from, with absolute paths, so that it reads back from anywhere."""

    @classmethod
    def read(cls, table: Mapping[str, Any], folder: Path) -> Self:
        """Relative paths start at `folder`."""
        if unknown := [name for name in table if name not in (*_REQUIRED, *_OPTIONAL)]:
            raise unknown_name("field for a source", unknown[0], (*_REQUIRED, *_OPTIONAL, "arch"))
        if absent := [name for name in _REQUIRED if name not in table]:
            raise InputError(f"a kernel with a source needs `{absent[0]}`.")
        source = _path(folder, table["source"], "source", is_folder=False)
        includes = [
            _path(folder, name, "include folder", is_folder=True)
            for name in _several(table.get("include_dirs", ()))
        ]
        entry, constants = str(table["entry"]).strip(), _constants(table.get("constants", {}))
        if not (function := re.fullmatch(r"(?:\w*::)*(\w+)\s*(<.*>)?", entry)):
            raise InputError(f"entry is {entry!r}. Name a function, such as gemm or gemm<TILE>.")
        if not re.fullmatch(r"[\w-]{1,64}", name := str(table.get("name", function[1])), re.ASCII):
            raise InputError(f"name is {name!r}. Use up to 64 letters, digits, _ and -.")
        known = (*PROBLEM_NAMES, *dict(constants))
        dtype = DataType.of(table["dtype"])
        return cls(
            name=name,
            source=source,
            entry=entry,
            types=(
                dtype,
                DataType.of(table.get("b_dtype", dtype)),
                DataType.of(table.get("out_dtype", dtype.default_output)),
            ),
            layout=Layout(table["layout"]),
            constants=constants,
            constraints=_expressions(table.get("constraints", ()), known),
            grid=_dimensions(table, "grid", known),
            block=_dimensions(table, "block", known),
            shared_bytes=Expression.parse(table.get("shared_bytes", 0), known),
            workspace_bytes=Expression.parse(table.get("workspace_bytes", 0), known),
            arguments=_arguments(table, known),
            alignment=_alignment(table.get("alignment", 1)),
            flags=(*(f"-I{path}" for path in includes), *_flags(table.get("flags", ()))),
            table=_portable(table, source, includes),
        )

    @property
    def backend(self) -> Backend:
        """What the source's ending suggests."""
        return _BACKENDS.get(self.source.suffix.lower(), Backend.CPU)

    @property
    def mentioned(self) -> set[str]:
        """The variables that the kernel reads, or that a constraint such as `beta == 1` fixes."""
        scalars = [a.value for a in self.arguments if isinstance(a, ScalarArgument)]
        fixed = {name for rule in self.constraints for name in rule.names & {"alpha", "beta"}}
        return fixed.union(*(expression.names for expression in (*scalars, *self.grid)))

    def combinations(self) -> Iterator[Constants]:
        """The constants' values that pass every constraint on constants alone."""
        names = [name for name, _ in self.constants]
        rules = [rule for rule in self.constraints if rule.names <= set(names)]
        for values in itertools.product(*(values for _, values in self.constants)):
            chosen = dict(zip(names, values, strict=True))
            if all(rule(chosen) for rule in rules):
                yield tuple(chosen.items())


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _path(folder: Path, name: Any, what: str, is_folder: bool) -> Path:
    path = Path(os.path.realpath(folder / Path(name).expanduser()))
    if not (os.path.isdir if is_folder else os.path.isfile)(path):
        raise InputError(f"the {what} {path} does not exist.")
    if re.search(r'["\n\\]', str(path)):
        raise InputError(f"a compiler cannot include {str(path)!r}. Rename it.")
    return path


def _constants(table: Any) -> tuple[tuple[str, tuple[Value, ...]], ...]:
    if not isinstance(table, Mapping):
        raise InputError("constants must be a table, such as { TILE = [16, 32] }.")
    constants = {name: tuple(dict.fromkeys(_several(values))) for name, values in table.items()}
    for name, values in constants.items():
        if not (name.isidentifier() and name.isascii()) or name in PROBLEM_NAMES:
            raise InputError(f"{name!r} cannot name a constant.")
        words = [re.fullmatch(r"[\w:.+-]+", v, re.ASCII) for v in values if isinstance(v, str)]
        if not values or not all(words) or not all(isinstance(v, Value) for v in values):
            raise InputError(f"the values of {name} must be whole numbers, booleans or words.")
    if math.prod(map(len, constants.values())) > _MOST_COMBINATIONS:
        raise InputError(f"the constants have over {_MOST_COMBINATIONS:,} combinations.")
    return tuple(sorted(constants.items()))


def _expressions(value: Any, known: Collection[str]) -> tuple[Expression, ...]:
    return tuple(Expression.parse(item, known) for item in _several(value))


def _dimensions(
    table: Mapping[str, Any], name: str, known: Collection[str]
) -> tuple[Expression, ...]:
    if len(sizes := _expressions(table.get(name, ()), known)) > 3:
        raise InputError(f"{name} has {len(sizes)} dimensions, and may have up to three.")
    return sizes


def _arguments(
    table: Mapping[str, Any], known: Collection[str]
) -> tuple[Slot | ScalarArgument, ...]:
    if not isinstance(table["arguments"], list | tuple):
        raise InputError('arguments must be a list, such as ["a", "b", "c", "m", "n", "k"].')
    arguments = tuple(_argument(str(text).strip(), known) for text in table["arguments"])
    needed = [Slot.A, Slot.B, Slot.C]
    if "workspace_bytes" in table:
        needed.append(Slot.WORKSPACE)
    if absent := [slot for slot in needed if slot not in arguments]:
        raise InputError(f'arguments lacks "{absent[0].name.lower()}".')
    if Slot.WORKSPACE in arguments and Slot.WORKSPACE not in needed:
        raise InputError('the argument "workspace" needs `workspace_bytes`.')
    return arguments


def _argument(text: str, known: Collection[str]) -> Slot | ScalarArgument:
    if text.upper() in ("A", "B", "C", "WORKSPACE") and text not in known:
        return Slot[text.upper()]
    cast = re.fullmatch(r"(\w+)\s*\((.*)\)", text)
    if cast and (kind := _C_SPELLINGS.get(cast[1], cast[1].removesuffix("_t"))) in SCALAR_FORMATS:
        return ScalarArgument(kind, Expression.parse(cast[2], known))
    value = Expression.parse(text, known)
    return ScalarArgument("fp32" if value.names & {"alpha", "beta"} else "int32", value)


def _flags(value: Any) -> list[str]:
    flags = shlex.split(value) if isinstance(value, str) else list(map(str, value))
    for pattern, cause in _REFUSED_FLAGS.items():
        if flag := next((flag for flag in flags if re.fullmatch(pattern, flag)), None):
            raise InputError(f"remove the flag {flag}: {cause}.")
    return flags


def _alignment(value: Any) -> int:
    if type(value) is not int or value not in (1 << power for power in range(9)):
        raise InputError(f"alignment is {value!r}, and must be a power of two up to 256 bytes.")
    return value


def _portable(table: Mapping[str, Any], source: Path, includes: list[Path]) -> dict[str, Any]:
    types = {name: DataType.of(value) for name, value in table.items() if name.endswith("dtype")}
    constants = {name: _several(values) for name, values in table.get("constants", {}).items()}
    paths = {"source": str(source), "include_dirs": list(map(str, includes))}
    return {**table, **types, **paths, "constants": constants}
