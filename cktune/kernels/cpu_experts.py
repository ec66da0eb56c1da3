"""The CPU family's kernels for grouped GEMMs and expert layers. See native/cpu/experts.cpp."""

from collections.abc import Mapping, Sequence
from typing import Any

from cktune.kernels.common import layout_knobs, spell_instance
from cktune.kernels.cpu import Cpu, scratch_bytes
from cktune.kernels.experts.gate import gate_function
from cktune.kernels.experts.routing import RowTiles, WorkspaceLayout
from cktune.kernels.experts.samples import nominal_problem, self_test_problems
from cktune.kernels.family import CostTraits, Family, Fields, Knob, SelfTest
from cktune.kernels.key import KernelAlgorithm, KernelKey, Shape
from cktune.model.arch import Architecture, Backend, architecture
from cktune.model.plan import (
    Alignments,
    Argument,
    Group,
    Launch,
    LaunchPlan,
    Pointer,
    ceil_div,
    int32,
    int64,
)
from cktune.model.routed_problem import RoutedProblem
from cktune.model.source import Source
from cktune.model.types import DataType, Layout
from cktune.model.weights import ACTIVATION_TYPES, SCALE_BLOCK
from cktune.ops.grouped import GROUPED
from cktune.ops.grouped.problem import WEIGHT_SCALE_NAMES, GroupedProblem
from cktune.ops.moe import MOE
from cktune.ops.moe.problem import Gate, MoeProblem

_GEMM_KERNELS = Cpu()
"""They have the same cache tile and register tile, and so the same rules."""
_TILES = Shape(48, 64, 128), Shape(192, 64, 256), Shape(96, 128, 256), Shape(192, 256, 256)
_NULL = int64(0)


class CpuExperts(Family[KernelAlgorithm, RoutedProblem]):
    name = "cpu_experts"
    operations = GROUPED, MOE
    algorithm = KernelAlgorithm
    pipelines = ("routed",)
    is_tiled_product = True

    def runs_on(self, arch: Architecture) -> bool:
        return arch.backend is Backend.CPU

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        plain = _GEMM_KERNELS.knobs(arch, op)
        return {
            "dtype": ACTIVATION_TYPES,
            **layout_knobs(op),
            "pipeline": self.pipelines,
            "b_dtype": _weight_types,
            "tile": _TILES,
            "wave": plain["wave"],
            "warp": plain["warp"],
        }

    def violation(self, key: KernelKey) -> str | None:
        return _GEMM_KERNELS.violation(key)

    def cost_traits(self, key: KernelKey) -> CostTraits:
        return _GEMM_KERNELS.cost_traits(key)

    def traits(self, key: KernelKey) -> Mapping[str, str]:
        pipeline = "routed: one expert's rows and weights are copied into fp32 panels"
        return {**_GEMM_KERNELS.traits(key), "Pipeline": pipeline}

    def nominal_problems(self, key: KernelKey) -> Sequence[RoutedProblem]:
        return [nominal_problem(key)]

    def self_test(self, op: str) -> SelfTest:
        return SelfTest(f"cpu {op}", 1)

    def self_test_problems(self, key: KernelKey) -> Sequence[RoutedProblem]:
        return self_test_problems(key)

    def source(self, key: KernelKey, problem: RoutedProblem | None) -> Source:
        dtype, b_dtype, op = key.signature.dtype, key.signature.b_dtype, key.signature.op
        constants = {
            **_GEMM_KERNELS.constants(key),
            "BElement": b_dtype,
            "BScale": dtype if b_dtype.is_four_bit else DataType.FP32,
            "kFourBit": b_dtype.is_four_bit,
            "kMxfp4": b_dtype is DataType.MXFP4,
        }
        generated = ""
        if op == MOE:
            gate = problem.gate if isinstance(problem, MoeProblem) else Gate.SWIGLU
            generated = f"#define CKTUNE_EXPERT_LAYER\n{gate_function(gate)}"
        instance = spell_instance(self.name, key, self.knobs(architecture(key.arch), op))
        appended = f'CKTUNE_DATA char cktune_instance[] = "{instance}";'
        return Source.assemble("cpu/experts.cpp", key.arch, constants, generated, appended)

    def plan(self, key: KernelKey, problem: RoutedProblem, alignments: Alignments) -> LaunchPlan:
        workspace = WorkspaceLayout()
        if isinstance(problem, MoeProblem):
            launches = _layer_launches(key, problem, workspace)
        else:
            assert isinstance(problem, GroupedProblem)
            launches = _grouped_launches(key, problem, workspace)
        return LaunchPlan(launches, workspace.size)


