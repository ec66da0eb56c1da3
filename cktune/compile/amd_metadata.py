"""Reads kernels' resource usage from an AMD code object's msgpack note and machine code."""

import io
import struct
from typing import Any

from cktune.errors import CompileError, DeviceError
from cktune.model.plan import ceil_div
from cktune.model.source import Resources

_METADATA_NOTE = 32  # NT_AMDGPU_METADATA
_REGISTER_BYTES = 4

# Matrix instructions are the upper opcodes of the VOP3P encoding, less CDNA's moves to and from
# accumulation registers. These are the top 16 bits of their first word.
_MFMA = {0xD380 + opcode for opcode in (0x2D, 0x2E, *range(0x34, 0x80))} - {0xD3D8, 0xD3D9}
_WMMA = {0xCC00 + opcode for opcode in range(0x40, 0x5B)}


def kernel_metadata(binary: bytes) -> list[dict[str, Any]]:
    """An entry for each kernel, keyed as in LLVM's AMDGPU guide: `.name`, `.args` and so on."""
    try:
        import msgpack
        from elftools.common.exceptions import ELFError
        from elftools.elf.elffile import ELFFile
    except ImportError:
        raise DeviceError(
            "pyelftools or msgpack, which read AMD code, is missing. "
            "Run pip install pyelftools msgpack."
        ) from None
    try:
        for section in ELFFile(io.BytesIO(binary)).iter_sections("SHT_NOTE"):
            for note in section.iter_notes():
                if (note["n_name"], note["n_type"]) == ("AMDGPU", _METADATA_NOTE):
                    return list(msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"])
    except (ELFError, ValueError, KeyError) as error:
        raise CompileError(f"the AMD code object cannot be read: {error}") from None
    raise CompileError("the code object has no AMDGPU metadata")


def read_resources(binary: bytes, symbol: str | None = None) -> Resources:
    """The resources of one kernel, or with no symbol the maximum over all kernels."""
    kernels = [kernel for kernel in kernel_metadata(binary) if symbol in (None, kernel[".name"])]
    if not kernels:
        raise CompileError("the compiler reported no kernel")
    return Resources(
        # On gfx90a and later this count already includes the accumulation registers.
        registers=max(kernel[".vgpr_count"] for kernel in kernels),
        spills=max(map(_spills, kernels)),
        shared_bytes=max(kernel[".group_segment_fixed_size"] for kernel in kernels),
        matrix_instruction=_matrix_instruction(binary, kernels),
    )


def _matrix_instruction(binary: bytes, kernels: list[dict[str, Any]]) -> str | None:
    """Looks at every word, since only a disassembler knows where each instruction starts."""
    from elftools.elf.elffile import ELFFile

    elf = ELFFile(io.BytesIO(binary))
    symbols, text = elf.get_section_by_name(".dynsym"), elf.get_section_by_name(".text")
    for kernel in kernels:
        (function,) = symbols.get_symbol_by_name(kernel[".name"])
        start = function["st_value"] - text["sh_addr"]
        words = struct.unpack_from(f"<{function['st_size'] // 4}I", text.data(), start)
        # Only CDNA has accumulation registers.
        kind, opcodes = ("MFMA", _MFMA) if ".agpr_count" in kernel else ("WMMA", _WMMA)
        if any(word >> 16 in opcodes for word in words):
            return kind
    return None


def _spills(kernel: dict[str, Any]) -> int:
    """An array kept in scratch memory costs as much as a spill, but is not reported as one."""
    scratch = ceil_div(kernel[".private_segment_fixed_size"], _REGISTER_BYTES)
    return int(kernel.get(".vgpr_spill_count") or scratch)
