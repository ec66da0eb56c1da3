"""What a NumPy array, a PyTorch tensor or a DLPack producer says about its own memory."""

from typing import Any

import numpy as np

from cktune import rocm
from cktune.errors import InputError
from cktune.model.arch import Backend
from cktune.model.matrix import element_strides
from cktune.runtime import dlpack
from cktune.runtime.device import Device
from cktune.runtime.dlpack import View


def is_torch_tensor(operand: Any) -> bool:
    return hasattr(operand, "data_ptr") and hasattr(operand, "is_neg")


def view_of(operand: Any, name: str, written: bool, device: Device, stream: int) -> View | None:
    """None for an operand that has no shape of its own, such as a buffer or an address."""
    if isinstance(operand, np.ndarray):
        if written and not operand.flags.writeable:
            raise InputError(f"{name} is read-only.")
        strides = element_strides(operand)
        return View(operand.ctypes.data, "cpu", str(operand.dtype), operand.shape, strides)
    if is_torch_tensor(operand):
        if device.backend is Backend.HIP:
            rocm.check_one_runtime()
        return _view_of_tensor(operand, name)
    if hasattr(operand, "__dlpack__"):
        return dlpack.read(operand, stream)
    return None


def check_device(name: str, found: str, device: Device) -> None:
    """Refuses an operand whose memory is on `found`, unless kernels on `device` can reach it."""
    own = "cpu" if device.backend is Backend.CPU else device.spec
    if _memory_space(found) != _memory_space(own):
        raise InputError(f"{name} is on {found}, and the kernel on {own}.")


def _view_of_tensor(tensor: Any, name: str) -> View:
    """A conjugated view needs no check: it is complex, and every kernel refuses that type."""
    if tensor.is_nested or str(tensor.layout) != "torch.strided":
        raise InputError(f"{name} is a sparse or nested tensor. Pass a dense one.")
    if tensor.is_neg():
        raise InputError(
            f"{name} is a negated view, so its memory holds the opposite of its values. "
            "Pass its .resolve_neg()."
        )
    dtype = str(tensor.dtype).removeprefix("torch.")
    return View(tensor.data_ptr(), str(tensor.device), dtype, tuple(tensor.shape), tensor.stride())


def _memory_space(device: str) -> str:
    """The emulator uses the host's memory, and PyTorch calls an AMD GPU cuda too."""
    return "cpu" if device.startswith(("cpu", "emu")) else device.replace("hip", "cuda")
