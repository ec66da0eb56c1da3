"""The reference of a GEMM. Its kernel is native/verify/gemm.h."""

import math
from collections.abc import Mapping, Sequence

from cktune.errors import InputError
from cktune.model.arch import Architecture
from cktune.model.bounds import Bound
from cktune.model.plan import Pointer, ceil_div
from cktune.model.reference import EXPECTED, ReferencePlan, ReferenceStep, Slab
from cktune.model.types import DataType, Scale
from cktune.ops.gemm.problem import OUTPUT_SCALE, SCALE_NAMES, WEIGHT_SCALE_NAMES, Problem


class GemmReference(ReferencePlan):
    problem: Problem
    code = '#include "verify/gemm.h"'
    in_slabs = True

    def constants(self) -> Mapping[str, int | DataType]:
        problem = self.problem
        a, b, c = (matrix.dtype for matrix in problem.matrices)
        if c is DataType.INT8 or DataType.INT32 in (a, b):
            raise InputError("The reference takes no int32 inputs, and gives no int8 outputs.")
        return {"A": a, "B": b, "kBlockScaled": problem.scale is Scale.BLOCK}

    def steps(self, slab: Slab, bound: Bound) -> Sequence[ReferenceStep]:
        problem = self.problem
        a, _, c = problem.matrices
        arguments = (
            problem.operand("a").pointer,
            self._operand_b(),
            problem.operand("c").pointer,
            *map(self._scales, SCALE_NAMES),
            (None if problem.fusion else self.result_scale()) or 0,
            EXPECTED,
            *slab,
            problem.n,
            problem.k,
            a.batch_step,
            *a.strides[1:],
            *c.strides[:2],
            problem.alpha,
            problem.beta,
            bound,
        )
        patches = slab.batches * ceil_div(slab.rows, 32) * 8 * ceil_div(problem.n, 8)
        return [ReferenceStep("reference", patches, arguments)]

    def _operand_b(self) -> tuple[Pointer | int, ...]:
        operands = {operand.name: operand for operand in self.problem.operands}
        if weights := self.problem.weight_format:
            return weights.reference_argument(operands, "b", *WEIGHT_SCALE_NAMES)
        b = operands["b"]
        return b.pointer, b.tensor.batch_step, *b.tensor.strides[1:]

    def _scales(self, name: str) -> tuple[Pointer | int, ...]:
        """The members of a Scales."""
        if self.problem.scale is Scale.NONE:
            return 0, 0, 0, 0
        operand = self.problem.operand(name)
        steps = {
            Scale.TENSOR: (0, 0),
            Scale.ROW: (1, 0),
            Scale.BLOCK: operand.tensor.strides[1:],
        }
        return operand.pointer, operand.tensor.batch_step, *steps[self.problem.scale]

    def result_scale(self) -> Pointer | None:
        return self.problem.operand(OUTPUT_SCALE).pointer if self.problem.has_output_scale else None

    def bound_for_random_data(self) -> Bound:
        bound = super().bound_for_random_data()
        if self.problem.scale is Scale.BLOCK:  # A few blocks may outweigh the rest of K.
            return bound._replace(sum_error=2 * bound.sum_error)
        return bound

    def bound_for_small_integers(self, arch: Architecture) -> Bound:
        return Bound.for_small_integers(self.problem, arch, self.problem.alpha, self.problem.beta)

    def largest_whole_sum(self) -> float:
        alpha, beta = self.problem.alpha, self.problem.beta
        is_scaled = self.problem.scales or self.problem.weight_format
        if is_scaled or not (alpha.is_integer() and beta.is_integer()):
            return math.inf
        return max(1, abs(alpha)) * super().largest_whole_sum() + 2 * abs(beta)
