"""The grouped GEMM operation."""

import re
from collections.abc import Iterable, Mapping

from cktune.model.problem_base import Variant
from cktune.model.reference import ReferencePlan
from cktune.model.routed_operation import RoutedOperation
from cktune.model.routed_problem import MOST_EXPERTS
from cktune.model.types import Layout
from cktune.model.weights import SMALLEST_GROUP
from cktune.ops.grouped.problem import GROUPED_LAYOUTS, GroupedProblem
from cktune.ops.grouped.reference import GroupedReference

_SIDE, _GROUPS = 256, 4
_SEVERAL = re.compile(r"([2-9]|[1-9]\d+)([.,]0*)?")


class GroupedOperation(RoutedOperation[GroupedProblem]):
    problem_type = GroupedProblem
    noun = "a grouped GEMM"
    layouts = GROUPED_LAYOUTS
    required_columns = "groups", "m", "n", "k"

    def reference(self, problem: GroupedProblem) -> ReferencePlan:
        return GroupedReference(problem)

    def example(self, variant: Variant) -> GroupedProblem:
        return self.of_variant(variant, _SIDE, _SIDE, _SIDE, _GROUPS)

    def recognises(self, row: Mapping[str, str]) -> bool:
        """A GEMM's row may have a `groups` of 1, so a grouped GEMM of one group needs its `op`."""
        return super().recognises(row) and bool(_SEVERAL.fullmatch(row["groups"]))

    def edge_cases(self, problem: GroupedProblem) -> Iterable[tuple[str, GroupedProblem]]:
        """Every case is verified on an extreme routing too, with empty and overloaded groups."""
        for name in "mnk":
            size = getattr(problem, name)
            yield f"ragged {name}", problem.changed(**{name: size + 3})
            yield f"ragged {name}, aligned", problem.changed(**{name: size + 16})
            yield f"{name} of 1", problem.changed(**{name: 1})
        if problem.b_dtype.is_four_bit:
            odd = problem.changed(k=problem.k + SMALLEST_GROUP, group_size=SMALLEST_GROUP)
            yield "ragged k, in whole groups", odd
        yield "one group", problem.changed(groups=1)
        yield "skewed", problem.changed(groups=11, skew=2)
        small = problem.changed(n=min(problem.n, 16))
        yield "most groups", small.changed(groups=MOST_EXPERTS)
        yield from self.quantised_edge_cases(problem)

    def describe(self, variant: Variant) -> str:
        is_gradient = variant.layout is Layout.CRR
        return "grouped GEMM's weight gradient" if is_gradient else "grouped GEMM"


OPERATION = GroupedOperation()
