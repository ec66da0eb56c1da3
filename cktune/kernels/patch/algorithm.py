"""The choices that make a kernel of the patch family."""

from dataclasses import dataclass

from cktune.kernels.key import UNIT, DependentLaunch, KernelAlgorithm, KernelKey, Shape


@dataclass(frozen=True, kw_only=True)
class PatchAlgorithm(KernelAlgorithm):
    stages: int = 0
    dependent_launch: DependentLaunch = DependentLaunch.OFF
    footprint: Shape = UNIT


PatchKey = KernelKey[PatchAlgorithm]
