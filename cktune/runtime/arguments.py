"""A launch's arguments for the emulator, which checks each address and encodes its own maps."""

import ctypes
import struct

from cktune.model.plan import Argument, Group, Pointer, Scalar, TensorMap, round_up
from cktune.runtime.launcher import TENSOR_MAP_BYTES


class ArgumentBlock:
    """The values at their natural alignment, and the table of pointers that kernels take."""

    def __init__(self, arguments: tuple[Argument, ...]) -> None:
        starts, values, end = [], [], 0
        for argument in arguments:
            members = argument.members if isinstance(argument, Group) else (argument,)
            sizes = list(map(_size, members))
            starts.append(end := round_up(end, max(sizes)))
            for member, size in zip(members, sizes, strict=True):
                values.append((member, end := round_up(end, size)))
                end += size
            end = round_up(end, max(sizes))
        self._storage = ctypes.create_string_buffer(end + TENSOR_MAP_BYTES)
        base = round_up(ctypes.addressof(self._storage), TENSOR_MAP_BYTES)
        self.address = base
        self._table = (ctypes.c_void_p * len(starts))(*(base + start for start in starts))
        self.table_address = ctypes.addressof(self._table)
        self.pointers: list[tuple[ctypes.c_uint64, int, int]] = []
        self.tensor_maps: list[tuple[int, TensorMap]] = []
        self.extents = [p for p, _ in values if isinstance(p, Pointer) and p.size]
        for value, offset in values:
            if isinstance(value, Scalar):
                packed = struct.pack(value.format, value.value)
                ctypes.memmove(base + offset, packed, len(packed))
            elif isinstance(value, Pointer):
                cell = ctypes.c_uint64.from_address(base + offset)
                self.pointers.append((cell, value.slot, value.offset))
            else:
                self.tensor_maps.append((base + offset, value))


def _size(value: Scalar | Pointer | TensorMap) -> int:
    if isinstance(value, Scalar):
        return struct.calcsize(value.format)
    return 8 if isinstance(value, Pointer) else TENSOR_MAP_BYTES
