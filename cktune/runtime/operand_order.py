"""From the ways that a caller may pass operands to the order of `problem.operands`."""

from collections.abc import Mapping, Sequence

from cktune.errors import InputError
from cktune.model.plan import Slot
from cktune.model.problems import AnyProblem
from cktune.ops.gemm.problem import SCALE_NAMES
from cktune.runtime.operands import Operand

Scales = tuple[Operand, Operand] | None
"""A's and B's, in fp32 on the device."""
DTensors = Sequence[Operand] | Mapping[str, Operand] | None
"""What a formula reads: by name, or in the sorted order of the names."""

_ABC = Slot.A, Slot.B, Slot.C


class OperandOrder:
    def __init__(self, problem: AnyProblem) -> None:
        self._problem, operands = problem, problem.operands
        self._names = dict.fromkeys(operand.name for operand in operands).keys()
        slots = tuple(operand.slot for operand in operands)
        self.is_abc = slots == _ABC
        """Whether `a`, `b` and `c` are all its operands."""
        self._empty_slots = [slot for slot in _ABC if slot not in slots]
        later = [operand.name for operand in operands if operand.slot > Slot.C]
        self._has_scales = tuple(later[:2]) == SCALE_NAMES and not (
            problem.fusion and SCALE_NAMES[0] in problem.fusion.tensors
        )
        self._d_names = dict.fromkeys(later[2:] if self._has_scales else later).keys()

    def by_name(self, operands: Mapping[str, Operand]) -> Sequence[Operand]:
        if operands.keys() == self._names:
            return [operands[name] for name in self._names]
        faults = [f"{name} is missing" for name in self._names if name not in operands]
        faults += [f"{name} is unknown" for name in operands if name not in self._names]
        raise InputError(
            f"The operands of {self._problem} are {', '.join(self._names)}: {', '.join(faults)}."
        )

    def by_position(
        self, a: Operand, b: Operand, c: Operand, scales: Scales, d_tensors: DTensors
    ) -> Sequence[Operand]:
        """As `run` and its like take them: `a`, `b` and `c` are those in the first three slots."""
        operands = [a, b, c]
        for slot in reversed(self._empty_slots):
            if operands.pop(slot) is not None:
                raise InputError(
                    f"{self._problem} has no such operand, so {slot.name} must be None."
                )
        if self._has_scales or scales is not None:
            operands += self._listed_scales(scales)
        if self._d_names or d_tensors is not None:
            operands += self._listed_d_tensors(d_tensors)
        return operands

    def _listed_scales(self, scales: Scales) -> Sequence[Operand]:
        if not self._has_scales:
            raise InputError(f'{self._problem} has no scales. Give it scale="tensor" or "row".')
        if not isinstance(scales, (tuple, list)) or len(scales) != 2:
            raise InputError(f"{self._problem} needs scales=(A's, B's).")
        return scales

    def _listed_d_tensors(self, d_tensors: DTensors) -> Sequence[Operand]:
        names = self._d_names
        if isinstance(d_tensors, (tuple, list)) and len(d_tensors) == len(names):
            return d_tensors
        if isinstance(d_tensors, Mapping) and d_tensors.keys() == names:
            return [d_tensors[name] for name in names]
        wanted = f"[{', '.join(names)}], or a dict of those" if names else "none"
        raise InputError(f"For d_tensors, run_fused of {self._problem} takes {wanted}.")
