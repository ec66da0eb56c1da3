"""Element types and storage layouts."""

from collections.abc import Hashable
from enum import StrEnum
from functools import lru_cache
from typing import Any, NoReturn, Self

from cktune.errors import unknown_name


@lru_cache(256)
def _member(kind: Any, value: Hashable) -> Any:
    return kind(value)


class Choice(StrEnum):
    """A closed list of names. Letter case is free, and an unknown name is a clear error."""

    @classmethod
    def of(cls, value: Any) -> Self:
        """The member that a name, or another library's object, stands for."""
        try:  # Calling an enum is slow enough to matter to a reader of many records.
            member: Self = _member(cls, value)
        except TypeError:
            return cls(value)
        return member

    @classmethod
    def _missing_(cls, value: object) -> Self:
        name = str(value).strip().lower()
        for member in cls:
            if member.value == name:
                return member
        return cls._refuse(value)

    @classmethod
    def _refuse(cls, value: object) -> NoReturn:
        kind = "".join(f" {c.lower()}" if c.isupper() else c for c in cls.__name__).strip()
        raise unknown_name(kind, value, (member.value for member in cls))


class DataType(Choice):
    """An element type. PyTorch's and NumPy's types and their usual names convert to it."""

    FP16 = "fp16"
    BF16 = "bf16"
    FP32 = "fp32"
    FP8 = "fp8"
    BF8 = "bf8"
    INT8 = "int8"
    INT32 = "int32"
    TF32 = "tf32"
    """Stored as fp32, and multiplied with ten bits of fraction. No array has it: it is a choice."""
    INT4 = "int4"
    MXFP4 = "mxfp4"
    """The 4-bit types are only for weights. Their arrays are of uint8: see model/weights.py."""
    UINT8 = "uint8"
    """Packed weights, zero points and MXFP4's scales. Nothing is computed in it."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        name = str(getattr(value, "__name__", value)).strip().lower().removeprefix("torch.")
        for member in cls:
            if name == member.value or name in _SPELLINGS.get(member, ()):
                return member
        return cls._refuse(value)

    @property
    def size(self) -> int:
        """Bytes per element. For the 4-bit types use `bits`."""
        return _BITS[self] // 8

    @property
    def bits(self) -> int:
        return _BITS[self]

    @property
    def array_name(self) -> str:
        """What NumPy (with ml-dtypes) and PyTorch call it."""
        return _SPELLINGS[self.UINT8 if self.is_four_bit else self][0]

    @property
    def stored(self) -> "DataType":
        return DataType.FP32 if self is DataType.TF32 else self

    @property
    def is_float8(self) -> bool:
        return self in (DataType.FP8, DataType.BF8)

    @property
    def is_four_bit(self) -> bool:
        return self.bits == 4

    @property
    def accumulator(self) -> "DataType":
        return DataType.INT32 if self in (DataType.INT8, DataType.INT32) else DataType.FP32

    @property
    def default_output(self) -> "DataType":
        if self.is_float8:
            return DataType.FP16
        return DataType.INT32 if self is DataType.INT8 else self.stored


_BITS = {"fp16": 16, "bf16": 16, "fp32": 32, "fp8": 8, "bf8": 8, "int8": 8, "int32": 32, "tf32": 32}
_BITS |= {"int4": 4, "mxfp4": 4, "uint8": 8}
_SPELLINGS = {
    "fp16": ("float16", "half", "f16", "f16_r"),
    "bf16": ("bfloat16", "bf16_r"),
    "fp32": ("float32", "float", "f32", "f32_r"),
    "fp8": ("float8_e4m3fn",),
    "bf8": ("float8_e5m2",),
    "int8": ("int8", "i8", "i8_r"),
    "int32": ("int32", "i32", "i32_r"),
    "tf32": ("float32", "xf32", "xf32_r"),
    "uint8": ("uint8",),
}
COMPUTE_TYPES = tuple(t for t in DataType if not t.is_four_bit and t is not DataType.UINT8)
"""Those that A and C may have."""


class Scale(Choice):
    """The fp32 factors of 8-bit operands."""

    NONE = "none"
    TENSOR = "tensor"
    """One for A and one for B."""
    ROW = "row"
    """One for each row of A and each column of B."""
    BLOCK = "block"
    """One for each 1x128 of A and each 128x128 of B."""


class ScaleOrder(Choice):
    """The contiguous axis of A's block scales, [M, K/128], and then of B's, [N/128, K/128]."""

    MK = "mk"
    """As DeepGEMM and cuBLASLt take them."""
    KK = "kk"
    MN = "mn"
    KN = "kn"

    @property
    def a_row_major(self) -> bool:
        return self[0] == "k"

    @property
    def b_row_major(self) -> bool:
        return self[1] == "k"


class Broadcast(Choice):
    """The operand that is a single matrix, used for the whole batch."""

    NONE = "none"
    A = "a"
    B = "b"


class Layout(Choice):
    """For a GEMM, the storage of A, B and C: `r` is row-major, `c` column-major, and `rcr` is
    `x @ W.T`. For a convolution, the axes of its input. `dense` where there is no choice."""

    RCR = "rcr"
    RRR = "rrr"
    CRR = "crr"
    CCR = "ccr"
    NHWGC = "nhwgc"
    NWGC = "nwgc"
    NDHWGC = "ndhwgc"
    DENSE = "dense"

    @classmethod
    def of_gemm(cls, value: Any) -> "Layout":
        if layout := _GEMM_LAYOUTS.get(str(value).strip().lower()):
            return layout
        raise unknown_name("layout", value, _GEMM_LAYOUTS)

    @property
    def rank(self) -> int:
        """A convolution's spatial axes, and otherwise 0."""
        return len(self) - 3 if self[0] == "n" else 0

    @property
    def a_row_major(self) -> bool:
        return self[0] == "r"

    @property
    def b_row_major(self) -> bool:
        return self[1] == "r"


GEMM_LAYOUTS = Layout.RCR, Layout.RRR, Layout.CRR, Layout.CCR
_GEMM_LAYOUTS = {layout.value: layout for layout in GEMM_LAYOUTS}


class Direction(Choice):
    """Which of a convolution's three tensors is computed from the other two."""

    NONE = "none"
    FORWARD = "fwd"
    BACKWARD_DATA = "bwd_data"
    BACKWARD_WEIGHT = "bwd_weight"

    @classmethod
    def _missing_(cls, value: object) -> Self:
        name = str(value).strip().lower().replace("_", "").replace("-", "")
        for member in cls:
            if name in (member.value.replace("_", ""), member.name.lower().replace("_", "")):
                return member
        raise unknown_name("direction", value, DIRECTIONS)


DIRECTIONS = Direction.FORWARD, Direction.BACKWARD_DATA, Direction.BACKWARD_WEIGHT
