"""What a check answers for today, and which parts of it are new since the baseline."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from cktune.gate.baseline import Baseline
from cktune.kernels.candidate import Candidate
from cktune.kernels.kernel import Kernel
from cktune.model.problems import AnyProblem
from cktune.model.records import Status
from cktune.model.workload import NamedProblem
from cktune.tuning.candidates import CandidateSource, KernelChoice
from cktune.wording import counted

_IDS_NAMED = 5


def able_kernels(
    candidates_for: CandidateSource, problems: Iterable[AnyProblem]
) -> list[Candidate]:
    """Those that can run at least one of the problems."""
    able = {k.id: k for problem in problems for k in candidates_for(problem) if k.supports(problem)}
    return list(able.values())


def with_keys(candidates: Iterable[Candidate]) -> list[Kernel]:
    """Only a kernel that is made from a key has machine code for the static gate to judge."""
    return [candidate for candidate in candidates if isinstance(candidate, Kernel)]


def users_kernels(choice: KernelChoice) -> list[Kernel]:
    """A program that registers their set may be given any of them, whatever is ranked."""
    return [] if choice.ids else list(choice.selector.registry)


def gated_ids(choice: KernelChoice, kernels: Iterable[Candidate]) -> frozenset[str]:
    """What a baseline stores, so that a check can tell which kernels are new."""
    return frozenset(kernel.id for kernel in (*kernels, *users_kernels(choice)))


class GatedSet:
    """The kernels on offer for the baseline's problems, and for those of today's workload."""

    def __init__(
        self,
        baseline: Baseline,
        choice: KernelChoice,
        candidates_for: CandidateSource,
        workload: Sequence[NamedProblem],
    ) -> None:
        self.baseline, self.choice, self.candidates_for = baseline, choice, candidates_for
        recorded = baseline.problems
        self.new_problems = [item for item in workload if item.problem not in recorded]
        self.problems = [*recorded, *(item.problem for item in self.new_problems)]

    def is_new(self, kernel: str) -> bool:
        """A baseline that does not list its gated kernels knows only those that it holds."""
        return kernel not in (self.baseline.gated_kernels or self.baseline.footprints)

    def excuses(self, kernel: str, status: Status) -> bool:
        """A kernel that was already broken is no regression. A wrong result is never excused."""
        return status is not Status.WRONG and kernel in self.baseline.broken_kernels

    @cached_property
    def new_users_kernels(self) -> list[Kernel]:
        return [kernel for kernel in users_kernels(self.choice) if self.is_new(kernel.id)]

    def kernels_for(self, problem: AnyProblem) -> list[Candidate]:
        return able_kernels(
            lambda _: [*self.candidates_for(problem), *self.new_users_kernels], [problem]
        )


def new_kernels_note(ids: Iterable[str], passed: str) -> list[str]:
    """One sentence, or none if there are no ids."""
    if not (names := sorted(ids)):
        return []
    shown = ", ".join(names[:_IDS_NAMED])
    if len(names) > _IDS_NAMED:
        shown += f" and {len(names) - _IDS_NAMED} more"
    return [f"{counted(len(names), 'kernel')} outside the baseline {passed}: {shown}."]
