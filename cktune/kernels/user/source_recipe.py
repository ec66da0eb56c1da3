"""How to build and launch a user's CUDA, HIP or C++ kernel, read from a table of a kernel set."""

import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from cktune.errors import InputError
from cktune.kernels.user.recipe import (
    PROBLEM_NAMES,
    Recipe,
    check_fields,
    existing_path,
    expressions,
    listed,
    shared_fields,
)
from cktune.model.arch import Backend
from cktune.model.expressions import Expression
from cktune.model.plan import Slot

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
_REQUIRED = "source", "entry", "arguments"
_OPTIONAL = "grid", "block", "shared_bytes", "workspace_bytes", "include_dirs", "flags"
_REFUSED_FLAGS = {
    r"--?(arch|gencode|generate-code|code|gpu-architecture|gpu-code|offload-arch)(=.*)?": (
        "cktune sets the target, from the device or --arch"
    ),
    r"-dc|-rdc(=true)?|--relocatable-device-code(=true)?|-fgpu-rdc": "device code is not linked",
    r"--?std=(c|gnu)\+\+(98|03|11|14)": "the file is compiled as C++17 or later",
}


class ScalarArgument(NamedTuple):
    kind: str
    """A key of SCALAR_FORMATS."""
    value: Expression


@dataclass(frozen=True)
class SourceRecipe(Recipe):
    grid: tuple[Expression, ...]
    block: tuple[Expression, ...]
    shared_bytes: Expression
    workspace_bytes: Expression
    arguments: tuple[Slot | ScalarArgument, ...]
    flags: tuple[str, ...]

    @classmethod
    def read(cls, table: Mapping[str, Any], folder: Path) -> Self:
        """Relative paths start at `folder`."""
        check_fields(table, "a source", _REQUIRED, _OPTIONAL)
        source = _includable(folder, table["source"], "source", is_folder=False)
        includes = [
            _includable(folder, name, "include folder", is_folder=True)
            for name in listed(table.get("include_dirs", ()))
        ]
        entry = str(table["entry"]).strip()
        if not (function := re.fullmatch(r"(?:\w*::)*(\w+)\s*(<.*>)?", entry)):
            raise InputError(f"entry is {entry!r}. Name a function, such as gemm or gemm<TILE>.")
        paths = {"source": str(source), "include_dirs": list(map(str, includes))}
        shared = shared_fields(table, function[1], paths)
        known = (*PROBLEM_NAMES, *dict(shared["constants"]))
        return cls(
            **shared,
            source=source,
            entry=entry,
            grid=_dimensions(table, "grid", known),
            block=_dimensions(table, "block", known),
            shared_bytes=Expression.parse(table.get("shared_bytes", 0), known),
            workspace_bytes=Expression.parse(table.get("workspace_bytes", 0), known),
            arguments=_arguments(table, known),
            flags=(*(f"-I{path}" for path in includes), *_flags(table.get("flags", ()))),
        )

    @property
    def default_arch(self) -> str:
        """What the source's ending suggests."""
        return _BACKENDS.get(self.source.suffix.lower(), Backend.CPU)

    @property
    def mentioned(self) -> set[str]:
        """The variables that the kernel reads, or that a constraint such as `beta == 1` fixes."""
        scalars = [a.value for a in self.arguments if isinstance(a, ScalarArgument)]
        fixed = {name for rule in self.constraints for name in rule.names & {"alpha", "beta"}}
        return fixed.union(*(expression.names for expression in (*scalars, *self.grid)))


def _includable(folder: Path, name: Any, what: str, is_folder: bool) -> Path:
    path = existing_path(folder, name, what, is_folder)
    if re.search(r'["\n\\]', str(path)):
        raise InputError(f"a compiler cannot include {str(path)!r}. Rename it.")
    return path


def _dimensions(
    table: Mapping[str, Any], name: str, known: Collection[str]
) -> tuple[Expression, ...]:
    if len(sizes := expressions(table.get(name, ()), known)) > 3:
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
