"""What a bundle stores of a shape whose operands go by name: its fields, and those operands.

native/export/bundle/src/named_problems.h reads the fields, in the order in which they are here.
"""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.export.bundle.shapes import AnyShape
from cktune.export.bundle.symbols import Formulas, Operator, Symbol, Trace
from cktune.model.operands import OperandSpec
from cktune.model.plan import Group, Launch, LaunchPlan, Repack, Scalar
from cktune.ops.gemm import GEMM
from cktune.ops.grouped import GROUPED
from cktune.ops.moe import MOE

_MOST_SLOTS = 64
_SHARED = "dtype layout b_dtype group_size zero_point"
_FIELDS = {
    GEMM: f"m n k {_SHARED} batch out_dtype lda ldb ldc scale broadcast scale_order",
    GROUPED: f"m n k {_SHARED} groups skew",
    MOE: f"tokens experts top_k hidden intermediate {_SHARED} "
    "gate interleaved bias expert_parallel skew",
}


def field_texts(shape: AnyShape) -> list[str]:
    """A leading dimension that follows M is zero, as the library spells tight storage."""
    values = vars(shape.smallest) | shape.fields(0, 1.0, 0.0)
    listed = (values[name] for name in _FIELDS[shape.smallest.op].split())
    return [str(int(value) if isinstance(value, bool) else value) for value in listed]


def symbolic_operands(shape: AnyShape, formulas: Formulas) -> tuple[OperandSpec, ...]:
    """Their sizes are formulas of the load."""
    problem = copy.copy(shape.smallest)
    vars(problem).update(shape.fields(Trace(formulas).variable(Operator.M, 1), 1.0, 0.0))
    return problem.operands


class RepackedCopy(NamedTuple):
    """A constant in a kernel's own layout. The caller makes it, and passes it as an operand."""

    name: str
    slot: int
    repack: Repack
    alignment: int
    """What its launches need of the operands that they read."""
    code: int
    """The place, among the bundle's kernels, of one whose code has those launches."""


class RepackedCopies:
    """Gives each copy that a shape's kernels ask for a name, and a slot after the problem's own."""

    def __init__(self, shape: AnyShape) -> None:
        self._names = {operand.slot: operand.name for operand in shape.smallest.operands}
        self._first_slot = shape.smallest.slot_count
        self.all: dict[tuple[int, str, int], RepackedCopy] = {}

    def applied_to(self, plan: LaunchPlan, code: int) -> LaunchPlan:
        """The plan without its repacks, whose launches read the copies' slots."""
        places = {repack.slot: (self._slot(repack, plan, code), 0) for repack in plan.repacks}
        return replace(plan.moved(places), repacks=())

    def _slot(self, repack: Repack, plan: LaunchPlan, code: int) -> int:
        if isinstance(repack.size, Symbol):
            raise InputError("A kernel repacks a constant anew for each M, which a bundle cannot.")
        if (key := (repack.slot, repack.format, repack.size)) not in self.all:
            if (slot := self._first_slot + len(self.all)) >= _MOST_SLOTS:
                raise InputError("The kernels of one layer repack its constants in too many ways.")
            earlier = sum(other[0] == repack.slot for other in self.all)
            name = f"{self._names[repack.slot]}_repacked" + (f"_{earlier + 1}" if earlier else "")
            self.all[key] = RepackedCopy(name, slot, repack, plan.alignment, code)
        return self.all[key].slot


def slots_of(launch: Launch) -> set[int]:
    """Those that its arguments point into."""
    members: list[Any] = []
    for argument in launch.arguments:
        members += argument.members if isinstance(argument, Group) else [argument]
    return {member.slot for member in members if not isinstance(member, Scalar)}
