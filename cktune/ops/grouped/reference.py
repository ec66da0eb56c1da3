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
        bound = super().bound_for_any_data()
        if not self.may_round_weights:
            return bound
        # Errors that add at random grow as the square root of K, and the terms' magnitudes as K.
        # Both roundings may also go the same way for every term.
        at_random = self.roundoff * min(2, 16 / math.sqrt(self.problem.k))
        return Bound(
            bound.sum_error + at_random, bound.relative + 2 * self.roundoff, bound.absolute
        )

    def largest_whole_sum(self) -> float:
        return math.inf if self.problem.weight_format else super().largest_whole_sum()
