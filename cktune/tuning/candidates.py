"""Which kernels a run tries on each problem."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from cktune.errors import InputError
from cktune.kernels.candidate import Candidate
from cktune.kernels.kernel import Kernel
from cktune.kernels.key import DependentLaunch, KernelKey
from cktune.kernels.sets import KernelSet, distinct
from cktune.model.operation_registry import default_op_for, operation_names
from cktune.model.origin import provider_prefix
from cktune.model.problem_base import Variant
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType, Layout
from cktune.providers.provider import Provider, Target
from cktune.providers.registry import chosen, origin_of, provider_named, provider_of
from cktune.runtime.device import Device

# NumPy comes with these, and listing kernels should not wait for it.
if TYPE_CHECKING:
    from cktune.dispatch.ranking import Ranking
    from cktune.dispatch.selection import Selector

CandidateSource = Callable[[AnyProblem], Sequence[Candidate]]
"""Gives the kernels that a run tries on a problem."""


def kernels_of_sets(
    sets: Sequence[KernelSet],
    arch: str,
    dtype: str | None = None,
    layout: str | None = None,
    op: str | None = None,
) -> list[Kernel]:
    """With no `op`, a layout implies its default one."""
    if layout and not op:
        op = default_op_for(Layout(layout))
    keys = []
    for kernel_set in sets:
        if arch not in kernel_set.archs:
            raise InputError(
                f"The kernel set {kernel_set.name} has nothing for {arch}, only for "
                f"{', '.join(kernel_set.archs)}. Choose another set or device."
            )
        keys += kernel_set.expand(arch, op=op, dtype=dtype, layout=layout)
    return [Kernel(key) for key in distinct(keys)]


def bare_id(name: str) -> str:
    """A kernel's name is its id behind its operation's name, or behind CK's `gemm_universal_`."""
    if provider := provider_prefix(name):
        return f"{provider}:{bare_id(name.partition(':')[2])}"
    kind, _, rest = name.partition("_")
    return rest.removeprefix("universal_") if kind in operation_names() else name


def of_type(kernels: Sequence[Kernel], dtype: str | None, layout: str | None) -> list[Kernel]:
    """None keeps all. Where nothing rounds to tf32, the kernels for fp32 serve."""
    if dtype and DataType(dtype) not in {kernel.key.signature.dtype for kernel in kernels}:
        dtype = DataType(dtype).stored
    return [
        kernel
        for kernel in kernels
        if (dtype is None or kernel.key.signature.dtype is DataType(dtype))
        and (layout is None or kernel.key.signature.layout is Layout(layout))
    ]


