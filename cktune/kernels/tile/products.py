"""The tile family's launch plans for GEMMs and convolutions. See native/tile/gemm.hip."""

from functools import lru_cache, partial

from cktune.kernels.common import (
    alpha_and_beta,
    has_block_scales,
    has_row_scales,
    output_scale_members,
    scale_pointers,
    scale_steps,
    why_not_scalars,
)
from cktune.kernels.relayout import Relayout
from cktune.kernels.specialising import fusion_members
from cktune.kernels.tile.algorithm import TileKey
from cktune.kernels.tile.geometry import (
    LONGEST_VECTOR_LD,
    MOST_GRID_THREADS,
    STREAM_K_BLOCKS_PER_UNIT,
    VECTOR_BYTES,
    Geometry,
)
from cktune.kernels.tile.quantisation import (
    block_scale_members,
    weights_argument,
    why_not_block_scales,
)
from cktune.kernels.window import MatrixProblem, gathered_channels, strides_of, window_of
from cktune.model.plan import (
    Alignments,
    Argument,
    Group,
    Launch,
    LaunchPlan,
    Pointer,
    Slot,
    ceil_div,
    int64,
    uint32,
)
from cktune.model.types import Direction
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.gemm.problem import WEIGHT_SCALE_NAMES, Problem

_AS_MANY_AS_FIT = 32
_STREAMING_BLOCKS = 304 * STREAM_K_BLOCKS_PER_UNIT  # For the compute units of an MI300X.
_ADD_THREADS = 128
_FEWEST_PADDED_CHANNELS = 3


def why_not(key: TileKey, problem: MatrixProblem) -> str | None:
    if isinstance(problem, ConvProblem):
        relayout = relayout_of(problem)
        return relayout.why_not() or _why_not_product(key, relayout.inner)
    if has_block_scales(problem) and (reason := why_not_block_scales(Geometry(key), problem)):
        return reason
    return _why_not_product(key, problem)


def _why_not_product(key: TileKey, problem: MatrixProblem) -> str | None:
    algorithm = key.algorithm
    pads = algorithm.pad_m, algorithm.pad_n, algorithm.pad_k
    for axis, padded, side in zip("mnk", pads, algorithm.tile, strict=True):
        if not padded and getattr(problem.product, axis) % side:
            return f"without pad_{axis}, {axis.upper()} must be a multiple of {side}"
    if not algorithm.pad_k:  # Only the padded loop can load element by element.
        vector = VECTOR_BYTES // problem.dtype.size
        for matrix in problem.matrices[:2]:
            if matrix.ld % vector or matrix.inner % vector or matrix.ld >= LONGEST_VECTOR_LD:
                return (
                    f"without pad_k, {matrix.name}'s lines must be whole 16-byte vectors, "
                    "and fewer than 2^22 elements apart"
                )
    if (
        algorithm.stream_k
        and 2 * _STREAMING_BLOCKS * ceil_div(problem.product.k, algorithm.tile.k) >> 32
    ):
        return "K is too deep for stream_k to count its steps"
    if _blocks(key, problem) * Geometry(key).threads > MOST_GRID_THREADS:
        return "it has too many tiles for one grid"
    return why_not_scalars(problem)


def plan(key: TileKey, problem: MatrixProblem, alignments: Alignments) -> LaunchPlan:
    if isinstance(problem, ConvProblem):
        return relayout_of(problem).plan(partial(_product_plan, key), alignments)
    return _product_plan(key, problem, alignments)


def _product_plan(key: TileKey, problem: MatrixProblem, alignments: Alignments) -> LaunchPlan:
    geometry, slices, tile = Geometry(key), key.signature.split_k, key.algorithm.tile
    (m, n, k, batch), blocks = problem.product, _blocks(key, problem)
    workspace_bytes = 4 * slices * batch * m * n if slices > 1 else 0
    per_unit = _AS_MANY_AS_FIT if key.algorithm.persistent else 0
    if key.algorithm.stream_k:  # Each block must get at least one step.
        blocks = min(blocks * ceil_div(k, tile.k), _STREAMING_BLOCKS)
        workspace_bytes = blocks * (4 * tile.m * tile.n + 128)
        per_unit = STREAM_K_BLOCKS_PER_UNIT
    strides, window = strides_of(problem), Group(window_of(problem))
    a, c = (Pointer(slot, problem.matrices[slot].span_bytes) for slot in (Slot.A, Slot.C))
    partials = Pointer(Slot.WORKSPACE, workspace_bytes)
    factors = _factors(problem)
    arguments: tuple[Argument, ...] = (
        a,
        _b_argument(problem),
        c,
        partials,
        *(int64(each.ld) for each in strides),
        *(int64(each.step) for each in strides),
        *map(uint32, (m, n, k, batch)),
        factors,
        window,
    )
    shared = geometry.dynamic_shared_bytes
    launches = [
        Launch("gemm", blocks, geometry.threads, arguments, shared, blocks_per_unit=per_unit)
    ]
    if slices > 1:
        sizes = *map(int64, strides[Slot.C]), uint32(m), uint32(n), uint32(batch)
        arguments = (c, partials, *sizes, factors, window)
        runs = batch * m * ceil_div(n, _ADD_THREADS)
        launches.append(
            Launch("add_slices", runs, _ADD_THREADS, arguments, blocks_per_unit=_AS_MANY_AS_FIT)
        )
    return LaunchPlan(tuple(launches), workspace_bytes, 1 if key.algorithm.pad_k else VECTOR_BYTES)


def _b_argument(problem: MatrixProblem) -> Argument:
    if isinstance(problem, Problem) and problem.weight_format:
        return weights_argument(problem, "b", *WEIGHT_SCALE_NAMES)
    return Pointer(Slot.B, problem.matrices[Slot.B].span_bytes)


def _factors(problem: MatrixProblem) -> Group:
    """A Factors of native/tile/epilogue.h."""
    scales, block_scales = scale_pointers(problem), []
    if isinstance(problem, Problem) and has_block_scales(problem):
        scales, block_scales = [int64(0), int64(0)], block_scale_members(problem)
    return Group(
        (
            *scales,
            *map(uint32, scale_steps(problem)),
            uint32(has_row_scales(problem)),
            *alpha_and_beta(problem),
            *fusion_members(problem),
            *output_scale_members(problem),
            *block_scales,
        )
    )


@lru_cache(64)
def relayout_of(problem: ConvProblem) -> Relayout:
    """Channels that do not fill whole vectors load one by one, many times more slowly. So they
    are padded, unless they are so few that the padding would cost as much."""
    if gathered_channels(problem) < _FEWEST_PADDED_CHANNELS:
        return Relayout.padded(problem)
    vector = VECTOR_BYTES // problem.dtype.size
    only_stores_k = problem.direction is Direction.FORWARD
    return Relayout.padded(problem, vector, 1 if only_stores_k else vector)


def _blocks(key: TileKey, problem: MatrixProblem) -> int:
    tile, (m, n, _, batch) = key.algorithm.tile, problem.product
    return ceil_div(m, tile.m) * ceil_div(n, tile.n) * batch * key.signature.split_k
