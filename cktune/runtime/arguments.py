"""A launch's arguments, laid out once in host memory so that a call only patches addresses."""

import ctypes
import struct

from cktune.model.plan import Argument, Pointer, Scalar, TensorMap, round_up

TENSOR_MAP_BYTES = 128  # Also its alignment.


class ArgumentBlock:
    """The values at their natural alignment, and the table of pointers that drivers take."""

    def __init__(self, arguments: tuple[Argument, ...]) -> None:
        offsets, end = [], 0
        for argument in arguments:
            size = _size(argument)
            offsets.append(round_up(end, size))
            end = offsets[-1] + size
        self._storage = ctypes.create_string_buffer(end + TENSOR_MAP_BYTES)
        base = round_up(ctypes.addressof(self._storage), TENSOR_MAP_BYTES)
        self.address, self.size = base, end
        places = [base + offset for offset in offsets]
        self._table = (ctypes.c_void_p * len(places))(*places)
        self.table_address = ctypes.addressof(self._table)
        self.pointers: list[tuple[ctypes.c_uint64, int]] = []
        self.tensor_maps: list[tuple[int, TensorMap]] = []
        for argument, place in zip(arguments, places, strict=True):
            if isinstance(argument, Scalar):
                packed = struct.pack(argument.format, argument.value)
                ctypes.memmove(place, packed, len(packed))
            elif isinstance(argument, Pointer):
                self.pointers.append((ctypes.c_uint64.from_address(place), argument.slot))
            else:
                self.tensor_maps.append((place, argument))


def _size(argument: Argument) -> int:
    if isinstance(argument, Scalar):
        return struct.calcsize(argument.format)
    return 8 if isinstance(argument, Pointer) else TENSOR_MAP_BYTES
