"""Everything that follows from a Hopper key, and the rules that it must keep."""

import math

from cktune.kernels.hopper.algorithm import HopperKey, HopperPipeline
from cktune.kernels.hopper.weight_blocks import BLOCK_DEPTH, reserved_bytes
from cktune.kernels.key import DependentLaunch, Epilogue, Scheduler, Shape
from cktune.model.arch import architecture
from cktune.model.plan import ceil_div, round_up
from cktune.model.types import DataType, Direction, Layout
from cktune.model.weights import SCALE_BLOCK
from cktune.ops.conv import CONV

LINE_BYTES = 128
"""One swizzled line."""
WGMMA_M = 64
"""The rows of one wgmma."""
HALO_LINES = 8
"""What a stage sets aside for a halo: one whole swizzle."""

_BARRIER_BYTES = 512
_MOST_STAGES = 24
_AMPLE_STAGES = 4
_FEW_SUMS = 96  # What two consumers can each hold without the registers of the producers.
_LARGEST_CLUSTER, _LARGEST_SPLIT = 8, 256
_LARGEST_OWN_PARTIALS = 20 << 10
_STRIP_ROWS = 2048  # About the square root of what one wave of large tiles covers.


def oriented(shape: Shape, swap: bool) -> Shape:
    """Between the problem's (M, N) and wgmma's (rows, columns), in either direction."""
    return Shape(shape.n, shape.m, shape.k) if swap else shape


def part_lines(lines: int, multicast: int) -> int:
    """What each block loads of a box that several share. The last parts may overlap."""
    return 8 * ceil_div(lines, 8 * multicast)


