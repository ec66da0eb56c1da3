"""The CPU family: `tile` is the cache tile and `warp` the register tile. See native/cpu/."""

from collections.abc import Mapping
from functools import partial
from itertools import product

from cktune.kernels.common import alpha_and_beta, layout_knobs, output_scale_members
from cktune.kernels.family import CostTraits, Fields, Knob
from cktune.kernels.key import UNIT, KernelAlgorithm, KernelKey, Shape
from cktune.kernels.matrix_family import MatrixFamily
from cktune.kernels.relayout import Relayout
from cktune.kernels.specialising import assemble, fusion_members
from cktune.kernels.window import MatrixProblem, strides_of, window_of
from cktune.model.arch import Architecture, Backend, architecture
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
)
from cktune.model.source import Source
from cktune.model.types import DataType
from cktune.ops.conv import CONV
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.gemm import GEMM

_LARGEST_SCRATCH = 16 << 20
_LARGEST_SPLIT = 64


class Cpu(MatrixFamily[KernelAlgorithm, MatrixProblem]):
    name = "cpu"
    operations: tuple[str, ...] = GEMM, CONV
    algorithm = KernelAlgorithm
    pipelines = ("packed",)

    def runs_on(self, arch: Architecture) -> bool:
        return arch.backend is Backend.CPU

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        tiles = product((192, 48, 96, 384, 576), (256, 64, 128, 512), (256, 128))
        register_tiles = _register_tiles(arch)

        def dividing_first(fields: Fields) -> list[Shape]:
            tile = fields["tile"]
            return sorted(register_tiles, key=lambda warp: bool(tile.m % warp.m or tile.n % warp.n))

        return {
            "dtype": (DataType.FP32, DataType.FP16, DataType.BF16),
            **layout_knobs(op),
            "pipeline": self.pipelines,
            "tile": [Shape(*tile) for tile in tiles],
            "wave": (UNIT,),
            "warp": dividing_first,
            "split_k": (1, 2, 4, 8),
        }

    def cost_traits(self, key: KernelKey) -> CostTraits:
        """The fraction of peak follows from the register tile's ratio of FMAs to loads."""
        rows, vectors = key.algorithm.warp.m, key.algorithm.warp.n / _lanes(architecture(key.arch))
        return CostTraits(rows * vectors / (rows * vectors + (rows + vectors) / 2))

    def violation(self, key: KernelKey) -> str | None:
        arch, tile, warp = architecture(key.arch), key.algorithm.tile, key.algorithm.warp
        lanes = _lanes(arch)
        if key.algorithm.wave != UNIT:
            return "wave must be 1x1x1, since one thread computes a whole tile"
        if warp.n % lanes or warp.k != 1:
            return f"warp is the register tile: its n must be a multiple of {lanes}, and its k 1"
        if (needed := _registers(warp.m, warp.n // lanes)) > arch.vector_registers:
            return f"warp {warp} needs {needed} vector registers, of {arch.vector_registers}"
        if tile.m % warp.m or tile.n % warp.n:
            return f"the tile's m and n must be multiples of warp {warp}'s"
        if tile.k % 16:
            return "tile k must be a multiple of 16, a cache line of fp32"
        if (scratch := scratch_bytes(key)) > _LARGEST_SCRATCH:
            return f"the tile needs {scratch >> 20} MiB for each thread, and the limit is 16"
        if key.signature.split_k > _LARGEST_SPLIT:
            return f"split_k must be at most {_LARGEST_SPLIT}"
        return None

    def why_not(self, key: KernelKey, problem: MatrixProblem) -> str | None:
        if (k := problem.product.k) < key.signature.split_k:
            return f"K = {k} is too short for {key.signature.split_k} slices"
        return Relayout.padded(problem).why_not() if isinstance(problem, ConvProblem) else None

    def traits(self, key: KernelKey) -> Mapping[str, str]:
        warp, lanes = key.algorithm.warp, _lanes(architecture(key.arch))
        return {
            "Pipeline": "packed: both operands are copied into fp32 panels for each step of K",
            "Register tile": f"{warp.m} rows of {warp.n // lanes} vectors of {lanes}",
        }

    def source(self, key: KernelKey, problem: MatrixProblem | None) -> Source:
        return assemble("cpu/gemm.cpp", key, problem, self.constants(key))

    def constants(self, key: KernelKey) -> dict[str, int | DataType]:
        signature, tile, warp = key.signature, key.algorithm.tile, key.algorithm.warp
        return {
            "Element": signature.dtype,
            "Result": signature.out_dtype,
            "kARowMajor": signature.product_layout.a_row_major,
            "kBRowMajor": signature.product_layout.b_row_major,
            "kLanes": _lanes(architecture(key.arch)),
            "kRows": tile.m,
            "kColumns": tile.n,
            "kDepth": tile.k,
            "kRegisterRows": warp.m,
            "kRegisterColumns": warp.n,
            "kSplitK": signature.split_k,
            "kScratchBytes": scratch_bytes(key),
        }

    def plan(self, key: KernelKey, problem: MatrixProblem, alignments: Alignments) -> LaunchPlan:
        plan_for = partial(self._product_plan, key)
        if isinstance(problem, ConvProblem):
            return Relayout.padded(problem).plan(plan_for, alignments, on_host=True)
        return plan_for(problem, alignments)

    def _product_plan(
        self, key: KernelKey, problem: MatrixProblem, alignments: Alignments
    ) -> LaunchPlan:
        tile, slices = key.algorithm.tile, key.signature.split_k
        (m, n, _, batch), c = problem.product, strides_of(problem)[Slot.C]
        output = Pointer(Slot.C), int64(c.ld), int64(c.step)
        epilogue = *fusion_members(problem), *output_scale_members(problem)
        last = Group((*output, *alpha_and_beta(problem), *epilogue)), Group(window_of(problem))
        blocks = ceil_div(m, tile.m) * ceil_div(n, tile.n) * batch * slices
        multiply = Launch("gemm", blocks, 1, (*self._inputs(problem), *last), scratch_bytes(key))
        if slices == 1:
            return LaunchPlan((multiply,))
        arguments = Pointer(Slot.WORKSPACE), int64(batch), int64(m), int64(n), *last
        add = Launch("add_slices", batch * m, 1, arguments, blocks_per_unit=1)
        return LaunchPlan((multiply, add), workspace_bytes=4 * slices * batch * m * n)

    def _inputs(self, problem: MatrixProblem) -> list[Argument]:
        """The kernel's arguments up to its Output."""
        (m, n, k, _), (a, b, _) = problem.product, strides_of(problem)
        pointers = map(Pointer, (Slot.A, Slot.B, Slot.WORKSPACE))
        return [*pointers, *map(int64, (m, n, k, a.ld, b.ld, a.step, b.step))]


def _lanes(arch: Architecture) -> int:
    return arch.vector_bytes // 4


def _registers(rows: int, vectors: int) -> int:
    """The sums, a line of B, and one element of A."""
    return rows * vectors + vectors + 1


def _register_tiles(arch: Architecture) -> list[Shape]:
    return [
        Shape(rows, vectors * _lanes(arch), 1)
        for rows, vectors in ((6, 4), (12, 2), (8, 2), (4, 4), (6, 2), (4, 2))
        if _registers(rows, vectors) <= arch.vector_registers
    ]


def scratch_bytes(key: KernelKey) -> int:
    m, n, k = key.algorithm.tile
    return 4 * (n * k + m * n + (m + 16) * (k + 16)) + 64
