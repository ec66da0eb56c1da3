"""Reading an NVIDIA GPU's clocks. cktune never sets them."""

from functools import cache
from typing import Any

from cktune.model.arch import Clocks

# nvmlClocksEventReason: power cap, hardware slowdown, software and hardware thermal, power brake.
_THROTTLING = 0x04 | 0x08 | 0x20 | 0x40 | 0x80


def clocks(pci_bus_id: bytes) -> Clocks | None:
    """None where NVML is missing or will not say."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        handle = _handle(pynvml, pci_bus_id)
        return Clocks(
            core_mhz=pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
            memory_mhz=pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM),
            throttled=bool(pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle) & _THROTTLING),
        )
    except pynvml.NVMLError:
        return None


@cache
def _handle(pynvml: Any, pci_bus_id: bytes) -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
