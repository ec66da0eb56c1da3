"""A grouped Hopper kernel's launches: the list of tiles, the products, and any final sum."""

from dataclasses import replace
from typing import NamedTuple

from cktune.kernels.experts.routing import (
    RowTiles,
    WorkspaceLayout,
    list_group_tiles,
    sort_slots,
    sum_terms,
)
from cktune.kernels.hopper.geometry import LINE_BYTES, WGMMA_M
from cktune.kernels.hopper.tma_operands import TMA_ALIGNMENT, matrix_map
from cktune.kernels.hopper.weight_blocks import STORED_ORDER, RowOrder, WeightBlocks
from cktune.kernels.hopper_grouped.geometry import Geometry
from cktune.model.arch import architecture
from cktune.model.matrix import Matrix
from cktune.model.plan import (
    Argument,
    Group,
    Launch,
    LaunchPlan,
    Pointer,
    Repack,
    Scalar,
    Slot,
    TensorMap,
    ceil_div,
    int32,
    int64,
)
from cktune.model.routed_problem import RoutedProblem
from cktune.ops.grouped.problem import WEIGHT_SCALE_NAMES, GroupedProblem
from cktune.ops.moe.problem import MoeProblem

_NULL = int64(0)
_LINE = LINE_BYTES // 2


class _Weights(NamedTuple):
    """One product's weights: their operands' names, and each group's [rows, depth]."""

    names: tuple[str, ...]
    rows: int
    depth: int
    order: RowOrder = STORED_ORDER

    def blocks(self, problem: RoutedProblem) -> WeightBlocks | None:
        if (weight_format := problem.weight_format) is None:
            return None
        return WeightBlocks.of(problem, weight_format, self.names, self.depth, self.order)

    def repacks(self, problem: RoutedProblem) -> tuple[Repack, ...]:
        blocks = self.blocks(problem)
        return (blocks.repack(problem.dtype),) if blocks else ()

    def map(self, problem: RoutedProblem, geometry: Geometry) -> TensorMap:
        if blocks := self.blocks(problem):
            return blocks.map(geometry.rows)
        operand = problem.operand(self.names[0])
        if self.order == STORED_ORDER:
            lines = geometry.rows if geometry.rows_k_major else WGMMA_M
            return matrix_map(Slot(operand.slot), operand.tensor, _LINE, lines)
        row_bytes, order = 2 * self.depth, self.order
        steps = order.row_step, order.eights_step, order.sixteens_step, self.rows
        return TensorMap(
            operand.slot,
            element_bytes=2,
            sizes=(self.depth, 8, 2, self.rows // 16, operand.tensor.batch),
            stride_bytes=tuple(step * row_bytes for step in steps),
            box=(_LINE, 8, 2, geometry.rows // 16, 1),
            swizzle_bytes=LINE_BYTES,
        )


class _Product(NamedTuple):
    entry: str
    weights: _Weights
    input: Pointer
    output: Pointer
    source_rows: Pointer | None = None
    """None if the input's rows are sorted by group."""
    bias: Pointer | Scalar = _NULL

    def tokens(self, problem: RoutedProblem, geometry: Geometry) -> tuple[Argument, ...]:
        depth = self.weights.depth
        if self.source_rows:
            return (Group((self.input, self.source_rows, int32(depth))),)
        rows = problem.router.tokens * problem.router.top_k
        matrix = Matrix("tokens", problem.dtype, 1, rows, depth, True, depth)
        sorted_rows = matrix_map(Slot(self.input.slot), matrix, _LINE, geometry.token_box)
        return replace(sorted_rows, offset=self.input.offset), int32(depth)

    def launch(self, problem: RoutedProblem, geometry: Geometry, tiles: RowTiles) -> Launch:
        weights = self.weights
        arguments = (
            weights.map(problem, geometry),
            *self.tokens(problem, geometry),
            Group((self.output, self.bias, int32(weights.rows), *weights.order.members)),
            tiles.argument,
        )
        return Launch(
            self.entry,
            tiles.capacity * ceil_div(weights.rows, geometry.rows) * geometry.cluster,
            geometry.threads,
            arguments,
            shared_bytes=geometry.shared_bytes,
            cluster=geometry.cluster,
            blocks_per_unit=geometry.resident,
            dependent=geometry.dependent,
        )


def grouped_plan(geometry: Geometry, problem: GroupedProblem) -> LaunchPlan:
    arch, workspace = architecture(geometry.key.arch), WorkspaceLayout()
    listing = list_group_tiles(problem, arch, workspace, geometry.unit_tokens)
    weights = _Weights(("b", *WEIGHT_SCALE_NAMES), problem.n, problem.k)
    product = _Product("product", weights, problem.operand("a").pointer, problem.result.pointer)
    launches = listing.launch, product.launch(problem, geometry, listing.tiles)
    return LaunchPlan(launches, workspace.size, TMA_ALIGNMENT, weights.repacks(problem))


def expert_layer_plan(geometry: Geometry, problem: MoeProblem) -> LaunchPlan:
    arch, workspace = architecture(geometry.key.arch), WorkspaceLayout()
    hidden, intermediate = problem.hidden, problem.intermediate
    sort = sort_slots(problem, arch, workspace, geometry.unit_tokens)
    gated = workspace.add(2 * problem.slots * intermediate)
    terms = workspace.add(2 * problem.slots * hidden)

    def bias(name: str) -> Pointer | Scalar:
        return problem.operand(name).pointer if problem.bias else _NULL

    first = _Weights(("w1", "scale1", "zero1"), 2 * intermediate, hidden, _gate_order(problem))
    second = _Weights(("w2", "scale2", "zero2"), hidden, intermediate)
    x = problem.operand("x").pointer
    products = (
        _Product("gated_product", first, x, gated, sort.token_of_row, bias("bias1")),
        _Product("product", second, gated, terms, bias=bias("bias2")),
    )
    launches = (
        *sort.launches,
        *(product.launch(problem, geometry, sort.tiles) for product in products),
        sum_terms(problem, arch, sort, terms),
    )
    repacks = *first.repacks(problem), *second.repacks(problem)
    return LaunchPlan(launches, workspace.size, TMA_ALIGNMENT, repacks)


def _gate_order(problem: MoeProblem) -> RowOrder:
    """Puts eight gate rows and then their eight up rows, wherever TMA or repacking can."""
    if problem.layout.b_row_major:
        return STORED_ORDER
    if problem.interleaved:
        return RowOrder(sixteens_step=16, eights_step=1, row_step=2)
    return RowOrder(sixteens_step=8, eights_step=problem.intermediate, row_step=1)
