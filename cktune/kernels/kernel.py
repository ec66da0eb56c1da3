"""A kernel that can be asked about a problem, run and checked."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cktune.compile import cache
from cktune.errors import InputError
from cktune.kernels.candidate import Candidate
from cktune.kernels.elementwise import nominal_elementwise
from cktune.kernels.family import Generator
from cktune.kernels.patch.family import nominal_convolution
from cktune.kernels.patterns import check_legal
from cktune.kernels.user.family import User
from cktune.kernels.user.key import UserKey
from cktune.model.key import KernelKey, Pipeline, Shape
from cktune.model.plan import ALIGNED, Alignments, Launch, LaunchPlan
from cktune.model.problems import AnyProblem
from cktune.model.source import CodeObject, Source
from cktune.model.types import Op
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.gemm.problem import gemm_of
from cktune.runtime.device import Device

# NumPy comes with these, and listing kernels should not wait for it.
if TYPE_CHECKING:
    from cktune.runtime.executable import Executable


class Kernel(Candidate):
    """The kernel of a key, which must be legal. Nothing is compiled until it runs."""

    def __init__(self, key: KernelKey, name: str | None = None) -> None:
        self._is_users = isinstance(key, UserKey)
        self._family: Generator[Any] = User() if self._is_users else check_legal(key).family
        self.key, self.id, self.arch = key, key.id, key.arch
        self.name, self.variant = name or f"{key.signature.op}_{key.id}", key.variant
        self._code: dict[Source, CodeObject] = {}

    def computes(self, problem: AnyProblem) -> bool:
        """Whether the types and the layout agree, whatever the sizes."""
        return self.variant == (asked := problem.variant) or self.variant == asked.unrounded

    def why_not(self, problem: AnyProblem) -> str | None:
        if reason := problem.why_invalid():
            return reason
        if not self.computes(problem):
            return f"it computes {self.variant}"
        return self._family.why_not(self.key, problem)

    def source(self, problem: AnyProblem | None = None) -> Source:
        """A problem's epilogue is compiled in, and in some families its sizes."""
        return self._family.source(self.key, problem)

    def plan(self, problem: AnyProblem, alignments: Alignments = ALIGNED) -> LaunchPlan:
        return self._family.plan(self.key, problem, alignments)

    def _nominal_launch(self) -> Launch:
        """The main launch on one tile. Its block and shared memory are the same for any problem.

        A user's kernel states no tile, and gets the largest small cube that it can launch.
        """
        cubes = [Shape(side, side, side) for side in (1024, 256, 64, 32, 16, 8, 1)]
        *trials, last = cubes if self._is_users else [self.key.algorithm.tile]
        for sizes in trials:
            with suppress(InputError):
                return self._main_launch(sizes)
        return self._main_launch(last)

    def _main_launch(self, sizes: Shape) -> Launch:
        signature = self.key.signature
        problem: AnyProblem
        if signature.op is Op.GEMM:
            problem = gemm_of(self.variant, *sizes)
        elif signature.op is Op.ELEMENTWISE:
            problem = nominal_elementwise(self.key)
        elif self.key.algorithm.pipeline is Pipeline.PATCH:
            problem = nominal_convolution(self.key)
        else:
            pixel, way = (1,) * signature.layout.rank, signature.direction
            problem = ConvProblem(1, 64, 64, pixel, 1, direction=way, dtype=signature.dtype)
        return max(self.plan(problem).launches, key=lambda launch: launch.shared_bytes)

    def _executable(
        self, problem: AnyProblem, device: Device, alignments: Alignments
    ) -> Executable:
        from cktune.runtime.executable import Executable

        if (source := self.source(problem).retargeted(device.target)) not in self._code:
            self._code[source] = cache.compiled(source)
        return Executable.of_plan(device, self._code[source], self.plan(problem, alignments))
