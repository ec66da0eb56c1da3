"""The choices that make a kernel of the tile family."""

from dataclasses import dataclass

from cktune.kernels.key import Epilogue, KernelAlgorithm, KernelKey, Scheduler
from cktune.model.types import Choice


class TilePipeline(Choice):
    COMPV3 = "compv3"
    COMPV4 = "compv4"
    MEM = "mem"


@dataclass(frozen=True, kw_only=True)
class TileAlgorithm(KernelAlgorithm):
    pipeline: TilePipeline
    scheduler: Scheduler = Scheduler.AUTO
    epilogue: Epilogue = Epilogue.DEFAULT
    pad_m: bool = True
    pad_n: bool = True
    pad_k: bool = True
    persistent: bool = False
    stages: int = 0
    stream_k: bool = False


TileKey = KernelKey[TileAlgorithm]
