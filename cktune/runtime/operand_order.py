"""From the ways that a caller may pass operands to the order of `problem.operands`."""

from collections.abc import Mapping, Sequence

from cktune.errors import InputError
from cktune.model.plan import Slot
from cktune.model.problems import AnyProblem
from cktune.ops.gemm.problem import OUTPUT_SCALE, SCALE_NAMES, WEIGHT_SCALE_NAMES
from cktune.runtime.operands import Operand

Scales = tuple[Operand, ...] | None
"""On the device: A's, B's and any of C's; or those of 4-bit weights, and any zero points."""
DTensors = Sequence[Operand] | Mapping[str, Operand] | None
"""What a formula reads: by name, or in the sorted order of the names."""

_ABC = Slot.A, Slot.B, Slot.C
_ALL_SCALES = *SCALE_NAMES, *WEIGHT_SCALE_NAMES, OUTPUT_SCALE


class OperandOrder:
    def __init__(self, problem: AnyProblem) -> None:
        self._problem, operands = problem, problem.operands
        self._names = dict.fromkeys(operand.name for operand in operands).keys()
        slots = tuple(operand.slot for operand in operands)
        self.is_abc = slots == _ABC
        """Whether `a`, `b` and `c` are all its operands."""
        self._empty_slots = [slot for slot in _ABC if slot not in slots]
        later = [operand.name for operand in operands if operand.slot > Slot.C]
        in_formula = problem.fusion.tensors if problem.fusion else ()
        self._scale_names = [x for x in later if x in _ALL_SCALES and x not in in_formula]
        self._d_names = dict.fromkeys(x for x in later if x not in self._scale_names).keys()
        as_passed = [*self._scale_names, *self._d_names]
        self._later_places = None if as_passed == later else list(map(as_passed.index, later))
        """Set where the scales are not the first of the later operands."""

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
        if self._scale_names or scales is not None:
            operands += self._listed_scales(scales)
        if self._d_names or d_tensors is not None:
            operands += self._listed_d_tensors(d_tensors)
        if places := self._later_places:
            passed = operands[-len(places) :]
            operands[-len(places) :] = [passed[place] for place in places]
        return operands

    def _listed_scales(self, scales: Scales) -> Sequence[Operand]:
        if not self._scale_names:
            raise InputError(f'{self._problem} has no scales. Give it scale="tensor" or "row".')
        if not isinstance(scales, (tuple, list)) or len(scales) != len(self._scale_names):
            raise InputError(f"{self._problem} needs scales=({', '.join(self._scale_names)},).")
        return scales

    def _listed_d_tensors(self, d_tensors: DTensors) -> Sequence[Operand]:
        names = self._d_names
        if isinstance(d_tensors, (tuple, list)) and len(d_tensors) == len(names):
            return d_tensors
        if isinstance(d_tensors, Mapping) and d_tensors.keys() == names:
            return [d_tensors[name] for name in names]
        wanted = f"[{', '.join(names)}], or a dict of those" if names else "none"
        raise InputError(f"For d_tensors, run_fused of {self._problem} takes {wanted}.")
