"""cuBLASLt, called directly, so that each of its heuristic's candidates can be timed."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

from cktune.errors import DeviceError
from cktune.model.matrix import Matrix
from cktune.model.plan import Alignments, Slot
from cktune.model.types import DataType, Scale
from cktune.ops.gemm.problem import Problem
from cktune.runtime.executable import Executable

CANDIDATES = 16
_WORKSPACE_BYTES = 128 << 20

# From cublasLt.h and library_types.h.
_TYPES = {"fp32": 0, "fp16": 2, "int8": 3, "int32": 10, "bf16": 14, "fp8": 28, "bf8": 29}
_COMPUTE_FP32, _COMPUTE_INT32, _COMPUTE_TF32 = 68, 72, 77
_TRANSPOSE_A, _TRANSPOSE_B, _A_SCALE, _B_SCALE, _A_SCALE_MODE, _B_SCALE_MODE = 3, 4, 17, 18, 31, 32
_OUTER_VECTOR = 3
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE, _A_ALIGNMENT = 1, 5  # Those of B, C and D follow.


class _Candidate(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


@cache
def library() -> ctypes.CDLL | None:
    """The one that PyTorch has loaded, or else any that is installed."""
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (RuntimeError, OSError):
        return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"cublasLt{name}")(*arguments):
        raise DeviceError(f"cublasLt{name} failed with status {status}")


class _Object:
    """One of the library's opaque objects."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), size)


@cache
def _handle(device_index: int) -> _Object:
    """It belongs to the device that is current, which the index only names."""
    return _Object("")


class Matmul:
    """The library is column-major, so it is asked for C's transpose: its A is our B.

    Its fast fp8 accumulation, which drops the sums in fp32, stays off.
    """

    def __init__(self, problem: Problem) -> None:
        a, b, c = problem.matrices
        total = problem.dtype.accumulator
        compute = {DataType.INT8: _COMPUTE_INT32, DataType.TF32: _COMPUTE_TF32}
        self._operation = _Object(
            "MatmulDesc", compute.get(problem.dtype, _COMPUTE_FP32), _TYPES[total]
        )
        self._operation.set(_TRANSPOSE_A, c_int(not b.row_major))
        self._operation.set(_TRANSPOSE_B, c_int(not a.row_major))
        self._layouts = [_layout(matrix, problem.batch) for matrix in (b, a, c, c)]
        scalars = problem.alpha, problem.beta
        self._scalars = [c_int(int(x)) if total is DataType.INT32 else c_float(x) for x in scalars]
        self._scaled = problem.scale is not Scale.NONE
        if problem.scale is Scale.ROW:
            self._operation.set(_A_SCALE_MODE, c_int(_OUTER_VECTOR))
            self._operation.set(_B_SCALE_MODE, c_int(_OUTER_VECTOR))

    def candidates(self, device_index: int, alignments: Alignments) -> list[Executable]:
        """In the heuristic's order. There are none for a problem that it cannot run."""
        preference, (a, b, c) = _Object("MatmulPreference"), alignments
        preference.set(_MOST_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
        for attribute, alignment in enumerate((b, a, c, c), start=_A_ALIGNMENT):
            preference.set(attribute, c_uint32(alignment))
        if self._scaled:  # The heuristic only looks at whether there are any.
            self._point_to_scales(256, 256)
        handle, found, count = _handle(device_index), (_Candidate * CANDIDATES)(), c_int()
        question = handle, self._operation, *self._layouts, preference, CANDIDATES
        try:
            _call("MatmulAlgoGetHeuristic", *question, found, byref(count))
        except DeviceError:
            return []
        return [
            Executable([partial(self._run, handle, each)], each.workspace_bytes, min(alignments))
            for each in found[: count.value]
            if not each.status
        ]

    def _point_to_scales(self, of_a: int, of_b: int) -> None:
        self._operation.set(_A_SCALE, c_void_p(of_b))
        self._operation.set(_B_SCALE, c_void_p(of_a))

    def _run(
        self, handle: _Object, candidate: _Candidate, addresses: Sequence[int], stream: int
    ) -> None:
        if self._scaled:
            self._point_to_scales(addresses[Slot.A_SCALE], addresses[Slot.B_SCALE])
        a, b, c, workspace = map(c_void_p, addresses[:4])
        (alpha, beta), (b_layout, a_layout, c_layout, _) = self._scalars, self._layouts
        _call(
            "Matmul",
            handle,
            self._operation,
            byref(alpha),
            b,
            b_layout,
            a,
            a_layout,
            byref(beta),
            c,
            c_layout,
            c,
            c_layout,
            byref(candidate),
            workspace,
            c_size_t(candidate.workspace_bytes),
            c_void_p(stream),
        )


def _layout(matrix: Matrix, batch: int) -> _Object:
    sides = c_uint64(matrix.inner), c_uint64(matrix.outer), c_int64(matrix.ld)
    layout = _Object("MatrixLayout", _TYPES[matrix.dtype], *sides)
    if batch > 1:
        layout.set(_BATCH_COUNT, c_int(batch))
        layout.set(_BATCH_STRIDE, c_int64(matrix.batch_step))
    return layout
