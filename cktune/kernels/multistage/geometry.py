"""Everything that follows from a multistage key, and the rules that it must keep."""

from cktune.kernels.key import DependentLaunch, KernelKey, Shape
from cktune.kernels.multistage.algorithm import MultistageKey
from cktune.kernels.multistage.operands import Matrices
from cktune.kernels.split_k import ADD_SHARED_BYTES, MOST_SLICES
from cktune.model.arch import SIMDS, Architecture, architecture
from cktune.model.plan import round_up
from cktune.model.problem_base import Product
from cktune.model.types import DataType, Layout

_FP64_INSTRUCTION = Shape(16, 16, 8)
_USUAL_STAGES = 3
_MOST_STAGES = 8
_LARGEST_SIDE = 256
_MOST_THREADS = 512
_MOST_SUMS = 128
_TRANSPOSING_SUMS = 32
_OTHER_REGISTERS = 64  # Fragments, addresses, and a run of misaligned vectors.
_MOST_RESIDENT = 16
_SPLIT_BLOCKS_PER_UNIT = 4
_EVENLY_SHARED_BLOCKS = 24  # With so many each, compute-bound units all finish at about one time.
_UNROLLED_INSTRUCTIONS = 1024  # More would not stay in the instruction cache.


def instruction_tiles(arch: Architecture, dtype: DataType) -> list[Shape]:
    """The least that a wave multiplies at once. For FMA it is the grid of its lanes."""
    matrix_instruction = Shape(16, 16, 32 // dtype.size)
    if dtype is not DataType.FP32:
        return [matrix_instruction]
    fma = Shape(arch.wave_size // 8, 8, 4)
    return [fma, matrix_instruction] if arch.fast_fp64_products else [fma]


def uses_fp64(key: KernelKey) -> bool:
    """Whether it is a multistage kernel that multiplies fp32 by the fp64 matrix instruction."""
    algorithm = key.algorithm
    is_multistage_fp32 = algorithm.pipeline == "multistage" and key.signature.dtype is DataType.FP32
    return is_multistage_fp32 and algorithm.warp == _FP64_INSTRUCTION


class Geometry:
    def __init__(self, key: MultistageKey, layout: Layout | None = None) -> None:
        """`layout` is the product's, where a convolution with channels first changes it."""
        self.key, self.arch = key, architecture(key.arch)
        algorithm, dtype = key.algorithm, key.signature.dtype
        layout = layout or key.signature.product_layout
        self.tile, self.wave, self.warp = algorithm.tile, algorithm.wave, algorithm.warp
        self.waves = self.wave.m * self.wave.n * self.wave.k
        self.threads = self.waves * self.arch.wave_size
        self.dependent = algorithm.dependent_launch is not DependentLaunch.OFF
        self.uses_fp64 = uses_fp64(key)
        self.uses_fma = dtype is DataType.FP32 and not self.uses_fp64
        self.sums = self.tile.m * self.tile.n * self.wave.k // self.threads
        """What each thread holds."""
        self.sum_registers = 2 * self.sums if self.uses_fp64 else self.sums
        self.transposing_copies = self.uses_fma and self.sums >= _TRANSPOSING_SUMS

        self.stages = algorithm.stages or _USUAL_STAGES
        self.stage_bytes = self._tile_bytes(self.tile.m, layout.a_row_major)
        self.stage_bytes += self._tile_bytes(self.tile.n, not layout.b_row_major)
        self.epilogue_bytes = max(
            4 * self.wave.k * self.tile.m * (self.tile.n + 8), ADD_SHARED_BYTES
        )
        self.shared_bytes = max(self.stages * self.stage_bytes, self.epilogue_bytes)

    def _tile_bytes(self, extent: int, k_major: bool) -> int:
        """Of a SharedTile, in native/multistage/operand.h."""
        dtype = self.key.signature.dtype
        if k_major and not self.transposing_copies:
            return extent * (self.tile.k * dtype.size + 16)
        padding = 32 if dtype.size == 4 and not self.uses_fma else 16
        return self.tile.k * (extent * dtype.size + padding)

    def shared_bytes_for(self, steps: int) -> int:
        """A short K needs only some of the stages, which lets more blocks share a compute unit."""
        return max(min(self.stages, steps) * self.stage_bytes, self.epilogue_bytes)

    @property
    def unrolled_turns(self) -> int:
        """How many of a wave's slices of one step the main loop unrolls."""
        turns = self.tile.k // (self.wave.k * self.warp.k)
        instructions = 4 * self.sums if self.uses_fma else self.sums // 2
        return max(1, min(turns, 8, _UNROLLED_INSTRUCTIONS // instructions))

    def resident_blocks(self, shared_bytes: int) -> int:
        """How many blocks the kernel is compiled to fit on a compute unit."""
        assert self.arch.unit
        registers = min(self.sum_registers + max(self.sum_registers, _OTHER_REGISTERS), 255)
        limits = self.arch.unit.resident_blocks(self.waves, registers, shared_bytes)
        return max(1, min(_MOST_RESIDENT, *limits.values()))

    @property
    def split_blocks_per_unit(self) -> int:
        """How many blocks split-K tries to give each compute unit."""
        if self.uses_fp64 and self.key.signature.split_k < MOST_SLICES:
            return _EVENLY_SHARED_BLOCKS
        enough = max(1, _SPLIT_BLOCKS_PER_UNIT * SIMDS // self.waves)
        return min(enough, _SPLIT_BLOCKS_PER_UNIT, self.resident_blocks(self.shared_bytes))

    def product_of(self, matrices: Matrices) -> Product:
        """With the K that the main loop runs through."""
        product = matrices.product
        if matrices.summed == 1:
            return product
        return product._replace(k=matrices.summed * round_up(product.k, self.tile.k))

    def violation(self) -> str | None:
        return self._shape_violation() or self._schedule_violation() or self._resource_violation()

    def _shape_violation(self) -> str | None:
        tile, wave, warp, dtype = self.tile, self.wave, self.warp, self.key.signature.dtype
        if warp not in (legal := instruction_tiles(self.arch, dtype)):
            spelled = " or ".join(map(str, legal))
            return f"warp is the instruction tile, which for {dtype} is {spelled}"
        if any(side & (side - 1) for side in (*tile, *wave)):
            return "the sides of the tile and of the wave must be powers of two"
        whole = Shape(wave.m * warp.m, wave.n * warp.n, wave.k * warp.k)
        if any(side % part for side, part in zip(tile, whole, strict=True)):
            return f"the tile must be a multiple of wave times warp, {whole}"
        if max(tile.m, tile.n) > _LARGEST_SIDE or not 32 <= tile.k * dtype.size <= 1024:
            return f"tile m and n end at {_LARGEST_SIDE}, and tile k is from 32 to 1024 bytes"
        if self.threads > _MOST_THREADS:
            return f"wave counts a block's waves, whose threads must be at most {_MOST_THREADS}"
        return None

    def _schedule_violation(self) -> str | None:
        algorithm = self.key.algorithm
        if self.key.signature.split_k > MOST_SLICES:
            return f"split_k must be at most {MOST_SLICES}"
        if algorithm.stages == _USUAL_STAGES or not 2 <= self.stages <= _MOST_STAGES:
            return f"stages must be 0, for {_USUAL_STAGES}, or another from 2 to {_MOST_STAGES}"
        if self.dependent and not self.arch.dependent_launch:
            return f"{self.arch.name} has no dependent launch"
        if algorithm.dependent_launch is DependentLaunch.EARLY:
            return "dependent_launch is late or off"
        if algorithm.prefetch and not self.dependent:
            return "prefetch overlaps the previous kernel, so it needs dependent_launch"
        if algorithm.prefetch > 64:
            return "prefetch must be at most 64 steps, to stay within L2"
        return None

    def _resource_violation(self) -> str | None:
        assert self.arch.unit
        if self.shared_bytes > (room := self.arch.shared_bytes):
            return f"it needs {self.shared_bytes:,} bytes of shared memory, and has {room:,}"
        most = min(_MOST_SUMS, self.arch.unit.register_budget(self.waves) // 2 + 1)
        if self.uses_fp64:
            most //= 2
        if self.sums > most:
            return f"a thread would hold {self.sums} sums, and has room for {most}"
        return None
