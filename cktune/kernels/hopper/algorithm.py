"""The choices that make a Hopper kernel."""

from dataclasses import dataclass

from cktune.kernels.key import (
    UNIT,
    DependentLaunch,
    Epilogue,
    KernelAlgorithm,
    KernelKey,
    Scheduler,
    Shape,
)
from cktune.model.types import Choice


class HopperPipeline(Choice):
    TMA = "tma"
    PINGPONG = "pingpong"


@dataclass(frozen=True, kw_only=True)
class HopperAlgorithm(KernelAlgorithm):
    pipeline: HopperPipeline
    scheduler: Scheduler = Scheduler.AUTO
    epilogue: Epilogue = Epilogue.DEFAULT
    persistent: bool = False
    swap: bool = False
    cluster: Shape = UNIT
    stages: int = 0
    dependent_launch: DependentLaunch = DependentLaunch.OFF
    prefetch: int = 0
    stream_k: bool = False
    placed: bool = False
    halo: int = 0


HopperKey = KernelKey[HopperAlgorithm]
