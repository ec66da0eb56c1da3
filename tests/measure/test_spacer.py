"""The kernels that run between timed launches, on the emulator, which checks every access."""

import numpy as np
import pytest

from cktune.measure.spacer import Spacer
from cktune.runtime.discovery import open_device


@pytest.mark.parametrize("arch", ["gfx942", "sm90"])
def test_a_spacer_changes_all_of_its_data_and_a_flush_changes_nothing(arch):
    spacer = Spacer(open_device(f"emu:{arch}"), 0, flushed_bytes=(1 << 20) + 128)
    spacer.enqueue()
    spacer.flush_cache()
    spacer.enqueue()
    for buffer, expected in ((spacer._data, 2), (spacer._zeros, 0)):
        words = buffer.copy_to_host(np.empty(buffer.nbytes // 4, np.uint32))
        assert set(words) == {expected}
