import time

import numpy as np
import pytest

from cktune import DeviceError, GpuBuffer, GpuTimer, InputError
from cktune.runtime import discovery


def test_a_buffer_copies_both_ways_and_zeroes():
    values = np.arange(12, dtype=np.float32).reshape(3, 4).T
    with GpuBuffer.from_host(values, "cpu") as buffer:
        np.testing.assert_array_equal(buffer.copy_to_host(np.empty((4, 3), np.float32)), values)
        buffer.zero()
        assert not buffer.copy_to_host(np.ones(12, np.float32)).any()
    with pytest.raises(InputError, match="closed"):
        buffer.zero()


def test_a_buffer_refuses_what_does_not_fit():
    with pytest.raises(InputError, match="16 bytes, the buffer 8"):
        GpuBuffer(8, "cpu").copy_from_host(np.zeros(2))
    with pytest.raises(InputError, match="positive"):
        GpuBuffer(0, "cpu")
    with pytest.raises(InputError, match="no room"):
        GpuBuffer(1 << 62, "cpu")


def test_a_timer_measures_between_start_and_stop():
    timer = GpuTimer("cpu")
    timer.start()
    with pytest.raises(InputError, match="stop"):
        timer.elapsed_ms()
    time.sleep(0.01)
    timer.stop()
    assert timer.elapsed_ms() == timer.elapsed_ms() >= 10


def test_auto_names_a_gpu_that_it_cannot_use(monkeypatch):
    def unusable(backend, index):
        raise DeviceError("Install the driver.")

    monkeypatch.setattr(discovery, "gpu_present", lambda backend: backend == "cuda")
    monkeypatch.setattr(discovery, "_open_gpu", unusable)
    with pytest.warns(UserWarning, match="Passing over the cuda GPU. Install the driver"):
        assert discovery._best_device.__wrapped__().spec == "cpu"
