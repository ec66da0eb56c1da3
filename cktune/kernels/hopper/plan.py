"""A Hopper kernel's launches for one problem: packing, the GEMM, and the sum of a deep split."""

from functools import partial

from cktune.kernels.common import (
    alpha_and_beta,
    has_row_scales,
    output_scale_members,
    scale_pointers,
)
from cktune.kernels.hopper.algorithm import HopperKey
from cktune.kernels.hopper.convolution import (
    extent_members,
    implicit_operands,
    tma_operand_of,
)
from cktune.kernels.hopper.geometry import LINE_BYTES, Geometry, oriented
from cktune.kernels.hopper.relayouts import padded_product, relayout_of
from cktune.kernels.hopper.tma_operands import (
    TMA_ALIGNMENT,
    QuantisedOperand,
    TmaOperand,
    matrix_map,
    suits_tma,
)
from cktune.kernels.key import Shape
from cktune.kernels.relayout import Relayout
from cktune.kernels.specialising import fusion_members
from cktune.kernels.window import MatrixProblem, is_phased
from cktune.model.plan import (
    Alignments,
    Group,
    Launch,
    LaunchPlan,
    Pointer,
    Repack,
    Scalar,
    Slot,
    ceil_div,
    int32,
    int64,
    round_up,
)
from cktune.model.problem_base import Product
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.gemm.problem import SCALE_NAMES

MOST_RESIDENT = 144
"""The multiprocessors of a whole Hopper chip, and so the most blocks of a persistent grid."""


def product_of(problem: MatrixProblem, halo: int) -> Product:
    """With the K that the steps divide. A step with a halo covers a row of the filter's taps."""
    if not isinstance(problem, ConvProblem):
        return problem.product
    product = padded_product(relayout_of(problem, halo).inner, halo)
    return product._replace(k=product.k // (halo + 1))


def tiles_of(key: HopperKey, product: Product) -> int:
    """In whole clusters."""
    tile, cluster = key.algorithm.tile, key.algorithm.cluster
    units = ceil_div(product.m, tile.m * cluster.m) * ceil_div(product.n, tile.n * cluster.n)
    return units * product.batch * cluster.m * cluster.n


def plan_of(geometry: Geometry, problem: MatrixProblem, alignments: Alignments) -> LaunchPlan:
    if isinstance(problem, ConvProblem):
        relayout = relayout_of(problem, geometry.halo)
        plan_for = partial(_product_plan, geometry, relayout=relayout)
        return relayout.plan(plan_for, alignments, dependent=geometry.dependent)
    return _product_plan(geometry, problem, alignments)


def _block_scale_members(problem: MatrixProblem) -> tuple[Pointer | Scalar, ...]:
    """Those of A's and B's ScaleMatrix, in native/hopper/extent.h."""
    members: list[Pointer | Scalar] = []
    for scales in map(problem.operand, SCALE_NAMES):
        steps = scales.tensor.batch_step, *scales.tensor.strides[1:]
        members += [scales.pointer, *map(int32, steps)]
    return tuple(members)


def _product_plan(
    geometry: Geometry,
    problem: MatrixProblem,
    alignments: Alignments,
    relayout: Relayout | None = None,
) -> LaunchPlan:
    """A convolution is the inner problem of the `relayout`."""
    product = product_of(relayout.problem if relayout else problem, geometry.halo)
    algorithm = geometry.key.algorithm
    blocks = tiles_of(geometry.key, product) * geometry.split_k
    if algorithm.stream_k:  # Each block must get at least one step.
        most = MOST_RESIDENT - MOST_RESIDENT % geometry.cluster_blocks
        blocks = min(blocks * ceil_div(product.k, geometry.depth), most)
    uses_partials = geometry.split_in_memory or algorithm.stream_k
    workspace_bytes = (
        round_up(blocks * geometry.workspace_partial_bytes, 1024) if uses_partials else 0
    )
    partials = Pointer(Slot.WORKSPACE, workspace_bytes)
    order = (Slot.B, Slot.A) if geometry.swap else (Slot.A, Slot.B)
    launches = []
    repacks: tuple[Repack, ...] = ()
    if isinstance(problem, ConvProblem):
        assert relayout
        operands = [tma_operand_of(geometry, relayout, slot) for slot in order]
        c = implicit_operands(problem, geometry.halo)[Slot.C]
        further = extent_members(relayout, geometry.halo)
        alignment = TMA_ALIGNMENT
    else:
        *inputs, c = problem.matrices
        operands = [TmaOperand(geometry, inputs[slot], slot) for slot in order]
        if weights := problem.weight_format:
            operands[0] = quantised = QuantisedOperand(geometry, problem, weights)
            repacks = (quantised.blocks.repack(problem.dtype),)
        further = _block_scale_members(problem) if geometry.block_scaled else ()
        alignment = min(TMA_ALIGNMENT, *alignments)
        for operand in operands:
            if operand.needs_packing(alignments[operand.slot]):
                launches.append(operand.pack(workspace_bytes))
                workspace_bytes += round_up(operand.matrix.span_bytes + LINE_BYTES, 1024)
    rows, columns = operands

    output_map, tma_limit = rows.map(), 0  # An unused map must still be valid.
    scatters = is_phased(problem) or geometry.halo > 0
    if geometry.staged_store and suits_tma(c, alignments[Slot.C]) and not scatters:
        box = oriented(Shape(16, geometry.store_columns, 1), geometry.swap)
        output_map = matrix_map(Slot.C, c, box.n, box.m)
        # A TMA store writes whole 16-byte units, even past a line's end.
        tma_limit = c.inner if c.inner * c.dtype.size % TMA_ALIGNMENT else 2**31 - 1
    scales = scale_pointers(problem)
    output = (
        Pointer(Slot.C, (problem.matrices[Slot.C] if scatters else c).span_bytes),
        int64(c.ld),
        int64(c.batch_step),
        scales[rows.slot],
        scales[columns.slot],
        int32(has_row_scales(problem)),
        int32(tma_limit),
        *alpha_and_beta(problem),
        *(fusion_members(problem) if problem.epilogue else ()),
        *output_scale_members(problem),
    )
    extent = (
        rows.size,
        columns.size,
        product.k,
        product.batch,
        rows.last_origin(problem.reads_result),
        columns.last_origin(problem.reads_result),
        rows.batch_mask(),
        columns.batch_mask(),
        rows.step_bytes() + columns.step_bytes(),
    )
    shared = partials, Group(output), Group((*map(int32, extent), *further))
    launches.append(
        Launch(
            "gemm",
            blocks,
            geometry.threads,
            (rows.map(), columns.map(), output_map, *shared),
            shared_bytes=geometry.shared_bytes,
            cluster=geometry.cluster_blocks,
            blocks_per_unit=int(algorithm.persistent),
            dependent=geometry.dependent,
        )
    )
    if geometry.split_in_memory:
        groups = blocks // geometry.split_k * geometry.tile_consumers * geometry.accumulators // 4
        launches.append(Launch("add_slices", groups, 128, shared, dependent=geometry.dependent))
    return LaunchPlan(tuple(launches), workspace_bytes, alignment, repacks)
