"""The part of cuBLASLt's C interface that cktune uses. Names and sizes are those of cublasLt.h."""

import ctypes
import weakref
from ctypes import byref, c_float, c_int, c_int32, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from cktune.errors import DeviceError

DATA_TYPES = {"fp32": 0, "fp16": 2, "int8": 3, "int32": 10, "bf16": 14, "fp8": 28, "bf8": 29}
COMPUTE_32F, COMPUTE_32I, COMPUTE_32F_FAST_TF32 = 68, 72, 77
SCALE_OUTER_VEC_32F, SCALE_VEC128_32F, SCALE_BLK128X128_32F = 3, 4, 5

CONFIG_TYPES = c_int32, c_uint32, c_int32, *[c_uint32] * 4, c_uint16, c_uint16
"""The type of each cublasLtMatmulAlgoConfigAttributes_t, by its number."""


class MatmulDesc(IntEnum):
    TRANSA = 3
    TRANSB = 4
    EPILOGUE = 7
    BIAS_POINTER = 8
    A_SCALE_POINTER = 17
    B_SCALE_POINTER = 18
    D_SCALE_POINTER = 20
    BIAS_DATA_TYPE = 26
    A_SCALE_MODE = 31
    B_SCALE_MODE = 32


class MatrixLayout(IntEnum):
    BATCH_COUNT = 5
    STRIDED_BATCH_OFFSET = 6


class MatmulPref(IntEnum):
    MAX_WORKSPACE_BYTES = 1
    MIN_ALIGNMENT_A_BYTES = 5
    MIN_ALIGNMENT_B_BYTES = 6
    MIN_ALIGNMENT_C_BYTES = 7
    MIN_ALIGNMENT_D_BYTES = 8


class AlgoCap(IntEnum):
    SPLITK_SUPPORT = 0
    CTA_SWIZZLING_SUPPORT = 2
    TILE_IDS = 6
    CUSTOM_OPTION_MAX = 7
    STAGES_IDS = 13
    MIN_ALIGNMENT_A_BYTES = 16
    MIN_ALIGNMENT_B_BYTES = 17
    MIN_ALIGNMENT_C_BYTES = 18
    MIN_ALIGNMENT_D_BYTES = 19


class Epilogue(IntEnum):
    """A bias combines with either activation. GELU is the tanh approximation."""

    RELU = 2
    BIAS = 4
    GELU = 32


MatmulAlgo = c_uint64 * 8


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", MatmulAlgo),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


class Library:
    def __init__(self, path: str) -> None:
        self._functions = ctypes.CDLL(path)
        self._functions.cublasLtGetVersion.restype = c_size_t
        self._handles: dict[int, Descriptor] = {}

    @property
    def version(self) -> str:
        number = self._functions.cublasLtGetVersion()
        return f"{number // 10000}.{number // 100 % 100}.{number % 100}"

    def status(self, name: str, *arguments: Any) -> int:
        return int(getattr(self._functions, f"cublasLt{name}")(*arguments))

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.status(name, *arguments):
            raise DeviceError(f"cublasLt{name} failed with status {status}")

    def handle(self, device_index: int) -> "Descriptor":
        """It belongs to the device that is current, which the index only names."""
        if device_index not in self._handles:
            self._handles.setdefault(device_index, Descriptor(self, ""))
        return self._handles[device_index]


class Descriptor:
    """One of the library's opaque objects."""

    def __init__(self, library: Library, kind: str, *arguments: Any) -> None:
        self._library, self._kind, self._as_parameter_ = library, kind, c_void_p()
        library.call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, library.status, f"{kind}Destroy", self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        self._library.call(f"{self._kind}SetAttribute", self, attribute, byref(value), size)


@cache
def load(path: str | None) -> Library | None:
    """With no path, the one that PyTorch has loaded, or else any that is installed."""
    try:
        if path is None:
            from cuda import pathfinder

            path = pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path
        return Library(str(path))
    except (ImportError, RuntimeError, OSError):
        return None
