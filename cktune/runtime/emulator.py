"""A GPU emulated on the host, to prove a kernel's own source right where there is no such GPU."""

import ctypes
from collections.abc import Sequence

from cktune.compile.compilers import EMULATED
from cktune.errors import DeviceError, InputError
from cktune.model.arch import Backend, DeviceModel, architecture
from cktune.model.plan import Launch, Pointer
from cktune.model.source import CodeObject
from cktune.runtime.arguments import ArgumentBlock
from cktune.runtime.cpu import CpuDevice
from cktune.runtime.device import BoundLaunch
from cktune.runtime.emulated_maps import encode, span_bytes
from cktune.runtime.fork_safety import lock_delaying_fork

# Few, so that a persistent block takes several tiles even of a small problem.
_COMPUTE_UNITS = 3


class _Launch(ctypes.Structure):
    """The Launch of native/emulator/threads.h."""

    _fields_ = (
        ("blocks", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("range_count", ctypes.c_int64),
        ("ranges", ctypes.POINTER(ctypes.c_uint64)),
        ("cluster", ctypes.c_int64),
        ("shared_bytes", ctypes.c_int64),
        ("dependent", ctypes.c_int64),
    )


class EmulatedDevice(CpuDevice):
    """Its memory is the host's. A fault that the emulator finds is a DeviceError, as a GPU's is."""

    _one_grid_at_a_time = lock_delaying_fork()  # The emulator keeps its state in globals.

    def __init__(self, arch_name: str) -> None:
        arch = architecture(arch_name)
        if arch.backend is Backend.CPU:
            raise InputError(f"Only GPUs are emulated. For {arch.name}, use cpu:{arch.name}.")
        super().__init__()
        self.spec = self.target = f"{EMULATED}{arch.name}"
        self.model = DeviceModel("Emulator", arch.name, _COMPUTE_UNITS)

    def bind(self, code: CodeObject, launch: Launch) -> BoundLaunch:
        entry = self._load(code)[f"cktune_{launch.entry}"]
        entry.argtypes, entry.restype = [ctypes.c_void_p, ctypes.POINTER(_Launch)], ctypes.c_char_p
        arguments = ArgumentBlock(launch.arguments)
        resident = _COMPUTE_UNITS * launch.cluster
        blocks = min(launch.blocks, resident) if launch.blocks_per_unit else launch.blocks
        maps = [(encode(place, recipe), recipe) for place, recipe in arguments.tensor_maps]
        extents = [*arguments.extents, *(Pointer(r.slot, span_bytes(r), r.offset) for _, r in maps)]

        def call(addresses: Sequence[int], stream: int) -> None:
            for cell, slot, offset in arguments.pointers:
                cell.value = addresses[slot] + offset
            for tensor_map, recipe in maps:
                tensor_map.point_at(addresses[recipe.slot] + recipe.offset)
            ends = [addresses[p.slot] + p.offset + end for p in extents for end in (0, p.size)]
            grid = _Launch(
                blocks=blocks,
                threads=launch.threads,
                range_count=len(extents),
                ranges=(ctypes.c_uint64 * len(ends))(*ends),
                cluster=launch.cluster,
                shared_bytes=launch.shared_bytes,
                dependent=launch.dependent,
            )
            with self._one_grid_at_a_time:
                if fault := entry(arguments.table_address, grid):
                    raise DeviceError(f"In {launch.entry} on {self.spec}, {fault.decode()}")

        return call
