"""The tile family's grouped GEMMs and expert layers. See native/tile/routed.hip."""

from collections.abc import Sequence
from dataclasses import replace

from cktune.kernels.experts.gate import gate_function
from cktune.kernels.experts.routing import (
    RowTiles,
    WorkspaceLayout,
    list_group_tiles,
    sort_slots,
    sum_terms,
    term_pitch,
)
from cktune.kernels.tile.algorithm import TileKey
from cktune.kernels.tile.geometry import MOST_GRID_THREADS, Geometry
from cktune.kernels.tile.quantisation import weights_argument
from cktune.kernels.tile.source import QUANTISED_WEIGHTS, key_constants, weight_constants
from cktune.model.operation_registry import operation_named
from cktune.model.plan import (
    Argument,
    Group,
    Launch,
    LaunchPlan,
    Pointer,
    Scalar,
    ceil_div,
    int64,
    round_up,
    uint32,
)
from cktune.model.source import Source
from cktune.model.types import Layout
from cktune.ops.grouped.problem import WEIGHT_SCALE_NAMES, GroupedProblem
from cktune.ops.moe.problem import Gate, MoeProblem

Routed = GroupedProblem | MoeProblem

_GATE_RUN = 8  # As kGateRun, in native/tile/line_map.h.
_MOST_MAPPED_BYTES = 2**32 - 2**16  # A MappedOperand's offsets have 32 bits.
_NULL = int64(0)


def example_of(key: TileKey) -> Routed:
    problem: Routed = operation_named(key.signature.op).example(key.variant)
    return problem


def self_test_problems(key: TileKey) -> Sequence[Routed]:
    """Whole vectors, and then ragged in every way that the weights allow."""
    example = example_of(key)
    excess, fields = (32, {"group_size": 32}) if key.signature.b_dtype.is_four_bit else (3, {})
    if isinstance(example, GroupedProblem):
        return [example, example.changed(m=77, n=45, k=128 + excess, **fields)]
    gpt_oss = {"gate": Gate.CLAMPED, "interleaved": True, "bias": True}
    sizes = {"tokens": 19, "hidden": 128 + excess, "intermediate": 64 + excess}
    return [example, example.changed(**sizes, **gpt_oss, **fields)]


def source(key: TileKey, problem: Routed) -> Source:
    constants = key_constants(key)
    constants |= {"Summed": key.signature.dtype, "kBias": False}
    parts = []
    if Geometry(key).dequantises:
        constants |= weight_constants(key, problem.weight_format)
        parts.append(QUANTISED_WEIGHTS)
    if isinstance(problem, MoeProblem):
        constants |= {"kBias": problem.bias, "kInterleaved": problem.interleaved}
        parts += ["#define CKTUNE_EXPERT_LAYER", gate_function(problem.gate)]
    elif problem.is_weight_gradient:
        parts.append("#define CKTUNE_WEIGHT_GRADIENT")
    return Source.assemble("tile/routed.hip", key.arch, constants, "\n".join(parts))


def why_not(key: TileKey, problem: Routed) -> str | None:
    if isinstance(problem, MoeProblem):
        longest = max(problem.tokens, 2 * problem.intermediate)
        if longest * problem.hidden * problem.dtype.size > _MOST_MAPPED_BYTES:
            return "x, and one expert's weights in 16 bits, must each be under 4 GiB"
    if any(x.blocks * x.threads > MOST_GRID_THREADS for x in plan(key, problem).launches):
        return "it has too many tiles for one grid"
    return None


def plan(key: TileKey, problem: Routed) -> LaunchPlan:
    geometry, workspace = Geometry(key), WorkspaceLayout()
    if isinstance(problem, MoeProblem):
        launches = _expert_layer(geometry, problem, workspace)
    elif problem.is_weight_gradient:
        launches = [_weight_gradient(geometry, problem)]
    else:
        launches = _grouped_gemm(geometry, problem, workspace)
    # No kernel of this family has a dependent launch, so the shared passes have none here either.
    return LaunchPlan(tuple(replace(x, dependent=False) for x in launches), workspace.size)


