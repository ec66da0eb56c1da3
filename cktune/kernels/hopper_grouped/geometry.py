"""The choices that make a grouped Hopper kernel, what follows from them, and their rules."""

from dataclasses import dataclass

from cktune.kernels.hopper.geometry import WGMMA_M
from cktune.kernels.hopper.weight_blocks import BLOCK_DEPTH, reserved_bytes
from cktune.kernels.key import UNIT, DependentLaunch, KernelAlgorithm, KernelKey, Shape
from cktune.model.arch import architecture
from cktune.model.plan import ceil_div, round_up
from cktune.model.types import Choice

DEPTHS = 64, 128, 256

_BARRIER_BYTES = 512
_MOST_STAGES, _MOST_RESIDENT, _LARGEST_CLUSTER = 24, 4, 2
_SYSTEM_SHARED_BYTES = 1024  # What CUDA keeps for each resident block.
_UNIT_REGISTERS = 64 << 10
_STORE_BYTES_PER_MMA = 2048
_AMPLE_STAGES = 4
_WIDTH_STEPS = 8
_MOST_REGISTERS, _MOST_REGISTERS_IF_QUANTISED = 240, 216
_BATCH_REGISTERS = 16  # For the dequantised weights of four wgmmas.
_TOKENS_OF_ONE_PRODUCER_WARP, _FEWEST_TOKENS_OF_A_LARGE_TILE = 32, 96
_MOST_TOKENS_IF_QUANTISED = 192  # More would take registers from the consumers to gather them.


class GroupedPipeline(Choice):
    COOPERATIVE = "tmagather"
    PINGPONG = "pingponggather"


@dataclass(frozen=True, kw_only=True)
class GroupedAlgorithm(KernelAlgorithm):
    """`tile` is tokens by weight rows by depth, and `wave` n the warpgroups that share it.

    `cluster` m is the number of blocks that multicast their weights to each other.
    """

    pipeline: GroupedPipeline
    cluster: Shape = UNIT
    stages: int = 0
    dependent_launch: DependentLaunch = DependentLaunch.OFF


GroupedKey = KernelKey[GroupedAlgorithm]


