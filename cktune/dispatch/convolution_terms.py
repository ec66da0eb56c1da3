"""The analytic model of a convolution, which each family runs as a different product.

The Hopper and tile families pad the channels, and copy the tensors that are padded or have channels
first. The multistage family runs a 1x1 as a GEMM. The patch family has an estimate of its own.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cktune.dispatch.estimates import Estimate
from cktune.dispatch.terms import Machine, Numbers, Sizes, Traits
from cktune.kernels.hopper import convolution as hopper
from cktune.kernels.multistage.operands import is_pointwise, matrices_of
from cktune.kernels.relayout import Relayout
from cktune.kernels.tile import products as tile
from cktune.kernels.window import gathered_channels
from cktune.model.problem_base import Product
from cktune.ops.conv.problem import ConvProblem

EXTRA_TERMS = 13
"""How many terms follow those of a GEMM, where they are all zero."""

_PASS_US = 1.8
_COPY_EFFICIENCY = 0.75
_NEVER_US = 1e12


class _Work(NamedTuple):
    """What one family does."""

    sizes: Sizes
    reuse: float = 1.0
    passes: int = 0
    copied_bytes: int = 0


def _padded_work(relayout: Relayout, product: Product) -> _Work:
    inner, size = relayout.inner, relayout.inner.dtype.size
    channels = gathered_channels(inner)
    stored_channels = inner.in_roles(inner.c, inner.c, inner.k)[2]
    sizes = Sizes(*product, size, size, lda=channels, ldc=stored_channels)
    return _Work(sizes, inner.reuse, relayout.passes, relayout.copied_bytes)


def _pointwise_work(problem: ConvProblem) -> _Work:
    matrices, size = matrices_of(problem), problem.dtype.size
    product, layout = matrices.product, matrices.layout
    product = product._replace(k=product.k * matrices.summed)
    majors = layout.a_row_major, not layout.b_row_major
    return _Work(Sizes(*product, size, size, *majors, *(each.ld for each in matrices.strides)))


def estimate_convolution(
    problem: ConvProblem,
    kernel: Traits,
    patch_us: Numbers,
    machine: Machine,
    estimate: Callable[..., Estimate],
) -> Estimate:
    """`patch_us` has the estimate of each patch kernel, and zero for the others."""
    for_hopper, for_tile = hopper.relayout_of(problem), tile.relayout_of(problem)
    works = (
        _padded_work(for_tile, for_tile.inner.product),
        _padded_work(for_hopper, hopper.padded_product(for_hopper.inner)),
        _pointwise_work(problem) if is_pointwise(problem) else _Work(Sizes.of(problem)),
    )
    is_patch = patch_us > 0
    family = np.select([kernel.packs > 0, kernel.multistage > 0], [1, 2], 0)
    sizes = Sizes(*np.array([work.sizes for work in works], float)[family].T)
    reuse, passes, copied_bytes = np.array([work[1:] for work in works], float)[family].T

    log_product_us, terms = estimate(sizes, kernel, machine, reuse)
    copy_us = _PASS_US * passes + copied_bytes / (_COPY_EFFICIENCY * machine.bytes_per_us)
    copy_us = np.where(is_patch, 0, copy_us)
    time = np.where(is_patch, patch_us, np.exp(log_product_us) + copy_us)
    padding = 2 * sizes.m * sizes.n * sizes.k * sizes.batch / problem.flops
    floor_us = problem.bytes_moved / machine.bytes_per_us
    extra = [
        1,
        is_patch,
        np.log(time),
        np.log(time / (floor_us + 2)),
        copy_us / time,
        np.where(is_patch, 0, np.log(padding)),
        not problem.channels_last,
        math.log(math.prod(problem.filter)),
        math.log(math.prod(problem.stride)),
        math.log(problem.g),
        math.log(problem.c),
        math.log(problem.k),
        math.log(problem.output[-1]),
    ]
    if not is_pointwise(problem):
        time = np.where(kernel.multistage > 0, _NEVER_US, time)
    return np.log(time), [*terms, *extra]
