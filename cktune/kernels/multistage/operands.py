"""The matrix product that a multistage kernel runs for a GEMM, or for a 1x1 convolution."""

import math
from functools import lru_cache
from typing import NamedTuple

from cktune.kernels.key import IMPLICIT_LAYOUTS
from cktune.kernels.window import MatrixProblem, Strides, strides_of
from cktune.model.plan import Slot
from cktune.model.problem_base import Product
from cktune.model.types import Direction, Layout
from cktune.ops.conv.problem import ConvProblem


class Matrices(NamedTuple):
    product: Product
    layout: Layout
    strides: tuple[Strides, ...]
    """Of the product's A, B and C."""
    swapped: bool = False
    """C's rows are channels and its columns pixels, so the problem's B is the product's A."""
    summed: int = 1
    """How many products, of consecutive matrices of A and B, are added up to make C."""

    @property
    def slots(self) -> tuple[Slot, Slot, Slot]:
        return (Slot.B, Slot.A, Slot.C) if self.swapped else (Slot.A, Slot.B, Slot.C)


def is_pointwise(problem: ConvProblem) -> bool:
    plain = all(x.filter == x.stride == 1 and x.pad == x.pad_right == 0 for x in problem.axes)
    return plain and problem.g == 1


def matrices_of(problem: MatrixProblem) -> Matrices:
    if isinstance(problem, ConvProblem):
        return _pointwise_matrices(problem)
    return Matrices(problem.product, problem.layout, strides_of(problem))


@lru_cache(64)
def _pointwise_matrices(problem: ConvProblem) -> Matrices:
    n, c, k, pixels = problem.n, problem.c, problem.k, math.prod(problem.input)
    if problem.channels_last or pixels == 1:
        return Matrices(problem.product, IMPLICIT_LAYOUTS[problem.direction], strides_of(problem))
    # Each image is a matrix of channels by pixels.
    x, w, y = Strides(pixels, c * pixels), Strides(c, 0), Strides(pixels, k * pixels)
    if problem.direction is Direction.FORWARD:
        return Matrices(Product(k, pixels, c, n), Layout.RRR, (w, x, y), swapped=True)
    if problem.direction is Direction.BACKWARD_DATA:
        return Matrices(Product(c, pixels, k, n), Layout.CRR, (w, y, x), swapped=True)
    return Matrices(Product(k, c, pixels, 1), Layout.RCR, (y, x, w), summed=n)
