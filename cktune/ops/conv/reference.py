"""The reference of a convolution. Its kernel is native/verify/convolution.h."""

import math
from collections.abc import Mapping, Sequence

from cktune.model.bounds import Bound
from cktune.model.fusion import Spread
from cktune.model.plan import ceil_div
from cktune.model.reference import EXPECTED, ReferencePlan, ReferenceStep, Slab
from cktune.model.types import DIRECTIONS, DataType
from cktune.ops.conv.problem import Axis, ConvProblem

_UNIT_AXIS = Axis(1, 1, 1, 1, 0, 0)


class ConvReference(ReferencePlan):
    problem: ConvProblem
    code = '#include "verify/convolution.h"'

    def constants(self) -> Mapping[str, int | DataType]:
        dtype, direction = self.problem.dtype, DIRECTIONS.index(self.problem.direction)
        return {"A": dtype, "B": dtype, "kDirection": direction}

    def steps(self, slab: Slab, bound: Bound) -> Sequence[ReferenceStep]:
        problem = self.problem
        members: list[int] = []
        for axis in (_UNIT_AXIS, _UNIT_AXIS, *problem.axes)[-3:]:
            members += axis.input, axis.output, axis.filter, axis.stride, axis.dilation, axis.pad
        pixels = [math.prod(sizes) for sizes in (problem.input, problem.filter, problem.output)]
        for channels, count in zip(
            (problem.g * problem.c, problem.c, problem.g * problem.k), pixels, strict=True
        ):
            members += channels * count, *((1, channels) if problem.channels_last else (count, 1))
        a, b, c = problem.operands[:3]
        arguments = (
            a.pointer,
            b.pointer,
            EXPECTED,
            (*members, problem.n, problem.g, problem.c, problem.k),
            problem.in_roles(*pixels)[2],
            bound,
        )
        runs = ceil_div(math.prod(c.tensor.shape), min(problem.product.n, 8))
        return [ReferenceStep("convolve", runs, arguments)]

    def broadcast_indexing(self, spread: Spread) -> tuple[int, int, int]:
        problem = self.problem
        if problem.channels_last:
            return super().broadcast_indexing(spread)
        channels, pixels = problem.g * problem.k, math.prod(problem.output)
        if spread is Spread.ROW:
            return pixels, channels, problem.n * channels * pixels
        return 1, pixels, channels * pixels
