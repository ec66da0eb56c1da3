"""The `torch` provider. Its one kernel is the default call, `vendor`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cktune.kernels.candidate import Candidate
from cktune.model.accuracy import Accuracy
from cktune.model.arch import Backend
from cktune.model.origin import Origin
from cktune.model.plan import Alignments
from cktune.model.problems import AnyProblem
from cktune.model.records import VENDOR
from cktune.model.routed_problem import RoutedProblem
from cktune.model.types import DataType
from cktune.ops.conv import CONV
from cktune.ops.elementwise import ELEMENTWISE
from cktune.ops.gemm import GEMM
from cktune.ops.gemm.problem import Problem
from cktune.ops.moe import MOE
from cktune.providers.library_call import LibraryCall, library_accuracy
from cktune.providers.provider import Provider, Versions
from cktune.runtime.device import Device
from cktune.runtime.torch_memory import why_torch_cannot_use

if TYPE_CHECKING:
    from cktune.runtime.executable import Executable

_TYPES = DataType.FP16, DataType.BF16, DataType.FP32
_OPERATIONS = GEMM, CONV, ELEMENTWISE
_VECTOR_BYTES = 16
_LIBRARIES = {
    (Backend.CUDA, GEMM): "cuBLAS",
    (Backend.CUDA, CONV): "cuDNN",
    (Backend.HIP, CONV): "MIOpen",
}
# PyTorch keeps CUDA's names for its BLAS back ends on ROCm.
_ROCM_BLAS_LIBRARIES = {"Cublas": "rocBLAS", "Cublaslt": "hipBLASLt", "Ck": "Composable Kernel"}


class PyTorch(Provider):
    origin = Origin("torch", is_library=True)
    has_default_call = True

    def why_unavailable(self, device: Device) -> str | None:
        return why_torch_cannot_use(device)

    def installed_version(self, device: Device) -> str:
        import importlib.metadata

        try:
            return importlib.metadata.version("torch")
        except importlib.metadata.PackageNotFoundError:
            return ""

    def versions(self, device: Device) -> Versions:
        """On a GPU they include the lines that TunableOp checks a file against."""
        import torch

        validators = () if device.backend is Backend.CPU else torch.cuda.tunable.get_validators()
        return {"torch": str(torch.__version__), **dict(validators)}

    def resolve(self, kernel_id: str, arch: str) -> None:
        """Its one kernel is `vendor`."""

    def default_call(self, problem: AnyProblem, device: Device) -> Candidate | None:
        if isinstance(problem, Problem) and (problem.weight_format or problem.scales):
            return self._quantised_call(problem, device)
        if isinstance(problem, RoutedProblem):
            return self._routed_call(problem, device)
        variant = problem.variant
        is_uniform = variant.dtype is variant.b_dtype is variant.out_dtype
        if not (is_uniform and variant.dtype in _TYPES and problem.op in _OPERATIONS):
            return None
        call = _Call(VENDOR, device.model.arch, self.origin)
        call.name = _label(problem, device)
        return call

    def _quantised_call(self, problem: Problem, device: Device) -> Candidate | None:
        import torch

        from cktune.providers.torch.quantised import method_for

        if (method := method_for(problem, device)) is None:
            return None
        call = _QuantisedCall(VENDOR, device.model.arch, self.origin)
        call.name = f"PyTorch {torch.__version__}, {method.value}"
        return call

    def _routed_call(self, problem: RoutedProblem, device: Device) -> Candidate | None:
        """On a GPU only bf16 can be captured in a graph, so that stands in for other types."""
        import torch

        from cktune.providers.torch.experts import has_grouped_kernel

        call = _RoutedCall(VENDOR, device.model.arch, self.origin)
        call.name = f"PyTorch {torch.__version__}, over _grouped_mm"
        if device.backend is Backend.CPU:
            return call
        if not has_grouped_kernel(_in_bf16(problem), torch.device("cuda", device.index)):
            return None
        if _in_bf16(problem) != problem:
            call.name += ", in bf16"
            call.runs_in_bf16 = True
        return call


def _in_bf16(problem: RoutedProblem) -> RoutedProblem:
    unquantised = {"b_dtype": None, "group_size": None, "zero_point": False, "scale": None}
    return problem.changed(dtype=DataType.BF16, **unquantised)


class _VectorisedCall(LibraryCall):
    """On a GPU, PyTorch's kernels for these problems load 16 bytes at a time, whatever they get."""

    def why_not_here(
        self, problem: AnyProblem, device: Device | None, alignments: Alignments | None
    ) -> str | None:
        on_gpu = device is not None and device.backend is not Backend.CPU
        if on_gpu and alignments and min(alignments) < _VECTOR_BYTES:
            return f"PyTorch needs these operands aligned to {_VECTOR_BYTES} bytes"
        return None

    def _marked(self, executable: Executable, device: Device) -> Executable:
        executable.alignment = 1 if device.backend is Backend.CPU else _VECTOR_BYTES
        return executable


class _RoutedCall(_VectorisedCall):
    runs_in_bf16 = False

    def accuracy(self, problem: AnyProblem) -> Accuracy:
        return Accuracy.STEPWISE_FORMULA if problem.op == MOE else Accuracy.FULL

    def stand_in(self, problem: AnyProblem) -> AnyProblem | None:
        assert isinstance(problem, RoutedProblem)
        return _in_bf16(problem) if self.runs_in_bf16 else None

    def executable(self, problem: AnyProblem, device: Device, alignments: Alignments) -> Executable:
        import torch

        from cktune.providers.torch.calls import routed_call

        assert isinstance(problem, RoutedProblem)
        return self._marked(routed_call(torch, device, problem), device)


class _QuantisedCall(_VectorisedCall):
    def accuracy(self, problem: AnyProblem) -> Accuracy:
        return library_accuracy(problem)

    def executable(self, problem: AnyProblem, device: Device, alignments: Alignments) -> Executable:
        import torch

        from cktune.providers.torch.calls import quantised_call
        from cktune.providers.torch.quantised import method_for

        assert isinstance(problem, Problem)
        method = method_for(problem, device)
        assert method
        return self._marked(quantised_call(torch, device, problem, method), device)


class _Call(LibraryCall):
    def accuracy(self, problem: AnyProblem) -> Accuracy:
        return library_accuracy(problem)

    def executable(self, problem: AnyProblem, device: Device, alignments: Alignments) -> Executable:
        import torch

        from cktune.providers.torch.calls import blas_call, eager_call

        if isinstance(problem, Problem) and problem.is_one_blas_call:
            return blas_call(torch, device, problem)
        return eager_call(torch, device, problem)


def _library(problem: AnyProblem, device: Device) -> str | None:
    """On ROCm, PyTorch's choice depends on its release, its settings and every visible GPU."""
    import torch

    if (device.backend, problem.op) != (Backend.HIP, GEMM):
        return _LIBRARIES.get((device.backend, problem.op))
    if torch.cuda.tunable.is_enabled():
        return "TunableOp's choice"
    return _ROCM_BLAS_LIBRARIES.get(torch.backends.cuda.preferred_blas_library().name)


def _label(problem: AnyProblem, device: Device) -> str:
    import torch

    from cktune.providers.torch.eager import fused_activation

    label = f"PyTorch {torch.__version__}"
    if library := _library(problem, device):
        label = f"{library} ({label})"
    if problem.fusion and not (problem.is_one_blas_call or fused_activation(problem)):
        label += ", unfused"
    return label
