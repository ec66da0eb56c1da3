"""What the references of grouped GEMMs and expert layers share. See native/verify/routed.h."""

from collections.abc import Mapping

from cktune.model.bounds import limits
from cktune.model.plan import Pointer, ceil_div
from cktune.model.reference import ReferencePlan
from cktune.model.routed_problem import RoutedProblem
from cktune.model.types import DataType

_STACK, _STACK_ROWS, _PATCH_COLUMNS = 8, 32, 8


class RoutedReference(ReferencePlan):
    problem: RoutedProblem

    def constants(self) -> Mapping[str, int | DataType]:
        return {"B": self.problem.b_dtype, "kQuantised": self.problem.weight_format is not None}

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding to the activations' type."""
        return limits(self.problem.dtype).eps / 2

    @property
    def may_round_weights(self) -> bool:
        """A kernel may round an fp8 block's scale, and each scaled weight, to that type.

        Test data has scales for which that is exact.
        """
        return self.problem.b_dtype is DataType.FP8 and not self.is_for_test_data

    def weights(self, name: str, scales: str, zeros: str) -> tuple[Pointer | int, ...]:
        """The members of a `Weights`, from the operands of these names."""
        problem = self.problem
        if weight_format := problem.weight_format:
            operands = {operand.name: operand for operand in problem.operands}
            return weight_format.reference_argument(operands, name, scales, zeros)
        operand = problem.operand(name)
        expert_step, line, element = operand.tensor.strides
        steps = (element, line) if problem.layout.b_row_major else (line, element)
        return operand.pointer, expert_step, *steps


def patch_count(groups: int, rows: int, columns: int) -> int:
    """The work that `for_each_patch` shares among threads."""
    return (rows // _STACK_ROWS + groups) * ceil_div(columns, _PATCH_COLUMNS) * _STACK
