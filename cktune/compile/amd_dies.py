"""Telling an AMD code object how many dies its device has, which one compilation cannot know."""

import dataclasses
import io
import struct

from cktune.model.source import CodeObject

_SYMBOL = "cktune_dies"


def with_dies(code: CodeObject, dies: int) -> CodeObject:
    """Overwrites the variable's initial value. Code that has no such variable stays as it is."""
    if _SYMBOL.encode() not in code.binary:
        return code
    from elftools.elf.elffile import ELFFile

    elf = ELFFile(io.BytesIO(code.binary))
    if (exported := elf.get_section_by_name(".dynsym")) is None:
        return code  # A cubin may name the constant that stands for the variable.
    binary = bytearray(code.binary)
    for symbol in exported.get_symbol_by_name(_SYMBOL) or ():
        (offset,) = elf.address_offsets(symbol["st_value"])
        struct.pack_into("<I", binary, offset, dies)
    return dataclasses.replace(code, binary=bytes(binary))
