"""Which kernels a run tries on each problem."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from cktune.dispatch.ranking import Ranking, check_arch
from cktune.dispatch.selection import Selector
from cktune.errors import InputError
from cktune.kernels.kernel import Kernel
from cktune.kernels.sets import KernelSet
from cktune.model.key import DependentLaunch, KernelKey
from cktune.model.problem import Problem
from cktune.model.records import VENDOR

Field = Callable[[Problem], Sequence[Kernel]]


def kernels_of_set(
    kernel_set: KernelSet, arch: str, dtype: str | None = None, layout: str | None = None
) -> list[Kernel]:
    if not (keys := kernel_set.expand(arch, dtype=dtype, layout=layout)):
        raise InputError(
            f"The kernel set {kernel_set.name} has nothing for {arch}, only for "
            f"{', '.join(kernel_set.archs)}. Choose another set or device."
        )
    return [Kernel(key) for key in keys]


def from_set(source: str, arch: str) -> Field:
    """A set's kernels of other types and layouts are not candidates, so they are not reported."""
    kernels = cache(partial(kernels_of_set, KernelSet.load(source), arch))
    return lambda problem: [
        k for k in kernels(problem.dtype, problem.layout) if k.computes(problem)
    ]


def from_ids(identifiers: Sequence[str], arch: str) -> Field:
    kernels = [Kernel(KernelKey.parse(name.removeprefix("gemm_"), arch)) for name in identifiers]
    return lambda problem: kernels


def from_ranking(ranking: Ranking, arch: str) -> Field:
    """The dispatcher's pick among cktune's own kernels. The vendor is timed beside it anyway."""
    check_arch(ranking, arch)
    selector = Selector(None, arch)

    def pick(problem: Problem) -> list[Kernel]:
        kernel = selector.select(problem, lambda p: [k for k in ranking(p) if k != VENDOR]).kernel
        return [kernel] if isinstance(kernel, Kernel) else []

    return pick


def with_incumbent(field: Field, ranking: Ranking) -> Field:
    """The kernel that a ranking already holds races too, so a narrower run cannot displace it."""
    selector = Selector(None, ranking.device.arch)

    def joined(problem: Problem) -> list[Kernel]:
        ranked = [
            kernel for kernel in map(selector.find, ranking(problem)) if isinstance(kernel, Kernel)
        ]
        return [*field(problem), *ranked[:1]]

    return joined


def without_dependent_launch(field: Field) -> Field:
    def plain(kernel: Kernel) -> Kernel:
        if kernel.key.algorithm.dependent_launch is DependentLaunch.OFF:
            return kernel
        return Kernel(kernel.key.replace(dependent_launch=DependentLaunch.OFF, prefetch=0))

    return lambda problem: [plain(kernel) for kernel in field(problem)]
