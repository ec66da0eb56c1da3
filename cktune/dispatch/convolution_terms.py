"""The analytic model of a convolution, which each family runs as a different product.

The Hopper and tile families run an implicit GEMM, after copying the tensors that are padded,
unfolded or have channels first. The multistage family runs a plain GEMM. The patch and direct
families have estimates of their own.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cktune.dispatch.estimates import Estimate
from cktune.dispatch.implicit_gemm import HOPPER, TILE, Costs, ImplicitProduct, implicit_gemm
from cktune.dispatch.terms import Machine, Numbers, Sizes, Traits
from cktune.kernels.hopper import relayouts as hopper
from cktune.kernels.hopper.convolution import why_not_halo
from cktune.kernels.multistage.convolution import why_not_convolution
from cktune.kernels.multistage.operands import matrices_of
from cktune.kernels.relayout import Relayout
from cktune.kernels.tile import products as tile
from cktune.model.problem_base import Product
from cktune.model.types import Direction
from cktune.ops.conv.problem import ConvProblem

EXTRA_TERMS = 13
"""How many terms follow those of a GEMM, where they are all zero. Families' own come last."""

_NEVER_US = 1e12
_MULTISTAGE_COST = 1.12


class _Work(NamedTuple):
    """What one family does."""

    sizes: Sizes
    reuse: float = 1.0
    copy_us: float = 0.0
    images: int = 1
    """How many products of these sizes are added up."""


def _implicit_work(relayout: Relayout, product: Product, machine: Machine) -> _Work:
    inner, size = relayout.inner, relayout.inner.dtype.size
    lda, ldb = hopper.loaded_channels(relayout)
    ldc = inner.in_roles(inner.c, inner.c, inner.k)[2]
    sizes = Sizes(*product, size, size, lda=lda, ldb=ldb, ldc=ldc)
    return _Work(sizes, inner.reuse, hopper.copying_us(relayout, machine.bytes_per_us))


def _multistage_work(problem: ConvProblem, machine: Machine) -> _Work:
    if why_not_convolution(problem):
        return _Work(Sizes.of(problem), copy_us=_NEVER_US)
    matrices, size = matrices_of(problem), problem.dtype.size
    product, layout = matrices.product, matrices.layout
    majors = layout.a_row_major, not layout.b_row_major
    output_bytes = 4 if matrices.keeps_sums else size
    sizes = Sizes(*product, size, output_bytes, *majors, *(each.ld for each in matrices.strides))
    relayout = matrices.relayout
    copy_us = hopper.copying_us(relayout, machine.bytes_per_us) if relayout else 0.0
    return _Work(sizes, copy_us=copy_us, images=matrices.summed)


def _halo_for(problem: ConvProblem) -> int:
    """Zero if no kernel with a halo can run it."""
    halo = problem.filter[-1] - 1
    is_gradient = problem.direction is Direction.BACKWARD_WEIGHT
    return 0 if is_gradient or why_not_halo(problem, halo) else halo


def estimate_convolution(
    problem: ConvProblem,
    kernel: Traits,
    own_us: Numbers,
    own_terms: Numbers,
    machine: Machine,
    estimate: Callable[..., Estimate],
) -> Estimate:
    """`own_us` has the estimate of each patch or direct kernel, and zero for the others.
    `own_terms` likewise has their families' cost terms, a row for each term."""
    halo = _halo_for(problem)
    for_tile, for_hopper = tile.relayout_of(problem), hopper.relayout_of(problem)
    tile_product, hopper_product = for_tile.inner.product, hopper.padded_product(for_hopper.inner)
    for_halo = hopper.relayout_of(problem, halo)
    halo_product = hopper.padded_product(for_halo.inner, halo)
    works = (
        _implicit_work(for_tile, tile_product, machine),
        _implicit_work(for_hopper, hopper_product, machine),
        _multistage_work(problem, machine),
        _implicit_work(for_halo, halo_product, machine),
    )
    has_own = own_us > 0
    family = np.select([kernel.halo > 0, kernel.packs > 0, kernel.multistage > 0], [3, 1, 2], 0)
    sizes = Sizes(*np.array([work.sizes for work in works], float)[family].T)
    reuse, copy_us, images = np.array([work[1:] for work in works], float)[family].T
    whole_steps = np.ceil(sizes.k / kernel.tile_k) * kernel.tile_k  # Each image starts a new one.
    sizes = sizes._replace(k=np.where(images > 1, images * whole_steps, sizes.k))
    log_gemm_us, terms = estimate(sizes, kernel, machine, reuse)

    def implicit_us(relayout: Relayout, product: Product, costs: Costs, halo: int = 0) -> Numbers:
        return implicit_gemm(ImplicitProduct.of(relayout, product, halo), kernel, machine, costs)

    products_us = (
        implicit_us(for_tile, tile_product, TILE),
        implicit_us(for_hopper, hopper_product, HOPPER),
        _MULTISTAGE_COST * np.exp(log_gemm_us),
        np.where(kernel.halo == halo, implicit_us(for_halo, halo_product, HOPPER, halo), _NEVER_US),
    )
    copy_us = np.where(has_own, 0, copy_us)
    time = np.where(has_own, own_us, np.choose(family, products_us) + copy_us)
    padding = 2 * sizes.m * sizes.n * sizes.k * sizes.batch / problem.flops
    floor_us = problem.bytes_moved / machine.bytes_per_us
    extra = [
        1,
        has_own,
        np.log(time),
        np.log(time / (floor_us + 2)),
        copy_us / time,
        np.where(has_own, 0, np.log(padding)),
        not problem.channels_last,
        math.log(math.prod(problem.filter)),
        math.log(math.prod(problem.stride)),
        math.log(problem.g),
        math.log(problem.c),
        math.log(problem.k),
        math.log(problem.output[-1]),
    ]
    return np.log(time), [*terms, *extra, *own_terms]
