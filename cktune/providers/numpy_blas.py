"""NumPy's BLAS: a CPU's default call for the GEMMs that PyTorch does not take, or without it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cktune.kernels.candidate import Candidate
from cktune.model.accuracy import Accuracy
from cktune.model.arch import Backend
from cktune.model.matrix import Matrix
from cktune.model.origin import Origin
from cktune.model.plan import Alignments
from cktune.model.problems import AnyProblem
from cktune.model.records import VENDOR
from cktune.model.types import DataType
from cktune.ops.gemm.problem import Problem
from cktune.providers.library_call import LibraryCall, library_accuracy
from cktune.providers.provider import Provider, Versions
from cktune.runtime.device import Device
from cktune.runtime.fork_safety import lock_delaying_fork

if TYPE_CHECKING:
    from cktune.runtime.executable import Executable

_in_blas = lock_delaying_fork()  # A fork hangs in OpenBLAS while its threads are at work.


class NumPy(Provider):
    origin = Origin("numpy", is_library=True)
    backends = (Backend.CPU,)
    has_default_call = True

    def installed_version(self, device: Device) -> str:
        import numpy as np

        return np.__version__

    def versions(self, device: Device) -> Versions:
        return {"numpy": self.installed_version(device)}

    def resolve(self, kernel_id: str, arch: str) -> None:
        """Its one kernel is `vendor`."""

    def default_call(self, problem: AnyProblem, device: Device) -> Candidate | None:
        if not problem.is_one_blas_call:
            return None
        call = _Matmul(VENDOR, device.model.arch, self.origin)
        call.name = f"NumPy {self.installed_version(device)} fp32"
        return call


class _Matmul(LibraryCall):
    def accuracy(self, problem: AnyProblem) -> Accuracy:
        return library_accuracy(problem, may_round_partial_sums=False)

    def stand_in(self, problem: AnyProblem) -> AnyProblem | None:
        """NumPy has a BLAS for fp32 only, so the other types are compared with that."""
        assert isinstance(problem, Problem)
        fp32 = DataType.FP32
        unscaled: dict[str, Any] = {"scale": "none", "group_size": 0, "zero_point": False}
        in_fp32 = replace(problem, dtype=fp32, b_dtype=fp32, out_dtype=fp32, **unscaled)
        return None if in_fp32 == problem else in_fp32

    def executable(self, problem: AnyProblem, device: Device, alignments: Alignments) -> Executable:
        import numpy as np

        from cktune.runtime.executable import Executable

        assert isinstance(problem, Problem)
        view_a, view_b, view_c, *biases = map(_viewer, problem.matrices + problem.d_tensors)
        alpha, beta = problem.alpha, problem.beta

        def call(addresses: Sequence[int], stream: int) -> None:
            a, b, c = view_a(addresses[0]), view_b(addresses[1]), view_c(addresses[2])
            if beta:
                c *= beta
                with _in_blas:
                    c += alpha * (a @ b)
            else:
                with _in_blas:
                    np.matmul(a, b, out=c)
                if alpha != 1:
                    c *= alpha
            for view in biases:
                c += view(addresses[problem.operand("bias").slot])

        return Executable([call])


def _viewer(matrix: Matrix) -> Callable[[int], Any]:
    """On a CPU making a view is timed too, so it is a single call, into all of memory."""
    import numpy as np

    memory = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(1))
    shape, strides = matrix.shape, tuple(4 * stride for stride in matrix.strides)
    return lambda address: np.ndarray(shape, np.float32, memory, address - 1, strides)