class Geometry:
    """A key in wgmma's terms: with swapped operands, the rows are the problem's N.

    A key is legal by its geometry without block scales. Those take registers and shared memory.
    """

    def __init__(self, key: HopperKey, block_scaled: bool = False) -> None:
        self.key, self.block_scaled = key, block_scaled
        algorithm, layout = key.algorithm, key.signature.product_layout
        self.swap, self.split_k = algorithm.swap, key.signature.split_k
        self.rows, self.tile_columns, self.depth = oriented(algorithm.tile, self.swap)
        self.halo, self.halo_lines = algorithm.halo, HALO_LINES if algorithm.halo else 0
        self._warpgroups_m, self.warpgroups_n, _ = oriented(algorithm.wave, self.swap)
        self.columns = max(1, self.tile_columns // self.warpgroups_n)  # Of one warpgroup.
        self.cluster_rows, self.cluster_columns, _ = oriented(algorithm.cluster, self.swap)
        self.split_in_memory = self.split_k > _LARGEST_CLUSTER
        self.cluster_slices = 1 if self.split_in_memory else self.split_k
        self.cluster_blocks = self.cluster_rows * self.cluster_columns * self.cluster_slices
        self.dependent = algorithm.dependent_launch is not DependentLaunch.OFF
        dtype = key.signature.dtype
        self.line, self.instruction_depth = LINE_BYTES // dtype.size, 32 // dtype.size
        self.quantised = key.signature.b_dtype.is_four_bit
        self.converts_integers = (
            dtype is DataType.INT8 and key.signature.out_dtype is not DataType.INT32
        )
        # wgmma transposes only 16-bit types. The others are packed K-major first.
        self.transposes = dtype.size != 2 and layout is not Layout.RCR
        k_major = not layout.b_row_major or self.transposes, layout.a_row_major or self.transposes
        self.rows_k_major, self.columns_k_major = k_major if self.swap else k_major[::-1]

        self.pingpong = algorithm.pipeline is HopperPipeline.PINGPONG
        self.tile_consumers = self._warpgroups_m * self.warpgroups_n
        self.consumers = 2 if self.pingpong else self.tile_consumers
        self.mmas_m = self.rows // (WGMMA_M * self._warpgroups_m)
        self.accumulators = self.mmas_m * self.columns // 2
        self._lay_out_scales()
        # fp8 multiplies into promotion buffers, which it then adds to the accumulators.
        self._most_sums = self._room_for_sums()
        chunks = self.mmas_m * self.depth // self.line
        self.interwave = algorithm.scheduler is Scheduler.INTERWAVE
        overlaps = (
            not self.interwave
            and chunks > 1
            and self.accumulators + self.columns + self._held_scales <= self._most_sums
        )
        self.promotion_buffers = 0
        if dtype.is_float8:
            self.promotion_buffers = 2 if overlaps else 1
        self.held_sums = self.accumulators + self.promotion_buffers * self.columns // 2
        if self.quantised:  # Two batches of dequantised weights, and a stage's codes.
            self.held_sums += 32 + 8 * self.mmas_m
        self.transposes_rows = self._can_transpose_rows()
        if self.transposes_rows:
            self.rows_k_major = False
            self.held_sums += self._transposing_registers()
        # A whole producer warpgroup is there only to hand its registers to the consumers.
        reallocates_registers = self.consumers == 2 and self.held_sums > _FEW_SUMS
        loading_warps = 4 if reallocates_registers else 2 if block_scaled else 1
        self.threads = 128 * self.consumers + 32 * loading_warps
        self.strip_units = max(1, _STRIP_ROWS // (self.rows * self.cluster_rows))
        # Loads of one line from within a GPC are merged on their way to L2, and an idle GPU gives
        # each GPC 16 consecutive blocks. So those take the patch of tiles that loads fewest lines.
        if algorithm.placed:
            self.strip_units = min(
                (2, 4, 8), key=lambda n: n * self.rows + 16 // n * self.tile_columns
            )

        self.staged_store = algorithm.epilogue is Epilogue.CSHUFFLE
        widest = LINE_BYTES // key.signature.out_dtype.size
        self.store_columns = max(16, min(widest, 1 << self.columns.bit_length() - 1))
        stage_lines = algorithm.tile.m + self.halo_lines + (self.halo + 1) * algorithm.tile.n
        self.stage_bytes = stage_lines * self.depth * dtype.size
        if self.quantised:
            self.stage_bytes = self.tile_columns * self.depth * dtype.size
            self.stage_bytes += reserved_bytes(key.signature.b_dtype, self.rows)
        warps, groups, slices = 4 * self.tile_consumers, self.accumulators // 4, self.cluster_slices
        # Whether a sum's order, and so its rounding, depends on the element's place in the grid.
        self.order_varies = algorithm.stream_k or (self.staged_store and slices > 2)
        self.workspace_partial_bytes = warps * (512 * groups + 128)
        self.partial_bytes = 512 * (
            (slices - 1) * ceil_div(warps, slices) * groups
            if self.staged_store
            else slices * ceil_div(groups, slices) * warps
        )
        self._lay_out_shared_memory()
        if block_scaled and self.stages < Geometry(key).stages:
            self._try_narrower_stores()

    def _transposing_registers(self) -> int:
        """Two batches of fragments, and their addresses."""
        return 8 + 16 * self.mmas_m

    def _can_transpose_rows(self) -> bool:
        """tf32 rows that are not K-major can go through registers, which saves packing them."""
        signature = self.key.signature
        layout = signature.product_layout
        is_k_major = not layout.b_row_major if self.swap else layout.a_row_major
        spare = 32 if self.key.algorithm.stream_k else 0  # Its reduction would spill otherwise.
        fits = self.held_sums + self._transposing_registers() + spare <= self._most_sums
        can_multicast = self.cluster_columns in (1, 2, 4)  # A box has 32 lines.
        return signature.dtype is DataType.TF32 and not is_k_major and fits and can_multicast

    def _lay_out_scales(self) -> None:
        """As native/hopper/block_scales.h does. Tiles must start on multiples of the segment."""
        self.scale_segment, self.scale_bytes, self._held_scales = SCALE_BLOCK, 0, 0
        self.scale_products = 0
        if not self.block_scaled:
            return
        if self.swap:  # A warp's 16 rows share a scale, and every column has its own.
            self.scale_segment = 16
            a_slots, b_lines = self.warpgroups_n * round_up(self.columns, 16), self.rows
            self._held_scales = round_up(self.columns, 16) // 4
        else:
            self.scale_segment = math.gcd(self.columns, SCALE_BLOCK)
            a_slots, b_lines = self.rows, self.tile_columns
            self._held_scales = 2 * self.columns // self.scale_segment
        slots = a_slots + round_up(b_lines // self.scale_segment, 4)
        if self._takes_scale_products():
            latest_start = SCALE_BLOCK - self.scale_segment
            self.scale_products = ceil_div(latest_start + self.columns, SCALE_BLOCK)
            slots, self._held_scales = self.scale_products * self.rows, 2 * self.scale_products
        self.scale_bytes = 4 * slots * self.depth // SCALE_BLOCK

    def _takes_scale_products(self) -> bool:
        """native/hopper/scale_products.h needs a whole producer warpgroup, and steps long enough to
        hide its loads. It repeats the main loop for each segment of a block, so at most 8 times."""
        has_idle_warps = self.consumers == 2 and self.accumulators + self.columns // 2 > _FEW_SUMS
        is_tall = not self.swap and self.warpgroups_n == 1 and self.rows % 128 == 0
        return has_idle_warps and is_tall and self.scale_segment >= 16

    def _try_narrower_stores(self) -> None:
        """The scales have cost a stage. Store buffers of half the width may win it back."""
        stages, columns = self.stages, self.store_columns
        # With the large tiles that take products, three stages leave room to stage all of C.
        ample = 3 if self.scale_products else _AMPLE_STAGES
        if stages < ample and columns > 32:
            self.store_columns = columns // 2
            self._lay_out_shared_memory()
            if self.stages == stages:
                self.store_columns = columns
                self._lay_out_shared_memory()

    def why_not_block_scales(self) -> str | None:
        if (held := self.held_sums + self._held_scales) > (limit := self._most_sums):
            return f"a thread would hold {held} accumulators and scales, and has room for {limit}"
        if self.stages < 2:
            return "two stages and their scales do not fit in shared memory"
        return self._partials_violation()

    def _room_for_sums(self) -> int:
        """What a thread can hold, beside all else, before ptxas spills or serialises the wgmmas."""
        signature = self.key.signature
        if self.consumers == 3:
            return 88 if self.key.algorithm.stream_k or signature.dtype.is_float8 else 96
        if signature.out_dtype.size > 2:
            return 176
        return 192 if self.quantised and self.consumers == 2 else 208

    def _lay_out_shared_memory(self) -> None:
        """Stages come first. Whatever they leave deepens the epilogue's ring of store buffers."""
        room = architecture(self.key.arch).shared_bytes - _BARRIER_BYTES
        boxes = self.mmas_m * ceil_div(self.columns, self.store_columns)
        buffer_set = (
            4 * self.consumers * 16 * self.store_columns * self.key.signature.out_dtype.size
        )
        self.store_buffers = 1 if self.halo else min(2, boxes)  # A halo's stores are not by TMA.
        self.epilogue_bytes = self.store_buffers * buffer_set if self.staged_store else 0
        small = self.partial_bytes <= _LARGEST_OWN_PARTIALS and not self.staged_store
        self._partials_in_ring = self.cluster_slices > 1 and not small
        if self.cluster_slices > 1 and small:
            self.epilogue_bytes = self.partial_bytes
        each_stage = self.stage_bytes + self.scale_bytes
        self.most_stages = min(_MOST_STAGES, (room - self.epilogue_bytes) // each_stage)
        self.stages = min(self.key.algorithm.stages or self.most_stages, self.most_stages)
        ring_bytes = self.stages * each_stage
        # Fewer stages otherwise leave room for a second block, which a persistent grid never has.
        takes_the_rest = self.block_scaled and self.key.algorithm.persistent
        if self.staged_store and (self.stages == self.most_stages or takes_the_rest):
            self.store_buffers = min(boxes, (room - ring_bytes) // buffer_set)
            self.epilogue_bytes = self.store_buffers * buffer_set
        self.shared_bytes = ring_bytes + self.epilogue_bytes + _BARRIER_BYTES

    def violation(self) -> str | None:
        return (
            self._tile_violation()
            or self._weights_violation()
            or self._halo_violation()
            or self._cluster_violation()
            or self._schedule_violation()
            or self._memory_violation()
        )

    def _tile_violation(self) -> str | None:
        algorithm = self.key.algorithm
        row_axis, column_axis = "nm" if self.swap else "mn"
        if self.rows % WGMMA_M or self.rows > 256:
            return f"tile {row_axis} must be 64, 128, 192 or 256, since a wgmma has 64 rows"
        if self.tile_columns % 8 or self.tile_columns > 256:
            return f"tile {column_axis} must be a multiple of 8 up to 256, a wgmma's width"
        if self.key.signature.dtype is DataType.INT8 and self.columns > 32 and self.columns % 16:
            return f"for int8, a warpgroup's tile {column_axis} above 32 must be a multiple of 16"
        if self.depth not in (depths := (self.line, 2 * self.line, 4 * self.line)):
            return "tile k must be {}, {} or {}: whole 128-byte swizzled lines".format(*depths)
        most = 1 if self.pingpong else 3
        if self.tile_consumers > most or self.warpgroups_n > 2 or algorithm.wave.k != 1:
            return f"wave counts a tile's warpgroups: at most {most} along {row_axis}" + (
                ", 1 elsewhere" if self.pingpong else f", or 2 along {column_axis}"
            )
        if self.rows % (WGMMA_M * self._warpgroups_m):
            return f"each warpgroup of the wave must get a multiple of 64 of tile {row_axis}"
        if self.tile_columns % (8 * self.warpgroups_n):
            return f"each warpgroup of the wave must get a multiple of 8 of tile {column_axis}"
        instruction = Shape(WGMMA_M, self.columns, self.instruction_depth)
        if algorithm.warp != (warp := oriented(instruction, self.swap)):
            return f"warp is the wgmma instruction, which for this tile is {warp}"
        if self.held_sums > (limit := self._most_sums):
            return f"a thread would hold {self.held_sums} accumulators, and has room for {limit}"
        if not self.columns_k_major and self.columns % WGMMA_M:
            signature = self.key.signature
            where = signature.direction if signature.op == CONV else f"layout {signature.layout}"
            multiple = WGMMA_M * self.warpgroups_n
            return f"in {where}, tile {column_axis} must be a multiple of {multiple}"
        if self.staged_store and self.key.signature.out_dtype.size == 1 and self.columns % 16:
            multiple = 16 * self.warpgroups_n
            return f"for an 8-bit C, cshuffle needs a multiple of {multiple} as tile {column_axis}"
        if self.staged_store and self.columns < 16:
            least = 16 * self.warpgroups_n
            return f"the cshuffle epilogue needs a tile {column_axis} of at least {least}"
        return None

    def _weights_violation(self) -> str | None:
        if not self.quantised:
            return None
        if not self.swap:
            return "4-bit weights need swap, since wgmma takes only its rows from registers"
        if self.depth != BLOCK_DEPTH:
            return f"tile k must be {BLOCK_DEPTH}, the depth of a block of 4-bit weights"
        if self.mmas_m > 2:
            return "a warpgroup dequantises at most 128 of tile n"
        if self.cluster_columns > 1:
            return "4-bit weights are not multicast, so cluster m must be 1"
        return None

    def _halo_violation(self) -> str | None:
        if not self.halo:
            return None
        if self.key.signature.direction not in (Direction.FORWARD, Direction.BACKWARD_DATA):
            return "a halo is for a convolution's fwd and bwd_data"
        if not 0 < self.halo <= HALO_LINES:
            return f"halo is the filter's width less one, and at most {HALO_LINES}"
        if self.depth != self.line or not self.staged_store:
            return f"a halo needs tile k {self.line}, and the cshuffle epilogue"
        return None

    def _cluster_violation(self) -> str | None:
        if self.key.algorithm.cluster.k != 1:
            return "cluster k must be 1: split_k sets the blocks along K"
        if self.cluster_blocks > _LARGEST_CLUSTER:
            return f"cluster times split_k is {self.cluster_blocks} blocks, and a cluster holds 8"
        for extent, k_major, multicast in (
            (self.rows, self.rows_k_major, self.cluster_columns),
            (self.tile_columns, self.columns_k_major, self.cluster_rows),
        ):
            lines = extent if k_major else self.line
            if (multicast - 1) * part_lines(lines, multicast) >= lines:
                return f"multicast cannot cut {lines} lines into {multicast} multiples of 8"
        return None

    def _schedule_violation(self) -> str | None:
        algorithm = self.key.algorithm
        if self.split_k > 1 and (self.pingpong or algorithm.persistent):
            return "split_k needs pipeline tma, and persistent off"
        if self.split_in_memory and (self.staged_store or self.split_k > _LARGEST_SPLIT):
            return f"a split_k above 8 needs the default epilogue, and ends at {_LARGEST_SPLIT}"
        if algorithm.stream_k and not algorithm.persistent:
            return "stream_k deals the steps of K to resident blocks, so it must be persistent"
        alone = self.cluster_blocks == 1 and not algorithm.stream_k
        if algorithm.placed and (self.dependent or not alone):
            return "placed rules out clusters, stream_k and dependent_launch, which scatter blocks"
        alternates = self.key.signature.dtype.is_float8 and self.tile_consumers == 2
        if algorithm.scheduler is not Scheduler.AUTO and not (self.interwave and alternates):
            return "the scheduler is auto, or interwave where two warpgroups share an fp8 tile"
        if self.pingpong and not algorithm.persistent:
            return "pingpong alternates between a block's tiles, so it must be persistent"
        if algorithm.prefetch and algorithm.dependent_launch is DependentLaunch.OFF:
            return "prefetch overlaps the previous kernel, so it needs dependent_launch"
        if algorithm.prefetch and self.key.signature.op == CONV:
            return "only a GEMM has prefetch"
        if algorithm.prefetch > 64:
            return "prefetch must be at most 64 steps, to stay within L2"
        return None

    def _memory_violation(self) -> str | None:
        if self.most_stages < 2:
            return f"two stages of {self.stage_bytes >> 10} KiB do not fit in shared memory"
        if self.key.algorithm.stages and not 2 <= self.stages < self.most_stages:
            return f"stages must be 0, for all {self.most_stages} that fit, or fewer but at least 2"
        return self._partials_violation()

    def _partials_violation(self) -> str | None:
        if self._partials_in_ring and self.partial_bytes > self.stages * self.stage_bytes:
            return "split_k's partial sums do not fit in the memory of the stages"
        return None
