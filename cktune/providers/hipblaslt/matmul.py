"""One GEMM in hipBLASLt's terms: listing its solutions, and running one of them."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import addressof, c_float, c_int32, c_int64, c_uint64, c_void_p
from functools import lru_cache, partial
from typing import Any, NamedTuple

from hip import hip, hipblas, hipblaslt

from cktune.errors import DeviceError
from cktune.model.arch import architecture
from cktune.model.fusion import library_terms
from cktune.model.matrix import Matrix
from cktune.model.plan import FULL_ALIGNMENT, Slot
from cktune.model.types import DataType, Scale
from cktune.ops.gemm.problem import Problem
from cktune.providers.hipblaslt.library import Library, checked
from cktune.runtime.executable import Executable

_WORKSPACE_BYTES = (76 << 20) - 1
"""PyTorch runs a solution only if it needs under 76 MiB, so every winner can be exported to it."""
_FIRST_REQUEST = 4096

_DATA_TYPES = {
    "float32": hip.hipDataType.HIP_R_32F,
    "float16": hip.hipDataType.HIP_R_16F,
    "bfloat16": hip.hipDataType.HIP_R_16BF,
    "int8": hip.hipDataType.HIP_R_8I,
    "int32": hip.hipDataType.HIP_R_32I,
    "float8_e4m3fn": hip.hipDataType.HIP_R_8F_E4M3,
    "float8_e5m2": hip.hipDataType.HIP_R_8F_E5M2,
    "float8_e4m3fnuz": hip.hipDataType.HIP_R_8F_E4M3_FNUZ,
    "float8_e5m2fnuz": hip.hipDataType.HIP_R_8F_E5M2_FNUZ,
}
_Compute = hipblas.hipblasComputeType_t
_COMPUTE_TYPES = {
    DataType.INT8: _Compute.HIPBLAS_COMPUTE_32I,
    DataType.TF32: _Compute.HIPBLAS_COMPUTE_32F_FAST_TF32,
}
_Epilogue = hipblaslt.hipblasLtEpilogue_t
_EPILOGUES = {
    (False, "none"): _Epilogue.HIPBLASLT_EPILOGUE_DEFAULT,
    (True, "none"): _Epilogue.HIPBLASLT_EPILOGUE_BIAS,
    (False, "relu"): _Epilogue.HIPBLASLT_EPILOGUE_RELU,
    (True, "relu"): _Epilogue.HIPBLASLT_EPILOGUE_RELU_BIAS,
    (False, "fast_gelu"): _Epilogue.HIPBLASLT_EPILOGUE_GELU,
    (True, "fast_gelu"): _Epilogue.HIPBLASLT_EPILOGUE_GELU_BIAS,
    (False, "silu"): _Epilogue.HIPBLASLT_EPILOGUE_SWISH_EXT,
    (True, "silu"): _Epilogue.HIPBLASLT_EPILOGUE_SWISH_BIAS_EXT,
}
_Attribute = hipblaslt.hipblasLtMatmulDescAttributes_t
_LayoutAttribute = hipblaslt.hipblasLtMatrixLayoutAttribute_t
_Preference = hipblaslt.hipblasLtMatmulPreferenceAttributes_t
_SCALE_VECTOR = hipblaslt.hipblasLtMatmulMatrixScale_t.HIPBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F


class Solution(NamedTuple):
    algo: "ctypes.Array[ctypes.c_char]"
    """A copy of the library's hipblasLtMatmulAlgo_t."""
    workspace_bytes: int


