"""The reference of a grouped GEMM. Its kernels are in native/verify/grouped.h."""

import math
from collections.abc import Sequence

from cktune.model.bounds import Bound
from cktune.model.reference import EXPECTED, ReferenceStep, Slab
from cktune.model.routed_reference import RoutedReference, patch_count
from cktune.ops.grouped.problem import WEIGHT_SCALE_NAMES, GroupedProblem


class GroupedReference(RoutedReference):
    problem: GroupedProblem
    code = '#include "verify/grouped.h"'
    in_slabs = True

    def steps(self, slab: Slab, bound: Bound) -> Sequence[ReferenceStep]:
        problem = self.problem
        a, b, offsets = (problem.operand(name).pointer for name in ("a", "b", "offsets"))
        if problem.is_weight_gradient:
            work = patch_count(slab.batches, slab.batches * slab.rows, problem.n)
            arguments = [a, b, offsets, EXPECTED, *slab, problem.m, problem.n, bound]
            return [ReferenceStep("gradient_reference", work, arguments)]
        weights = self.weights("b", *WEIGHT_SCALE_NAMES)
        sizes = slab.first_row, slab.rows, problem.n, problem.k, problem.groups
        work = patch_count(problem.groups, slab.rows, problem.n)
        arguments = [a, weights, offsets, EXPECTED, *sizes, bound]
        return [ReferenceStep("grouped_reference", work, arguments)]

    def bound_for_any_data(self) -> Bound:
        return self._with_rounded_weights(super().bound_for_any_data(), 16, 2)

    def bound_for_random_data(self) -> Bound:
        return self._with_rounded_weights(super().bound_for_random_data(), 10, 1)

    def _with_rounded_weights(self, bound: Bound, spread: float, leaning: int) -> Bound:
        """Errors that add at random grow as the square root of K, and the terms' magnitudes as K.

        `leaning` of the two roundings may go the same way for every term.
        """
        if not self.may_round_weights:
            return bound
        at_random = self.roundoff * min(2, spread / math.sqrt(self.problem.k))
        relative = bound.relative + leaning * self.roundoff
        return Bound(bound.sum_error + at_random, relative, bound.absolute)

    def largest_whole_sum(self) -> float:
        return math.inf if self.problem.weight_format else super().largest_whole_sum()