def _weight_types(fields: Fields) -> list[DataType]:
    quantised = [DataType.FP8, DataType.INT4, DataType.MXFP4]
    return [fields["dtype"], *(quantised if fields["layout"] is Layout.RCR else [])]


def _grouped_launches(
    key: KernelKey, problem: GroupedProblem, workspace: WorkspaceLayout
) -> tuple[Launch, ...]:
    m, n, k, height = problem.m, problem.n, problem.k, key.algorithm.tile.m
    a, b, c, offsets = (problem.operand(name).pointer for name in ("a", "b", "c", "offsets"))
    tiles = RowTiles.added_to(workspace, problem.load, problem.groups, height)
    listing = Launch("list_group_tiles", 1, 1, (offsets, tiles.argument, int32(problem.load)))
    if problem.is_weight_gradient:
        inputs = _dense(a, 0, 1, m), _dense(b, 0, 1, n)
        arguments = *inputs, c, tiles.argument, int64(m), int64(n)
        parts = problem.groups * ceil_div(m, height)
        return listing, _product("weight_gradient", key, parts, n, arguments)
    inputs = _dense(a, 0, k, 1), _weights(problem, "b", *WEIGHT_SCALE_NAMES)
    arguments = *inputs, c, tiles.argument, int64(n), int64(k)
    return listing, _product("grouped_product", key, tiles.capacity, n, arguments)


def _layer_launches(
    key: KernelKey, problem: MoeProblem, workspace: WorkspaceLayout
) -> tuple[Launch, ...]:
    hidden, intermediate, slots = problem.hidden, problem.intermediate, problem.slots
    given: dict[str, Any] = {operand.name: operand.pointer for operand in problem.operands}
    tiles = RowTiles.added_to(workspace, slots, problem.experts, key.algorithm.tile.m)
    sorted_rows = workspace.add(4 * slots), tiles.argument
    activated = workspace.add(slots * intermediate * problem.dtype.size)
    terms = workspace.add(slots * hidden * problem.dtype.size)
    up = (
        _dense(given["x"], 0, hidden, 1),
        _weights(problem, "w1", "scale1", "zero1"),
        given.get("bias1", _NULL),
        activated,
        *sorted_rows,
        *map(int64, (problem.top_k, hidden, intermediate, int(problem.interleaved))),
    )
    down = (
        _dense(activated, 0, intermediate, 1),
        _weights(problem, "w2", "scale2", "zero2"),
        given.get("bias2", _NULL),
        given["topk_weights"],
        terms,
        *sorted_rows,
        *map(int64, (hidden, intermediate)),
    )
    sum_sizes = map(int64, (problem.experts, problem.top_k, hidden))
    return (
        Launch("sort_slots", 1, 1, (given["topk_ids"], *sorted_rows, int32(slots))),
        _product("project_up", key, tiles.capacity, 2 * intermediate, up),
        _product("project_down", key, tiles.capacity, hidden, down),
        Launch("sum_terms", problem.tokens, 1, (terms, given["topk_ids"], given["y"], *sum_sizes)),
    )


def _product(
    entry: str, key: KernelKey, row_parts: int, columns: int, arguments: tuple[Argument, ...]
) -> Launch:
    blocks = row_parts * ceil_div(columns, key.algorithm.tile.n)
    return Launch(entry, blocks, 1, arguments, scratch_bytes(key))


def _dense(values: Pointer, batch_step: int, line_step: int, step: int) -> Group:
    """An Operand of native/cpu/operand.h that has no scales."""
    no_scales = _NULL, *map(int64, (0, 0, 0, 1, 1)), _NULL
    return Group((values, *map(int64, (batch_step, line_step, step)), *no_scales))


def _weights(problem: RoutedProblem, name: str, scales: str, zeros: str) -> Group:
    """An Operand with a line for each column of the product."""
    values = problem.operand(name)
    expert_step, row_step, _ = values.tensor.strides
    if (weight_format := problem.weight_format) is None:
        steps = (1, row_step) if problem.layout.b_row_major else (row_step, 1)
        return _dense(values.pointer, expert_step, *steps)
    lines_per_scale = SCALE_BLOCK if weight_format.dtype is DataType.FP8 else 1
    return Group(
        (
            values.pointer,
            *map(int64, values.tensor.strides),
            problem.operand(scales).pointer,
            *map(int64, problem.operand(scales).tensor.strides),
            *map(int64, (lines_per_scale, weight_format.group_size)),
            problem.operand(zeros).pointer if weight_format.zero_point else _NULL,
        )
    )
