"""The reference of an expert layer. Its kernels are in native/verify/moe.h.

The reference rounds nothing to the problem's type, but a kernel rounds each of the gate's results.
A bound that let all those errors lean one way would be the square root of `intermediate` times
too wide, and would pass a layer that is 30% off. So each value carries the sum of the squares of
the largest errors that independent roundings can leave in it, and the bound is a few times the
root of that sum. The few roundings that follow the second product are allowed in full.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cktune.model.accuracy import Accuracy
from cktune.model.bounds import Bound, limits
from cktune.model.plan import Pointer, round_up
from cktune.model.reference import EXPECTED, ReferenceStep, Slab
from cktune.model.routed_reference import RoutedReference, patch_count
from cktune.model.weights import SCALE_BLOCK
from cktune.ops.moe.problem import MoeProblem

SCRATCH_BYTES = 1 << 30
"""About what the intermediate values may take. More tokens are done in several runs."""

_DEVIATIONS = 3.5
"""A rounding's standard deviation is 0.43 of its largest error, so this is eight of the sum's."""
_FP32_ROUNDOFF = 2.0**-24
_UNCERTAIN_BYTES = 8


class MoeReference(RoutedReference):
    problem: MoeProblem
    code = '#include "verify/moe.h"'
    is_exact_on_integers = False
    depends_on_accuracy = True

    @property
    def _tokens_per_run(self) -> int:
        problem = self.problem
        each = problem.top_k * (2 * problem.intermediate + problem.hidden) * _UNCERTAIN_BYTES
        return max(1, min(problem.tokens, SCRATCH_BYTES // each))

    def _scratch_parts(self) -> tuple[list[Pointer], int]:
        """Each expert's end, the sorted slots, the projections and the outputs; and their size."""
        problem = self.problem
        slots = self._tokens_per_run * problem.top_k
        values = slots * _UNCERTAIN_BYTES
        sizes = 4 * problem.experts, 4 * slots, values * 2 * problem.intermediate
        parts, offset = [], 0
        for size in (*sizes, values * problem.hidden):
            parts.append(replace(self.scratch, offset=offset))
            offset += round_up(size, _UNCERTAIN_BYTES)
        return parts, offset

    @property
    def scratch_bytes(self) -> int:
        return self._scratch_parts()[1]

    def steps(self, slab: Slab, bound: Bound) -> Sequence[ReferenceStep]:
        total, run = self.problem.tokens, self._tokens_per_run
        runs = (self._run(first, min(run, total - first), bound) for first in range(0, total, run))
        return [step for steps in runs for step in steps]

    def _run(self, first: int, tokens: int, bound: Bound) -> Iterator[ReferenceStep]:
        problem = self.problem
        experts, top_k = problem.experts, problem.top_k
        hidden, intermediate, slots = problem.hidden, problem.intermediate, tokens * top_k

        def from_first_token(name: str) -> Pointer:
            operand = problem.operand(name)
            return Pointer(operand.slot, offset=operand.tensor.bytes_of(first * operand.tensor.ld))

        x, ids, weights = map(from_first_token, ("x", "topk_ids", "topk_weights"))
        bias1, bias2 = (
            problem.operand(name).pointer if problem.bias else 0 for name in ("bias1", "bias2")
        )
        w1, w2 = self.weights("w1", "scale1", "zero1"), self.weights("w2", "scale2", "zero2")
        (ends, sorted_slots, projected, outputs), _ = self._scratch_parts()
        by_expert = ends, sorted_slots
        expected = replace(EXPECTED, offset=first * hidden * _UNCERTAIN_BYTES)

        # A stepwise kernel rounds each product, each sum with a bias and each step of the gate.
        is_stepwise = Accuracy.STEPWISE_FORMULA in self.accuracy
        rounding, type_limits = self.roundoff**2, limits(problem.dtype)
        of_sum = rounding * (1 + problem.bias) if is_stepwise else 0.0
        of_gate = rounding * (6 if is_stepwise else 1) + self._of_terms(intermediate)
        of_term = self.roundoff * (2 if is_stepwise else 1) + (top_k + 2) * _FP32_ROUNDOFF
        if self.may_round_weights:
            # A rounded scale moves a whole block one way. The gate's counts twice, since it is
            # nearly squared; and the more blocks there are in K, the more they cancel.
            up, down = (min(1.0, math.sqrt(SCALE_BLOCK / k)) for k in (hidden, intermediate))
            of_term += self.roundoff * (3 * up + down)
        smallest_normal = type_limits.smallest_subnormal / type_limits.eps
        underflow = max(type_limits.smallest_subnormal, 2.0**-126)

        yield ReferenceStep("list_slots", experts, (ids, by_expert, slots, experts))
        sizes = slots, experts, top_k, hidden, intermediate, int(problem.interleaved)
        yield ReferenceStep(
            "project_up",
            patch_count(experts, slots, 2 * intermediate),
            (x, w1, bias1, by_expert, projected, *sizes, (self._of_terms(hidden), of_sum)),
        )
        errors = _DEVIATIONS, of_gate, smallest_normal
        yield ReferenceStep(
            "apply_gate",
            slots * intermediate,
            (projected, by_expert, experts, intermediate, problem.gate.code, *errors),
        )
        yield ReferenceStep(
            "project_down",
            patch_count(experts, slots, hidden),
            (
                projected,
                w2,
                bias2,
                by_expert,
                outputs,
                slots,
                experts,
                hidden,
                intermediate,
                of_sum,
            ),
        )
        errors = _DEVIATIONS, of_term, underflow
        yield ReferenceStep(
            "add_outputs",
            tokens * hidden,
            (outputs, ids, weights, expected, tokens, experts, top_k, hidden, *errors, bound),
        )

    def _of_terms(self, k: int) -> float:
        """The square of the relative error that each term of a product of depth `k` brings.

        Adding in fp32 is allowed what a GEMM is, a multiple of the sum of the terms' magnitudes.
        That sum is at most the square root of `k` times the root of the sum of their squares.
        """
        adding = (2 * math.sqrt(k) + 8) * math.sqrt(k) * _FP32_ROUNDOFF / _DEVIATIONS
        return adding**2 + (2 * self.roundoff**2 if self.may_round_weights else 0.0)

    def bound_for_random_data(self) -> Bound:
        """`sum_error` scales the margin that the steps have worked out."""
        return super().bound_for_random_data()._replace(sum_error=1.0)

    def bound_for_any_data(self) -> Bound:
        """Equal values round the same way, and may then move a result by as much as each."""
        problem, bound = self.problem, super().bound_for_any_data()
        drift = (2 * problem.hidden + problem.intermediate) / 4 * _FP32_ROUNDOFF
        return Bound(2.0, bound.relative + drift, bound.absolute)
