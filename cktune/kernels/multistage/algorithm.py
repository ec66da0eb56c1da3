"""The choices that make a multistage kernel."""

from dataclasses import dataclass

from cktune.kernels.key import DependentLaunch, KernelAlgorithm, KernelKey


@dataclass(frozen=True, kw_only=True)
class MultistageAlgorithm(KernelAlgorithm):
    stages: int = 0
    dependent_launch: DependentLaunch = DependentLaunch.OFF
    prefetch: int = 0


MultistageKey = KernelKey[MultistageAlgorithm]
