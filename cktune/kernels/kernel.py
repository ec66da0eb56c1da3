"""A kernel that can be asked about a problem, run and checked."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cktune.bounded import BoundedCache
from cktune.errors import InputError
from cktune.kernels.candidate import Candidate
from cktune.kernels.family import Generator
from cktune.kernels.key import KernelKey
from cktune.kernels.patterns import check_legal
from cktune.kernels.user.key import UserKey
from cktune.kernels.user.python_family import PythonFunction
from cktune.kernels.user.python_recipe import PythonRecipe
from cktune.kernels.user.source_family import SourceFunction
from cktune.kernels.user.source_recipe import SourceRecipe
from cktune.model.accuracy import Accuracy
from cktune.model.operands import Role
from cktune.model.origin import OWN_KERNELS, USERS_KERNELS
from cktune.model.plan import ALIGNED, Alignments, Launch, LaunchPlan
from cktune.model.problems import AnyProblem
from cktune.model.source import CodeObject, Source
from cktune.runtime.device import Device
from cktune.runtime.launcher import compiled_with_launcher
from cktune.runtime.program import Program

# NumPy comes with these, and listing kernels should not wait for it.
if TYPE_CHECKING:
    from cktune.runtime.executable import Executable


class Kernel(Candidate):
    """The kernel of a key, which must be legal. Nothing is compiled until it runs."""

    def __init__(self, key: KernelKey, name: str | None = None) -> None:
        self.origin = USERS_KERNELS if isinstance(key, UserKey) else OWN_KERNELS
        self._family = _generator_of(key)
        self.compile_seconds = self._family.compile_seconds
        self.key, self.id, self.arch = key, key.id, key.arch
        self.name, self.variant = name or f"{key.signature.op}_{key.id}", key.variant
        self._code: BoundedCache[Source, CodeObject] = BoundedCache()  # Sizes may be compiled in.

    def computes(self, problem: AnyProblem) -> bool:
        """Whether the types and the layout agree, whatever the sizes."""
        return self.variant == (asked := problem.variant) or self.variant == asked.unrounded

    def why_not(self, problem: AnyProblem) -> str | None:
        if reason := problem.why_invalid():
            return reason
        if not self.computes(problem):
            return f"it computes {self.variant}"
        return self._family.why_not(self.key, problem)

    def why_not_here(
        self, problem: AnyProblem, device: Device | None, alignments: Alignments | None
    ) -> str | None:
        if alignments is None:
            return None
        needed, least = self.plan(problem, alignments).alignment, min(alignments)
        if needed > least:
            return f"it needs operands aligned to {needed} bytes, and one is aligned to {least}"
        return None

    def accuracy(self, problem: AnyProblem) -> Accuracy:
        return self._family.accuracy

    def source(self, problem: AnyProblem | None = None) -> Source:
        """A problem's epilogue is compiled in, and in some families its sizes."""
        return self._family.source(self.key, problem)

    def plan(self, problem: AnyProblem, alignments: Alignments = ALIGNED) -> LaunchPlan:
        plan = self._family.plan(self.key, problem, alignments)
        for repack in plan.repacks:
            if not any(x.slot == repack.slot and x.role is Role.CONSTANT for x in problem.operands):
                raise InputError(
                    f"{self.id} repacks slot {repack.slot}, which is no constant operand."
                )
        return plan

    def _nominal_launch(self) -> Launch:
        """The main launch on a problem that stands for the kernel."""
        *trials, last = self._family.nominal_problems(self.key)
        for problem in trials:
            with suppress(InputError):
                return self._main_launch(problem)
        return self._main_launch(last)

    def _main_launch(self, problem: AnyProblem) -> Launch:
        """A plan with no launches, as a Python function's, gives one that uses nothing."""
        launches = self.plan(problem).launches or (Launch("", 0, 0, ()),)
        return max(launches, key=lambda launch: launch.shared_bytes)

    def build(
        self, problem: AnyProblem, alignments: Alignments, code: CodeObject | None
    ) -> Program:
        assert code
        return self._family.program(problem, code, self.plan(problem, alignments))

    def executable(self, problem: AnyProblem, device: Device, alignments: Alignments) -> Executable:
        if (source := self.source(problem).retargeted(device.target)) not in self._code:
            self._code[source] = compiled_with_launcher(source)
        return self.build(problem, alignments, self._code[source]).load(device)


def _generator_of(key: KernelKey) -> Generator[Any, Any]:
    match key:
        case UserKey(recipe=PythonRecipe() as function):
            return PythonFunction(key, function)
        case UserKey(recipe=SourceRecipe() as source):
            return SourceFunction(key, source)
    return check_legal(key).family
