"""The list of families, and the rules that hold for all of them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.kernels.cpu import Cpu
from cktune.kernels.elementwise import Elementwise
from cktune.kernels.family import Family, Fields, Knob
from cktune.kernels.hopper.family import Hopper
from cktune.kernels.multistage.family import Multistage
from cktune.kernels.patch.family import Patch
from cktune.kernels.tile.family import Tile
from cktune.model.arch import architecture, architectures
from cktune.model.key import KernelKey, Shape, default_fields
from cktune.model.types import Op

FAMILIES: tuple[Family[Any], ...] = (Hopper(), Tile(), Multistage(), Cpu(), Patch(), Elementwise())
"""Where several serve an architecture, the one that suits most problems comes first."""


class Space(NamedTuple):
    """One family's kernels for one kind of problem, on one architecture."""

    family: Family[Any]
    arch: str
    knobs: Mapping[str, Knob]

    def choices(self, name: str, earlier: Fields) -> Sequence[Any]:
        knob = self.knobs[name]
        return knob(earlier) if callable(knob) else knob

    def violation(self, key: KernelKey) -> str | None:
        fields, kernels = key.fields, f"{self.family.name} kernels"
        for name in ("dtype", "layout", "direction", "pipeline", "b_dtype", "out_dtype"):
            if name in self.knobs and fields[name] not in (legal := self.choices(name, fields)):
                return f"{kernels} have {name} {' or '.join(legal)}, not {fields[name]}"
        # No knob is a label: a field that would change nothing is refused.
        for name, default in default_fields(key.signature.dtype).items():
            if fields[name] != default and name not in self.knobs:
                return f"{kernels} have only {name} {default}"
        for name, value in fields.items():
            if name == "split_k" and value < 1:
                return "split_k must be at least 1"
            if (type(value) is Shape and min(value) < 1) or (type(value) is int and value < 0):
                return f"{name} cannot be {value}"
        return self.family.violation(key)


@cache
def spaces(arch_name: str, op: Op = Op.GEMM) -> tuple[Space, ...]:
    arch = architecture(arch_name)
    found = tuple(Space(f, arch.name, f.knobs(arch, op)) for f in FAMILIES if f.serves(arch, op))
    if not found:
        raise InputError(
            f"cktune has no kernels for {arch.name}. It has for {', '.join(served_archs())}."
        )
    return found


def served_archs() -> list[str]:
    archs = architectures().items()
    return [name for name, arch in archs if any(f.serves(arch, Op.GEMM) for f in FAMILIES)]


def space_for(arch: str, pipeline: object, op: Op = Op.GEMM) -> Space:
    """A pipeline belongs to one family. The first family answers for any other value."""
    candidates = spaces(arch, op)
    return next((s for s in candidates if pipeline in s.choices("pipeline", {})), candidates[0])


def space_of(key: KernelKey) -> Space:
    return space_for(key.arch, key.algorithm.pipeline, key.signature.op)