@dataclass(frozen=True)
class KernelChoice:
    """What `--set`, `--kernel`, `--ranking` and `--provider` say.

    Beside ids or a ranking, the sets only lend their users' kernels, whose ids do not parse.
    """

    arch: str
    sets: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()
    ranking: str | None = None
    providers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.ids and self.ranking:
            raise InputError("--kernel and --ranking each choose the kernels. Give only one.")
        for name in self.providers:
            if provider_named(name).origin.is_user_code and not self.sets:
                raise InputError(f"--provider {name} needs your kernel set. Name it with --set.")

    @cached_property
    def loaded_sets(self) -> list[KernelSet]:
        return [KernelSet.load(source) for source in self.sets or ["default"]]

    @cached_property
    def selector(self) -> Selector:
        from cktune.dispatch.selection import Selector
        from cktune.kernels.registry import Registry

        registry = Registry()
        if self.sets:
            for kernel in kernels_of_sets(self.loaded_sets, self.arch):
                if kernel.origin.is_user_code:
                    registry.register_kernel(kernel)
        return Selector(registry, self.arch, closed=False)

    def selector_on(self, device: Device) -> Selector:
        """One that chooses as a dispatcher on that device would, among the libraries too."""
        from cktune.dispatch.selection import Selector

        return Selector(self.selector.registry, self.arch, device, closed=False)

    @cached_property
    def target(self) -> Target:
        computing = cache(self.computing)
        return Target(self.arch, lambda problem: computing(problem.variant))

    def other_providers(
        self, libraries: bool = True, budget_seconds: float = math.nan
    ) -> tuple[Provider, ...]:
        """Those that take part beside the kernel sets. `libraries` is False with --no-vendor."""
        for name in self.providers:
            if not libraries and provider_named(name).origin.is_library:
                raise InputError(f"--no-vendor leaves out {name}, which --provider asks for.")
        return tuple(
            provider
            for provider in chosen(self.providers, budget_seconds)
            if not provider.in_kernel_sets and (libraries or not provider.origin.is_library)
        )

    @property
    def names_other_providers(self) -> bool:
        named = [*map(provider_named, self.providers), *map(provider_of, self.ids)]
        return any(not provider.in_kernel_sets for provider in named)

    @property
    def providers_suffice(self) -> bool:
        """Whether any provider's kernel will do, or the command is about particular kernels."""
        return self.names_other_providers or not (self.sets or self.ids or self.ranking)

    def with_providers(
        self, candidates_for: CandidateSource, others: Sequence[Provider]
    ) -> CandidateSource:
        """Adds the candidates that these providers list without a device."""

        def joined(problem: AnyProblem) -> list[Candidate]:
            listed = (each for other in others for each in other.candidates(problem, self.target))
            return [*candidates_for(problem), *listed]

        return joined

    def named(self, name: str) -> Candidate:
        identifier = bare_id(name)
        provider = provider_of(identifier)
        if not provider.origin.is_user_code:
            if candidate := provider.resolve(identifier, self.arch):
                return candidate
            if prefix := provider_prefix(identifier):
                provider_named(prefix)
                raise InputError(f"{identifier} is not the id of any kernel of {prefix}.")
            return Kernel(KernelKey.parse(identifier, self.arch))  # This says what is wrong.
        if kernel := self.selector.registry.lookup(identifier, self.arch):
            return kernel
        raise InputError(
            f"No kernel set here has {identifier} for {self.arch}. Name its set with --set; "
            "`cktune list --set SET` prints the ids."
        )

    def named_kernel(self, name: str) -> Kernel:
        if not isinstance(kernel := self.named(name), Kernel):
            raise InputError(
                f"{kernel.id} belongs to another library. cktune knows the parameters and code "
                "only of its own kernels and of yours."
            )
        return kernel

    def kernels(
        self, dtype: str | None = None, layout: str | None = None, op: str | None = None
    ) -> list[Kernel]:
        """Every kernel with a key that the options name, whatever the problem."""
        if self.ids:
            named = map(self.named, dict.fromkeys(self.ids))
            return [kernel for kernel in named if isinstance(kernel, Kernel)]
        if self.ranking:
            problems = self.loaded_ranking.problems
            picks = (kernel for problem in problems for kernel in self._pick(problem))
            return list({k.id: k for k in picks if isinstance(k, Kernel)}.values())
        return kernels_of_sets(self.loaded_sets, self.arch, dtype, layout, op)

    def candidate_source(
        self, lenient: bool = False, device: Device | None = None
    ) -> CandidateSource:
        """A set's kernels of other types and layouts are not candidates, and go unreported.

        If `lenient`, an id that names no kernel is left out instead of refused. With a `device`,
        a ranking's pick is the dispatcher's there, and otherwise the first that is no library's.
        """
        if self.ranking:
            _ = self.loaded_ranking
            return partial(self._pick, selector=self.selector_on(device) if device else None)
        if self.ids:
            found = map(self.selector.find, map(bare_id, self.ids))
            named = list(filter(None, found) if lenient else map(self.named, self.ids))
            return lambda problem: named
        _ = self.loaded_sets
        in_sets = [p for p in chosen(self.providers) if p.in_kernel_sets]
        return self.with_providers(lambda problem: (), in_sets)

    def computing(self, variant: Variant) -> list[Kernel]:
        """The sets' kernels for it. If those are only users', or none, the sets' other
        declarations add their variants for its types of B and C."""
        listed = self.kernels(variant.dtype, variant.layout, variant.op)
        exact = [kernel for kernel in listed if kernel.variant == variant]
        if any(not kernel.origin.is_user_code for kernel in exact):
            return exact
        keys = (key for each in self.loaded_sets for key in each.narrowed(self.arch, variant))
        return [*exact, *map(Kernel, keys)]

    @cached_property
    def loaded_ranking(self) -> Ranking:
        from cktune.dispatch.ranking import Ranking, check_arch

        ranking = Ranking.load(str(self.ranking))
        check_arch(ranking, self.arch)
        return ranking

    def ranks(self, problem: AnyProblem) -> bool:
        """Whether the ranking has an entry for the problem, with a kernel that can run it."""
        entry = self.loaded_ranking.entries.get(problem) if self.ranking else None
        found = map(self.selector.find, entry.times_us if entry else ())
        return any(kernel and kernel.supports(problem) for kernel in found)

    def _pick(self, problem: AnyProblem, selector: Selector | None = None) -> list[Candidate]:
        libraries, selector = selector is not None, selector or self.selector
        kernel = selector.select(problem, self.loaded_ranking, libraries=libraries).kernel
        return [kernel] if kernel else []


def with_incumbent(
    candidates_for: CandidateSource, ranking: Ranking, selector: Selector
) -> CandidateSource:
    """The kernel that a ranking already holds races too, so a narrower run cannot displace it."""

    def joined(problem: AnyProblem) -> list[Candidate]:
        name = ranking.incumbent(problem) or ""
        if kernel := selector.find(name):
            return [*candidates_for(problem), kernel]
        warn_of_absence(name, problem)
        return list(candidates_for(problem))

    return joined


def warn_of_absence(incumbent: str, problem: AnyProblem) -> None:
    if origin_of(incumbent).is_user_code:
        warnings.warn(
            f"{incumbent} is ranked for {problem}. It keeps that place, since it cannot "
            "race unless --set names its kernel set.",
            stacklevel=1,
        )


def without_dependent_launch(candidates_for: CandidateSource) -> CandidateSource:
    def plain(kernel: Candidate) -> Candidate:
        if not isinstance(kernel, Kernel):
            return kernel
        if kernel.key.fields["dependent_launch"] is DependentLaunch.OFF:
            return kernel
        return Kernel(kernel.key.replace(dependent_launch=DependentLaunch.OFF, prefetch=0))

    return lambda problem: [plain(kernel) for kernel in candidates_for(problem)]