class Geometry:
    def __init__(self, key: GroupedKey) -> None:
        self.key = key
        signature, algorithm = key.signature, key.algorithm
        self.tokens, self.rows, self.depth = algorithm.tile
        self.cluster = algorithm.cluster.m
        self.quantised = signature.b_dtype is not signature.dtype
        self.rows_k_major = not signature.layout.b_row_major
        self.dependent = algorithm.dependent_launch is not DependentLaunch.OFF
        self.pingpong = algorithm.pipeline is GroupedPipeline.PINGPONG
        self.consumers = 2 if self.pingpong else algorithm.wave.n
        self.mmas = self.rows // (WGMMA_M * algorithm.wave.n)
        self.accumulators = self.mmas * self.tokens // 2
        producers = 32 if self.tokens <= _TOKENS_OF_ONE_PRODUCER_WARP else 128
        self.threads = 128 * self.consumers + producers
        self.unit_tokens = self.cluster * self.tokens
        self.width_step = max(16, round_up(ceil_div(self.tokens, _WIDTH_STEPS), 8))
        # TMA loads sorted tokens in boxes that divide the tile, so a small group loads only a part.
        boxes = range(8, self.tokens // 2 + 1, 8)
        self.token_box = max((box for box in boxes if self.tokens % box == 0), default=8)

        weight_bytes = 2 * self.rows * self.depth
        if self.quantised:
            weight_bytes = reserved_bytes(signature.b_dtype, self.rows)
        self.stage_bytes = weight_bytes + 2 * self.tokens * self.depth
        most_bytes = architecture(key.arch).shared_bytes
        # A large tile's epilogue stops the tensor cores. It is quicker through the larger buffers
        # that its last stage offers, and the ring then has all the memory.
        is_large = algorithm.wave.n == 2 and self.tokens >= _FEWEST_TOKENS_OF_A_LARGE_TILE
        self.keeps_last_stage = is_large and not self.quantised
        buffer_bytes = self.consumers * self.mmas * _STORE_BYTES_PER_MMA
        if self.keeps_last_stage:
            buffer_bytes = 0
        with_one, with_two = (
            (most_bytes - _BARRIER_BYTES - buffers * buffer_bytes) // max(self.stage_bytes, 1)
            for buffers in (1, 2)
        )
        self.store_buffers = 1 if with_two < with_one <= _AMPLE_STAGES else 2
        self.epilogue_bytes = self.store_buffers * buffer_bytes
        fixed_bytes = self.epilogue_bytes + _BARRIER_BYTES
        self.most_stages = min(_MOST_STAGES, (most_bytes - fixed_bytes) // max(self.stage_bytes, 1))
        self.stages = algorithm.stages or self.most_stages
        self.shared_bytes = self.stages * self.stage_bytes + fixed_bytes

        by_memory = (most_bytes + _SYSTEM_SHARED_BYTES) // (
            self.shared_bytes + _SYSTEM_SHARED_BYTES
        )
        # Registers are allotted to whole warpgroups.
        by_registers = _UNIT_REGISTERS // (round_up(self.threads, 128) * self._registers())
        alone = self.threads == 384  # Its consumers claim all the registers.
        self.resident = 1 if alone else max(1, min(by_memory, by_registers, _MOST_RESIDENT))

    def _registers(self) -> int:
        """About what a consumer thread needs."""
        if not self.quantised:
            return self.accumulators + 48
        return self._dequantising_registers() + _BATCH_REGISTERS * len(self.overlapping_widths)

    def _dequantising_registers(self) -> int:
        codes = 8 if self.key.signature.b_dtype.is_four_bit else 16
        return self.accumulators + 48 + self.mmas * codes

    @property
    def overlapping_widths(self) -> list[int]:
        """The widths whose dequantising loop has a batch in flight from one step to the next.

        ptxas holds that batch's registers for the whole kernel, so two widths cannot share them.
        The widest loops get those that there is room for.
        """
        spare = _MOST_REGISTERS_IF_QUANTISED - self._dequantising_registers()
        return self.widths[-max(1, spare // _BATCH_REGISTERS) :]

    @property
    def widths(self) -> list[int]:
        """The wgmmas among which a tile chooses, as in native/hopper/grouped.h."""
        widths, width = [], 2 * self.width_step
        while width < self.tokens:
            widths.append(width)
            width += (2 if 2 * width < self.tokens else 1) * self.width_step
        return [*widths, self.tokens]

    def violation(self) -> str | None:
        algorithm = self.key.algorithm
        if self.tokens % 8 or self.tokens > 256:
            return "tile m counts tokens, and must be a multiple of 8 up to 256, a wgmma's width"
        most = 1 if self.pingpong else 2
        if algorithm.wave != Shape(1, algorithm.wave.n, 1) or algorithm.wave.n > most:
            return f"wave counts a tile's warpgroups: at most {most} along n, and 1 elsewhere"
        if self.rows % (WGMMA_M * algorithm.wave.n) or self.mmas > 2:
            return "each warpgroup of the wave must get 64 or 128 of tile n"
        if algorithm.warp != (warp := Shape(self.tokens, WGMMA_M, 16)):
            return f"warp is the widest wgmma, which for this tile is {warp}"
        if algorithm.cluster != Shape(self.cluster, 1, 1) or self.cluster > _LARGEST_CLUSTER:
            return f"cluster is at most {_LARGEST_CLUSTER} along m, and 1 elsewhere"
        if self.quantised and self.cluster > 1:
            return "quantised weights are not multicast, so cluster must be 1x1x1"
        if self.quantised and not self.rows_k_major:
            return "quantised weights have layout rcr"
        if self.quantised and self.depth != BLOCK_DEPTH:
            return f"tile k must be {BLOCK_DEPTH}, the depth of a block of quantised weights"
        if self.quantised and self.tokens > _MOST_TOKENS_IF_QUANTISED:
            return f"with quantised weights, tile m is at most {_MOST_TOKENS_IF_QUANTISED}"
        if self.depth not in DEPTHS:
            return "tile k must be {}, {} or {}: whole 128-byte swizzled lines".format(*DEPTHS)
        if self._registers() > (
            _MOST_REGISTERS_IF_QUANTISED if self.quantised else _MOST_REGISTERS
        ):
            return f"a thread has no room for {self.accumulators} accumulators"
        if self.most_stages < 2:
            return f"two stages of {self.stage_bytes >> 10} KiB do not fit in shared memory"
        if algorithm.stages and not 2 <= self.stages < self.most_stages:
            return f"stages must be 0, for all {self.most_stages} that fit, or fewer but at least 2"
        return None
