"""cktune's addresses and streams, as PyTorch's tensors and streams."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from cktune.model.arch import Backend
from cktune.model.matrix import Form, Matrix
from cktune.runtime.device import Device

_VIEWS_KEPT = 4096
_FIRST_ADDRESS, _ADDRESS_SPACE = 64, 1 << 60


class TorchMemory:
    def __init__(self, torch: Any, device: Device) -> None:
        self.torch, self._on_host = torch, device.backend is Backend.CPU
        self.device = torch.device("cpu") if self._on_host else torch.device("cuda", device.index)

    def on_stream(self, handle: int) -> AbstractContextManager[Any]:
        torch = self.torch
        if self._on_host or handle == torch._C._cuda_getCurrentRawStream(self.device.index):
            return nullcontext()
        stream = torch.cuda.ExternalStream(handle, self.device) if handle else None
        context: AbstractContextManager[Any] = torch.cuda.stream(
            stream or torch.cuda.default_stream(self.device)
        )
        return context

    def viewer(self, matrix: Matrix, form: Form) -> Callable[[int], Any]:
        """Views own no memory, and building one costs more than a small GEMM."""
        dtype = getattr(self.torch, matrix.dtype.array_name)
        if self._on_host:
            return self._host_viewer(dtype, form)

        def view(address: int) -> Any:
            size = matrix.span_bytes
            interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
            memory = SimpleNamespace(__cuda_array_interface__=interface)
            with self.torch.inference_mode(False):  # It is kept, and may next be used outside.
                untyped = self.torch.as_tensor(memory, device=self.device)
                return untyped.view(dtype).as_strided(*form)

        return lru_cache(_VIEWS_KEPT)(view)

    def _host_viewer(self, dtype: Any, form: Form) -> Callable[[int], Any]:
        """On a CPU making a view is timed too, so it is a single call, into all of memory."""
        memory = (ctypes.c_char * _ADDRESS_SPACE).from_address(_FIRST_ADDRESS)
        with self.torch.inference_mode(False):
            everything = self.torch.frombuffer(memory, dtype=dtype)
        (shape, strides), size = form, dtype.itemsize
        return lambda address: everything.as_strided(
            shape, strides, (address - _FIRST_ADDRESS) // size
        )


def matrix_form(matrix: Matrix, batch: int) -> Form:
    """With a batch axis only if the problem has one."""
    shape, strides = (batch, *matrix.shape[1:]), (matrix.batch_step, *matrix.strides[1:])
    return shape[batch == 1 :], strides[batch == 1 :]