def _weight_gradient(geometry: Geometry, problem: GroupedProblem) -> Launch:
    tile = geometry.tile
    blocks = problem.groups * ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n)
    pointers = (problem.operand(name).pointer for name in ("a", "b", "c", "offsets"))
    sizes = map(uint32, (problem.m, problem.n, problem.k))
    return _launch(geometry, "weight_gradient", blocks, *pointers, *sizes)


def _grouped_gemm(
    geometry: Geometry, problem: GroupedProblem, workspace: WorkspaceLayout
) -> list[Launch]:
    listing, tiles = list_group_tiles(problem, geometry.arch, workspace, geometry.tile.m)
    product = _product(
        problem.layout,
        a=problem.operand("a").pointer,
        b=weights_argument(problem, "b", *WEIGHT_SCALE_NAMES),
        bias=_NULL,
        c=problem.result.pointer,
        n=problem.n,
        k=problem.k,
        lda=problem.k,
        ldc=problem.n,
    )
    blocks = _blocks(geometry, tiles, problem.n)
    return [listing, _launch(geometry, "grouped_product", blocks, product, tiles.argument)]


def _expert_layer(
    geometry: Geometry, problem: MoeProblem, workspace: WorkspaceLayout
) -> list[Launch]:
    hidden, intermediate, size = problem.hidden, problem.intermediate, problem.dtype.size
    sort = sort_slots(problem, geometry.arch, workspace, geometry.tile.m)
    gated_pitch, tiles = round_up(intermediate, _GATE_RUN), sort.tiles
    gated = workspace.add(problem.slots * gated_pitch * size)
    terms = workspace.add(problem.slots * term_pitch(problem) * size)
    first = _product(
        problem.layout,
        a=problem.operand("x").pointer,
        b=weights_argument(problem, "w1", "scale1", "zero1"),
        bias=problem.operand("bias1").pointer if problem.bias else _NULL,
        c=gated,
        n=2 * intermediate,
        k=hidden,
        lda=hidden,
        ldc=gated_pitch,
    )
    second = _product(
        problem.layout,
        a=gated,
        b=weights_argument(problem, "w2", "scale2", "zero2"),
        bias=problem.operand("bias2").pointer if problem.bias else _NULL,
        c=terms,
        n=hidden,
        k=intermediate,
        lda=gated_pitch,
        ldc=term_pitch(problem),
    )
    first_blocks = _blocks(geometry, tiles, 2 * gated_pitch)
    second_blocks = _blocks(geometry, tiles, hidden)
    return [
        *sort.launches,
        _launch(geometry, "gated_product", first_blocks, first, tiles.argument, sort.token_of_row),
        _launch(geometry, "grouped_product", second_blocks, second, tiles.argument),
        sum_terms(problem, geometry.arch, sort, terms),
    ]


def _product(
    layout: Layout,
    *,
    a: Pointer,
    b: Pointer | Group,
    bias: Pointer | Scalar,
    c: Pointer,
    n: int,
    k: int,
    lda: int,
    ldc: int,
) -> Group:
    """A RoutedProduct."""
    weights = b.members if isinstance(b, Group) else (b,)
    steps = map(int64, (lda, n if layout.b_row_major else k, n * k, ldc))
    return Group((a, *weights, bias, c, *steps, uint32(n), uint32(k)))


def _blocks(geometry: Geometry, tiles: RowTiles, columns: int) -> int:
    return tiles.capacity * ceil_div(columns, geometry.tile.n)


def _launch(geometry: Geometry, entry: str, blocks: int, *arguments: Argument) -> Launch:
    return Launch(entry, blocks, geometry.threads, arguments, geometry.dynamic_shared_bytes)
