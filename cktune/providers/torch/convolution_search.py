"""Running a convolution with the best algorithm of several of PyTorch's searches.

PyTorch times each of cuDNN's algorithms once, so one search can pick a kernel that is a third
slower than the next search's. It keeps one result for each setting of `allow_tf32` and
`deterministic`, so each setting that leaves the accuracy as it is gives a search of its own.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from cktune.model.arch import Backend
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType
from cktune.runtime.device import Device

_MIOPEN_CHANNELS_LAST = "PYTORCH_MIOPEN_SUGGEST_NHWC"
_TIMED_LAUNCHES = 10
_HEAD_START_CYCLES = 4_000_000  # About 2 ms, in which the host queues all the timed launches.

_Setting = tuple[bool, bool]
"""`allow_tf32` and `deterministic`."""


class BestOfSearches:
    """Wraps a function on tensors. The first call searches, so it cannot be captured."""

    def __init__(
        self, torch: Any, device: Device, problem: AnyProblem, compute: Callable[..., Any]
    ) -> None:
        self._torch, self._compute, self._index = torch, compute, device.index
        self._layouts = _channels_last_for_miopen if device.backend is Backend.HIP else nullcontext
        deterministic = bool(torch.backends.cudnn.deterministic)
        settings = [(False, deterministic)]
        if device.backend is Backend.CUDA:  # MIOpen stores its search, so it would only repeat.
            settings.append((False, True))
            if problem.dtype is not DataType.FP32:  # tf32 changes nothing for 16-bit inputs.
                settings.append((True, deterministic))
        self._settings = list(dict.fromkeys(settings))
        self.times_ms: dict[_Setting, float] = {}

    def __call__(self, tensors: Mapping[int, Any]) -> Any:
        if len(self._settings) > 1:
            with self._torch.cuda.device(self._index):
                self._search(tensors)
        with self._flags(self._settings[0]), self._layouts():
            return self._compute(tensors)

    def _search(self, tensors: Mapping[int, Any]) -> None:
        for setting in self._settings:
            with self._flags(setting):
                self._compute(tensors)
        for setting in self._settings:
            with self._flags(setting):
                self.times_ms[setting] = min(self._time_ms(tensors) for _ in range(2))
        self._settings = [min(self._settings, key=self.times_ms.__getitem__)]

    def _time_ms(self, tensors: Mapping[int, Any]) -> float:
        cuda = self._torch.cuda
        start, stop = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        for _ in range(_TIMED_LAUNCHES):
            self._compute(tensors)
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / _TIMED_LAUNCHES

    def _flags(self, setting: _Setting) -> Any:
        """The caller's own flags come back afterwards."""
        allow_tf32, deterministic = setting
        return self._torch.backends.cudnn.flags(
            enabled=True, benchmark=True, deterministic=deterministic, allow_tf32=allow_tf32
        )


@contextmanager
def _channels_last_for_miopen() -> Iterator[None]:
    """Otherwise PyTorch transposes every tensor to channels first, and that would be timed too.

    It reads the variable at each call, so the program's own convolutions stay as they were.
    """
    if _MIOPEN_CHANNELS_LAST in os.environ:
        yield
        return
    os.environ[_MIOPEN_CHANNELS_LAST] = "1"
    try:
        yield
    finally:
        os.environ.pop(_MIOPEN_CHANNELS_LAST, None)
