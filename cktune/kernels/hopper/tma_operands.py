"""How TMA reaches an operand that is a matrix: its tensor map, and any packing pass before it."""

from dataclasses import replace

from cktune.kernels.hopper.geometry import LINE_BYTES, Geometry, part_lines
from cktune.kernels.hopper.weight_blocks import BLOCK_ROWS, WeightBlocks
from cktune.model.matrix import Matrix
from cktune.model.plan import Group, Launch, Pointer, Slot, TensorMap, ceil_div, int64, round_up
from cktune.model.types import DataType
from cktune.model.weights import WeightFormat
from cktune.ops.gemm.problem import WEIGHT_SCALE_NAMES, Problem

LARGEST_COORDINATE = 2**31 - 2**12  # A cluster's last tile may hang past the matrix.
TMA_ALIGNMENT = 16
_PACKING_THREADS = 256


class TmaOperand:
    """One operand's tile. TMA fills lines outside a matrix far more slowly than it loads lines
    inside, so the plan keeps boxes inside wherever it can."""

    def __init__(self, geometry: Geometry, matrix: Matrix, slot: Slot) -> None:
        self._geometry = geometry
        self.slot = slot
        self.matrix = matrix
        self._packed_at = -1
        self.size = matrix.rows if slot is Slot.A else matrix.columns
        self._extent, self._k_major, self._multicast = (
            (geometry.rows, geometry.rows_k_major, geometry.cluster_columns)
            if (slot is Slot.B) == geometry.swap
            else (geometry.tile_columns, geometry.columns_k_major, geometry.cluster_rows)
        )
        self._transposed = self._k_major and self.matrix.row_major != (slot is Slot.A)

    def needs_packing(self, alignment: int) -> bool:
        return self._transposed or not suits_tma(self.matrix, alignment)

    def pack(self, offset: int) -> Launch:
        """From here on the operand is its copy at that offset of the workspace."""
        source, size = self.matrix, self.matrix.dtype.size
        packed = replace(source, row_major=source.row_major != self._transposed)
        unit = LINE_BYTES if packed.inner * size > LINE_BYTES else 32
        packed = replace(packed, ld=round_up(packed.inner, unit // size))
        self.matrix, self._packed_at = packed, offset
        numbers = (
            offset,
            source.ld * size,
            packed.ld * size,
            source.batch * source.outer,
            source.inner * size,
            source.outer,
        )
        end = offset + packed.batch * packed.outer * packed.ld * size
        ends = Pointer(self.slot, source.span_bytes), Pointer(Slot.WORKSPACE, end)
        arguments = Group((*ends, *map(int64, numbers)))
        entry, run, sharers = ("transpose", 128, 4) if self._transposed else ("realign", 16, 1)
        threads = packed.batch * packed.outer * ceil_div(packed.inner * size, run) * sharers
        blocks = ceil_div(threads, _PACKING_THREADS)
        dependent = self._geometry.dependent
        return Launch(entry, blocks, _PACKING_THREADS, (arguments,), dependent=dependent)

    def map(self) -> TensorMap:
        slot = self.slot if self._packed_at < 0 else Slot.WORKSPACE
        plain = matrix_map(slot, self.matrix, self._geometry.line, self._box_lines())
        tf32 = self._geometry.key.signature.dtype is DataType.TF32  # wgmma alone would truncate.
        return replace(plain, offset=max(self._packed_at, 0), tf32=tf32)

    def _box_lines(self) -> int:
        """A matrix shorter than a box leaves stale lines, which reach only outputs outside C."""
        if self._k_major:
            halo_lines = self._geometry.halo_lines if self.slot is Slot.A else 0
            part = part_lines(self._extent + halo_lines, self._multicast)
            return min(part, self.size + halo_lines)
        return part_lines(self._geometry.line, self._multicast)

    def loaded(self) -> int:
        boxes = 1 if self._k_major else self._extent // self._geometry.line
        return self._box_lines() * self._multicast * boxes

    def step_bytes(self) -> int:
        """What lands in a stage."""
        geometry = self._geometry
        taps = geometry.halo + 1 if self.slot is Slot.B else 1
        return taps * self.loaded() * geometry.depth * geometry.key.signature.dtype.size

    def batch_mask(self) -> int:
        """For the batch index: all ones, or zero where one matrix serves every batch."""
        return -1 if self.matrix.batch > 1 else 0

    def last_origin(self, reads_result: bool) -> int:
        """The last tile moves back over its neighbour, and both store the same values there."""
        # With a beta the second would add the first's result.
        if reads_result or self._geometry.order_varies:
            return LARGEST_COORDINATE
        return max(0, round_up(self.size - self._extent, self._origin_step()))

    def _origin_step(self) -> int:
        """TMA starts a box on 16 bytes, and B's block scales need whole segments."""
        if self.slot is Slot.A:
            return 1 if self._k_major else 8
        step = 16 if self._geometry.key.signature.out_dtype.size == 1 else 8
        return max(step, self._geometry.scale_segment) if self._geometry.block_scaled else step


class QuantisedOperand(TmaOperand):
    """B as 4-bit weights, which TMA reads from their repacked blocks."""

    def __init__(self, geometry: Geometry, problem: Problem, weights: WeightFormat) -> None:
        super().__init__(geometry, problem.matrices[Slot.B], Slot.B)
        self.blocks = WeightBlocks.of(problem, weights, ("b", *WEIGHT_SCALE_NAMES), problem.k)

    def needs_packing(self, alignment: int) -> bool:
        return False

    def map(self) -> TensorMap:
        return self.blocks.map(self._extent)

    def step_bytes(self) -> int:
        return self._extent // BLOCK_ROWS * self.blocks.block_bytes

    def last_origin(self, reads_result: bool) -> int:
        return LARGEST_COORDINATE  # A tile starts on a block.


def suits_tma(matrix: Matrix, alignment: int) -> bool:
    return alignment >= TMA_ALIGNMENT and matrix.ld * matrix.dtype.size % TMA_ALIGNMENT == 0


def matrix_map(slot: Slot, matrix: Matrix, line: int, lines: int) -> TensorMap:
    """Boxes of `lines` lines of `line` elements, swizzled over the width of a line."""
    size = matrix.dtype.size
    sizes = matrix.inner, matrix.outer, matrix.batch
    strides = matrix.ld * size, matrix.strides[0] * size
    swizzle = line * size if line * size > TMA_ALIGNMENT else 0
    return TensorMap(slot, size, sizes, strides, (line, lines, 1), swizzle)
