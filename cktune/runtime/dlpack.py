"""Reading where a DLPack producer keeps its data. The producer keeps owning it."""

import ctypes
from typing import Any, NamedTuple

_DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "hip", 11: "cpu", 13: "cuda"}
_TYPE_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_FLOAT8 = {10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class View(NamedTuple):
    """An operand as its own library describes it."""

    address: int
    device: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements. None means C order."""


def read(producer: Any, stream: int) -> View:
    """On a GPU, the producer also makes the stream wait for whatever is writing the data."""
    where = _DEVICES.get(producer.__dlpack_device__()[0])
    on_gpu = where != "cpu"
    # The protocol calls the default stream 1 for CUDA, and 0 for ROCm.
    handle = stream or int(where == "cuda")
    capsule = producer.__dlpack__(stream=handle) if on_gpu else producer.__dlpack__()
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    kind = _DEVICES.get(tensor.device_type, f"DLPack device {tensor.device_type}")
    family = _TYPE_FAMILIES.get(tensor.code, "unknown")
    dtype = _FLOAT8.get(tensor.code, f"{family}{tensor.bits}")
    return View(
        address=tensor.data + tensor.byte_offset,
        device=f"{kind}:{tensor.device_id}" if on_gpu else kind,
        dtype=dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}",
        shape=tuple(tensor.shape[: tensor.ndim]),
        strides=tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
    )
