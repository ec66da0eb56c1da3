"""The reference of a GEMM. Its kernel is native/verify/gemm.h."""

import math
from collections.abc import Mapping, Sequence

from cktune.errors import InputError
from cktune.model.arch import Architecture
from cktune.model.bounds import Bound
from cktune.model.plan import ceil_div
from cktune.model.reference import EXPECTED, ReferencePlan, ReferenceStep, Slab
from cktune.model.types import DataType, Scale
from cktune.ops.gemm.problem import SCALE_NAMES, Problem


class GemmReference(ReferencePlan):
    problem: Problem
    code = '#include "verify/gemm.h"'
    in_slabs = True

    def constants(self) -> Mapping[str, int | DataType]:
        a, b, c = (matrix.dtype for matrix in self.problem.matrices)
        if c.size == 1 or DataType.INT32 in (a, b):
            raise InputError("The reference takes no int32 inputs, and gives no 8-bit outputs.")
        return {"A": a, "B": b}

    def steps(self, slab: Slab, bound: Bound) -> Sequence[ReferenceStep]:
        problem = self.problem
        a, b, c = problem.matrices
        scales = (problem.operand(name).pointer if problem.scales else 0 for name in SCALE_NAMES)
        arguments = (
            *(problem.operand(name).pointer for name in "abc"),
            *scales,
            EXPECTED,
            *slab,
            problem.n,
            problem.k,
            a.batch_step,
            *a.strides[1:],
            b.batch_step,
            *b.strides[1:],
            *c.strides[:2],
            *([scale.batch_step for scale in problem.scales] or [0, 0]),
            int(problem.scale is Scale.ROW),
            problem.alpha,
            problem.beta,
            bound,
        )
        patches = slab.batches * ceil_div(slab.rows, 32) * 8 * ceil_div(problem.n, 8)
        return [ReferenceStep("reference", patches, arguments)]

    def bound_for_small_integers(self, arch: Architecture) -> Bound:
        return Bound.for_small_integers(self.problem, arch, self.problem.alpha, self.problem.beta)

    def largest_whole_sum(self) -> float:
        alpha, beta = self.problem.alpha, self.problem.beta
        if self.problem.scales or not (alpha.is_integer() and beta.is_integer()):
            return math.inf
        return max(1, abs(alpha)) * super().largest_whole_sum() + 2 * abs(beta)