class _Descriptor:
    """One of the library's opaque objects: a MatmulDesc, MatrixLayout or MatmulPreference."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self.pointer = checked(getattr(hipblaslt, f"hipblasLt{kind}Create"), *arguments)
        self._set_attribute = getattr(hipblaslt, f"hipblasLt{kind}SetAttribute")
        destroy = getattr(hipblaslt, f"hipblasLt{kind}Destroy")
        weakref.finalize(self, destroy, self.pointer).atexit = False

    def set(self, attribute: Any, value: Any) -> None:
        size = ctypes.sizeof(value)
        checked(self._set_attribute, self.pointer, attribute, addressof(value), size)


class Matmul:
    """The library is column-major, so it is asked for C's transpose: its A is our B."""

    def __init__(self, library: Library, problem: Problem) -> None:
        self._library = library
        a, b, c = problem.matrices
        self._layouts = [self._layout(matrix, problem.batch) for matrix in (b, a, c)]
        accumulator = problem.dtype.accumulator
        if accumulator is DataType.INT32:
            self._scalars: list[c_int32 | c_float] = [c_int32(int(problem.alpha))]
            self._scalars.append(c_int32(int(problem.beta)))
        else:
            self._scalars = [c_float(problem.alpha), c_float(problem.beta)]

        compute = _COMPUTE_TYPES.get(problem.dtype, _Compute.HIPBLAS_COMPUTE_32F)
        operation = self._operation = _Descriptor("MatmulDesc", compute, self._type(accumulator))
        operation.set(_Attribute.HIPBLASLT_MATMUL_DESC_TRANSA, _transposition(b))
        operation.set(_Attribute.HIPBLASLT_MATMUL_DESC_TRANSB, _transposition(a))
        has_bias, activation = library_terms(problem.epilogue)
        epilogue = _EPILOGUES[has_bias, activation]
        operation.set(_Attribute.HIPBLASLT_MATMUL_DESC_EPILOGUE, c_int32(epilogue))

        self._pointer_slots: dict[Any, int] = {}
        """The operands whose addresses go into the descriptor, by attribute."""
        if has_bias:
            bias_type = c_int32(self._type(c.dtype))
            operation.set(_Attribute.HIPBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, bias_type)
            bias_slot = problem.operand("bias").slot
            self._pointer_slots[_Attribute.HIPBLASLT_MATMUL_DESC_BIAS_POINTER] = bias_slot
        if problem.scale is Scale.ROW:
            operation.set(_Attribute.HIPBLASLT_MATMUL_DESC_A_SCALE_MODE, c_int32(_SCALE_VECTOR))
            operation.set(_Attribute.HIPBLASLT_MATMUL_DESC_B_SCALE_MODE, c_int32(_SCALE_VECTOR))
        if problem.scale is not Scale.NONE:
            self._pointer_slots[_Attribute.HIPBLASLT_MATMUL_DESC_A_SCALE_POINTER] = Slot.B_SCALE
            self._pointer_slots[_Attribute.HIPBLASLT_MATMUL_DESC_B_SCALE_POINTER] = Slot.A_SCALE
        # The heuristic only looks at whether there are pointers.
        for attribute in self._pointer_slots:
            operation.set(attribute, c_void_p(FULL_ALIGNMENT))

    def heuristic(self, count: int) -> tuple[dict[int, Solution], bool]:
        """Up to `count` solutions by index, in the library's order, and whether that is all."""
        preference = _Descriptor("MatmulPreference")
        limit = c_uint64(_WORKSPACE_BYTES)
        preference.set(_Preference.HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, limit)
        results = hipblaslt.hipblasLtMatmulHeuristicResult_t.allocate(count)
        b_layout, a_layout, c_layout = (layout.pointer for layout in self._layouts)
        with self._library.device.activated():
            returned = checked(
                hipblaslt.hipblasLtMatmulAlgoGetHeuristic,
                self._library.handle,
                self._operation.pointer,
                b_layout,
                a_layout,
                c_layout,
                c_layout,
                preference.pointer,
                count,
                int(results),
            )
        found: dict[int, Solution] = {}
        for place in range(returned):
            algo, workspace_bytes = results.get_algo(place), results.get_workspaceSize(place)
            index = c_int32.from_address(int(algo)).value  # As hipblaslt_ext::getIndexFromAlgo.
            if not results.get_state(place) and workspace_bytes <= _WORKSPACE_BYTES and index >= 0:
                data = ctypes.string_at(int(algo), algo.c_sizeof())
                copy = ctypes.create_string_buffer(data, len(data))
                found.setdefault(index, Solution(copy, workspace_bytes))
        return found, returned < count

    def executable(self, solution: Solution) -> Executable:
        """It sets pointers in this object's descriptor, so each needs a Matmul of its own."""
        executable = Executable([partial(self._run, solution)], solution.workspace_bytes)
        executable.warm_up = self._library.handle_for
        executable.warm_up_launches = 1  # The library loads a solution's code at its first launch.
        return executable

    def _run(self, solution: Solution, addresses: Sequence[int], stream: int) -> None:
        for attribute, slot in self._pointer_slots.items():
            self._operation.set(attribute, c_void_p(addresses[slot]))
        a, b, c, workspace = addresses[:4]
        alpha, beta = self._scalars
        b_layout, a_layout, c_layout = self._layouts
        handle = self._library.handle_for(stream)
        with self._library.device.activated():
            checked(
                hipblaslt.hipblasLtMatmul,
                handle,
                self._operation.pointer,
                addressof(alpha),
                b,
                b_layout.pointer,
                a,
                a_layout.pointer,
                addressof(beta),
                c,
                c_layout.pointer,
                c,
                c_layout.pointer,
                addressof(solution.algo),
                workspace,
                solution.workspace_bytes,
                stream,
            )

    def _type(self, dtype: DataType) -> Any:
        """The 8-bit floats have the device's encoding."""
        return _DATA_TYPES[architecture(self._library.device.model.arch).array_name(dtype)]

    def _layout(self, matrix: Matrix, batch: int) -> _Descriptor:
        dtype = self._type(matrix.dtype)
        layout = _Descriptor("MatrixLayout", dtype, matrix.inner, matrix.outer, matrix.ld)
        if batch > 1:
            step = c_int64(matrix.batch_step)
            layout.set(_LayoutAttribute.HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int32(batch))
            layout.set(_LayoutAttribute.HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, step)
        return layout


def _transposition(matrix: Matrix) -> c_int32:
    """Read as column-major, a row-major matrix is the transpose that the library is to multiply."""
    operation = hipblas.hipblasOperation_t
    return c_int32(operation.HIPBLAS_OP_N if matrix.row_major else operation.HIPBLAS_OP_T)


@lru_cache(256)
def first_choice(library: Library, problem: Problem) -> Solution | None:
    """What a program gets that has not tuned the library."""
    try:
        found, _ = Matmul(library, problem).heuristic(1)
    except DeviceError:
        return None
    return next(iter(found.values()), None)


@lru_cache(4)  # A screening asks once for each solution, and there can be thousands.
def all_solutions(library: Library, problem: Problem) -> dict[int, Solution]:
    """By index. Asked for more than its picks, the heuristic adds every other solution that fits.

    There are none if the library refuses the problem, as an old one does a new attribute.
    """
    count = _FIRST_REQUEST
    try:
        matmul = Matmul(library, problem)
        while True:
            found, is_all = matmul.heuristic(count)
            if is_all:
                return found
            count *= 4
    except DeviceError:
        return {}
