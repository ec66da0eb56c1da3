"""The `hipblaslt` provider."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cktune import rocm
from cktune.errors import NoKernelError
from cktune.kernels.candidate import Candidate
from cktune.kernels.common import why_not_scalars
from cktune.model.accuracy import Accuracy
from cktune.model.arch import Backend
from cktune.model.fusion import library_epilogue
from cktune.model.origin import Origin
from cktune.model.plan import Alignments
from cktune.model.problems import AnyProblem
from cktune.model.records import VENDOR
from cktune.model.types import DataType, Scale
from cktune.ops.gemm.problem import Problem
from cktune.providers.hipblaslt.ids import PROVIDER, solution_id, solution_index
from cktune.providers.library_call import RefusableCall, library_accuracy
from cktune.providers.provider import Provider, Versions
from cktune.runtime.device import Device

if TYPE_CHECKING:
    from cktune.providers.hipblaslt.library import Library
    from cktune.runtime.executable import Executable

_FLOAT_OUTPUTS = DataType.FP16, DataType.BF16, DataType.FP32
_FLOAT_INPUTS = *_FLOAT_OUTPUTS, DataType.TF32, DataType.FP8, DataType.BF8
_ACTIVATIONS = "none", "relu", "fast_gelu", "silu"


class HipblasLt(Provider):
    origin = Origin(PROVIDER, is_library=True, screened_in_bulk=True, ids_outlive_upgrades=False)
    backends: tuple[Backend, ...] = (Backend.HIP,)
    has_default_call = True

    def why_unavailable(self, device: Device) -> str | None:
        library = _load(device)
        return library if isinstance(library, str) else None

    def installed_version(self, device: Device) -> str:
        """The name of the library's file, which a system's ROCm ends with its own version.

        In a Python package the name stays the same between releases, so the size is added.
        """
        path = rocm.library_path("hipblaslt")
        if path is None:
            return ""
        if rocm.is_packaged():
            return f"{path.name}, {path.stat().st_size} bytes"
        return path.resolve().name

    def versions(self, device: Device) -> Versions:
        library = _load(device)
        return {} if isinstance(library, str) else library.build().versions

    def label(self, problem: AnyProblem, device: Device) -> str:
        return "hipBLASLt's best"

    def resolve(self, kernel_id: str, arch: str) -> Candidate | None:
        index = solution_index(kernel_id)
        return None if index is None else _Call(self, arch, index)

    def discover(
        self, problem: AnyProblem, device: Device, alignments: Alignments
    ) -> list[Candidate]:
        """The heuristic's picks come first. No solution asks for aligned operands."""
        if not isinstance(problem, Problem) or not (library := self.library_for(problem, device)):
            return []
        from cktune.providers.hipblaslt.matmul import all_solutions

        return [_Call(self, device.model.arch, index) for index in all_solutions(library, problem)]

    def default_call(self, problem: AnyProblem, device: Device) -> Candidate | None:
        """The heuristic's first choice."""
        if not isinstance(problem, Problem) or not (library := self.library_for(problem, device)):
            return None
        from cktune.providers.hipblaslt.matmul import first_choice

        if first_choice(library, problem) is None:
            return None
        call = _Call(self, device.model.arch, None)
        call.name = "hipBLASLt's first choice"
        return call

    def library_for(self, problem: AnyProblem, device: Device) -> Library | None:
        """None if the library is not here, or cannot express the problem."""
        if device.backend not in self.backends or _why_not_expressible(problem):
            return None
        library = _load(device)
        return None if isinstance(library, str) else library


def _load(device: Device) -> Library | str:
    """The library, or else how to get it."""
    try:
        from cktune.providers.hipblaslt.library import load
    except ImportError:
        return "Install hip-python's bindings for it: pip install 'hip-python[libraries]>=10'."
    return load(device)


def _why_not_expressible(problem: AnyProblem) -> str | None:
    if not isinstance(problem, Problem):
        return "hipBLASLt computes only GEMMs"
    epilogues = {library_epilogue(bias, name) for bias in (False, True) for name in _ACTIVATIONS}
    if problem.epilogue not in epilogues:
        return "hipBLASLt fuses only a bias, and then relu, fast_gelu or silu"
    inputs, output = {problem.dtype, problem.b_dtype}, problem.out_dtype
    is_integer = inputs == {DataType.INT8} and output is DataType.INT32
    if not (is_integer or (inputs <= {*_FLOAT_INPUTS} and output in _FLOAT_OUTPUTS)):
        return "hipBLASLt does not have these types"
    if problem.scale not in (Scale.NONE, Scale.TENSOR, Scale.ROW):
        return f"hipBLASLt does not have {problem.scale} scales"
    if problem.scale is Scale.ROW and problem.batch > 1:
        return "hipBLASLt has one vector of scales for a whole batch"
    return why_not_scalars(problem)


class _Call(RefusableCall):
    def __init__(self, provider: HipblasLt, arch: str, index: int | None) -> None:
        """With no index it is the default call."""
        super().__init__(VENDOR if index is None else solution_id(index), arch, provider.origin)
        self._provider, self._index = provider, index

    def accuracy(self, problem: AnyProblem) -> Accuracy:
        """An index does not say how its solution splits K, so none may round partial sums."""
        return library_accuracy(problem, may_round_partial_sums=self._index is None)

    def why_not(self, problem: AnyProblem) -> str | None:
        return problem.why_invalid() or _why_not_expressible(problem)

    def executable(self, problem: AnyProblem, device: Device, alignments: Alignments) -> Executable:
        """The library would run any index unchecked, so only one that it lists is given to it."""
        if (library := self._provider.library_for(problem, device)) is None:
            raise NoKernelError(f"hipBLASLt is not installed for {device.spec}")
        from cktune.providers.hipblaslt.matmul import Matmul, all_solutions, first_choice

        assert isinstance(problem, Problem)
        if self._index is None:
            solution = first_choice(library, problem)
        else:
            solution = all_solutions(library, problem).get(self._index)
        if solution is None:
            raise NoKernelError("this hipBLASLt does not offer that solution for the problem")
        return Matmul(library, problem).executable(solution)
