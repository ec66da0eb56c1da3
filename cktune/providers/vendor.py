"""The vendor's library: the baseline of every measurement, and a choice for the dispatcher."""

import ctypes
import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import numpy as np

from cktune import host
from cktune.errors import DeviceError
from cktune.model.arch import Backend
from cktune.model.matrix import Matrix, dense
from cktune.model.plan import ALIGNED, Alignments
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType
from cktune.ops.gemm.problem import Problem
from cktune.providers.cublaslt import bindings as cublaslt
from cktune.providers.torch.eager import Eager
from cktune.runtime.device import Device
from cktune.runtime.executable import Executable
from cktune.runtime.fork_safety import lock_delaying_fork
from cktune.runtime.torch_memory import TorchMemory, matrix_form

P = TypeVar("P")


class Vendor(Protocol[P]):
    label: str

    def equivalent(self, problem: P) -> P | None:
        """The nearest problem that the library can run: the same one wherever it can."""

    def bind(self, problem: P, alignments: Alignments) -> Executable:
        """The library's default call."""

    def alternatives(self, problem: P, alignments: Alignments) -> list[Executable]:
        """The other kernels that it offers, which a user could find by tuning it."""

    def warm_up(self, stream: int) -> None:
        """Makes whatever the library makes at its first call on a stream."""


def vendor_for(device: Device, problem: AnyProblem | None = None) -> Vendor[Any] | None:
    """With no problem, that of GEMMs."""
    eager = None if problem is None or problem.is_one_blas_call else problem
    if device.backend is Backend.CPU:  # There PyTorch's threads would fight cktune's for the cores.
        return None if eager else _NumPy()
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    same_maker = bool(torch.version.hip) == (device.backend is Backend.HIP)
    if not (same_maker and torch.cuda.is_available()):
        return None
    try:
        host.check_one_hip_runtime()
    except DeviceError as error:
        warnings.warn(f"There is no vendor baseline. {error}", stacklevel=1)
        return None
    if eager:
        return Eager(torch, device, eager)
    direct = device.backend is Backend.CUDA and cublaslt.library()
    return (_Cublas if direct else _PyTorch)(torch, device)


def vendor_version(device: Device) -> str:
    """Without loading it, which takes seconds. Empty where it is not installed."""
    try:
        return importlib.metadata.version("numpy" if device.backend is Backend.CPU else "torch")
    except importlib.metadata.PackageNotFoundError:
        return ""


class _NumPy:
    """NumPy has a BLAS for fp32 only, so the 16-bit types are set beside that."""

    label = f"NumPy {np.__version__} fp32"
    _in_blas = lock_delaying_fork()  # A fork hangs in OpenBLAS while its threads are at work.

    def equivalent(self, problem: Problem) -> Problem | None:
        return replace(problem, dtype=DataType.FP32, b_dtype=DataType.FP32, out_dtype=DataType.FP32)

    def bind(self, problem: Problem, alignments: Alignments) -> Executable:
        view_a, view_b, view_c, *biases = map(self._viewer, problem.matrices + problem.d_tensors)
        alpha, beta = problem.alpha, problem.beta

        def call(addresses: Sequence[int], stream: int) -> None:
            a, b, c = view_a(addresses[0]), view_b(addresses[1]), view_c(addresses[2])
            if beta:
                c *= beta
                with self._in_blas:
                    c += alpha * (a @ b)
            else:
                with self._in_blas:
                    np.matmul(a, b, out=c)
                if alpha != 1:
                    c *= alpha
            for view in biases:
                c += view(addresses[-1])

        return Executable([call])

    def alternatives(self, problem: Problem, alignments: Alignments) -> list[Executable]:
        return []

    def warm_up(self, stream: int) -> None:
        """NumPy keeps nothing for a stream."""

    @staticmethod
    def _viewer(matrix: Matrix) -> Callable[[int], Any]:
        """On a CPU making a view is timed too, so it is a single call, into all of memory."""
        memory = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(1))
        shape, strides = matrix.shape, tuple(4 * stride for stride in matrix.strides)
        return lambda address: np.ndarray(shape, np.float32, memory, address - 1, strides)


class _PyTorch:
    """PyTorch's own call, with its own defaults, on views of the same memory."""

    def __init__(self, torch: Any, device: Device) -> None:
        self._torch, self._memory = torch, TorchMemory(torch, device)
        self._device = self._memory.device
        self.label = (
            f"{'hipBLASLt' if torch.version.hip else 'cuBLAS'} (PyTorch {torch.__version__})"
        )

    def equivalent(self, problem: Problem) -> Problem | None:
        uniform = problem.dtype is problem.b_dtype is problem.out_dtype
        floating = problem.dtype in (DataType.FP16, DataType.BF16, DataType.FP32)
        return problem if uniform and floating else None

    def bind(self, problem: Problem, alignments: Alignments) -> Executable:
        torch, alpha, beta = self._torch, problem.alpha, problem.beta
        memory = self._memory
        view_a, view_b, view_c = (
            memory.viewer(matrix, matrix_form(matrix, problem.batch)) for matrix in problem.matrices
        )
        biases = [memory.viewer(bias, dense((problem.n,))) for bias in problem.d_tensors]
        plain, scaled = (
            (torch.mm, torch.addmm) if problem.batch == 1 else (torch.bmm, torch.baddbmm)
        )

        def call(addresses: Sequence[int], stream: int) -> None:
            a, b, c = view_a(addresses[0]), view_b(addresses[1]), view_c(addresses[2])
            with memory.on_stream(stream):
                if biases:
                    scaled(biases[0](addresses[-1]), a, b, alpha=alpha, out=c)
                elif alpha == 1 and beta == 0:
                    plain(a, b, out=c)
                else:
                    scaled(c, a, b, beta=beta, alpha=alpha, out=c)

        return Executable([call])

    def alternatives(self, problem: Problem, alignments: Alignments) -> list[Executable]:
        return []

    def warm_up(self, stream: int) -> None:
        """The library's handle cannot be made during a graph capture."""
        with self._memory.on_stream(stream):
            square = self._torch.zeros(64, 64, dtype=self._torch.float16, device=self._device)
            self._torch.mm(square, square)
            self._torch.addmm(square[0], square, square)  # With a bias it is another library.


class _Cublas(_PyTorch):
    """For the types that `torch.mm` lacks, the default call is cuBLASLt's own first choice."""

    def __init__(self, torch: Any, device: Device) -> None:
        super().__init__(torch, device)
        self.label = f"cuBLAS (PyTorch {torch.__version__}) or cuBLASLt's best"

    def equivalent(self, problem: Problem) -> Problem | None:
        able = super().equivalent(problem) or self.alternatives(problem, ALIGNED)
        return problem if able else None

    def bind(self, problem: Problem, alignments: Alignments) -> Executable:
        if super().equivalent(problem):
            return super().bind(problem, alignments)
        # For operands that nothing suits, the caller finds that this needs more alignment.
        return (self.alternatives(problem, alignments) or self.alternatives(problem, ALIGNED))[0]

    def alternatives(self, problem: Problem, alignments: Alignments) -> list[Executable]:
        if problem.epilogue:
            return []
        with self._torch.cuda.device(self._device):
            return cublaslt.Matmul(problem).candidates(self._device.index, alignments)
