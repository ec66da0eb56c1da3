"""What an AMD code object says of its kernels, in the msgpack note that the runtime reads too."""

import io
from typing import Any

from cktune.errors import CompileError, DeviceError
from cktune.model.plan import ceil_div
from cktune.model.source import Resources

_METADATA_NOTE = 32  # NT_AMDGPU_METADATA
_REGISTER_BYTES = 4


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


def read_resources(binary: bytes) -> Resources:
    if not (kernels := kernel_metadata(binary)):
        raise CompileError("the compiler reported no kernel")
    return Resources(
        # On gfx90a and later this count already includes the accumulation registers.
        registers=max(kernel[".vgpr_count"] for kernel in kernels),
        spills=max(map(_spills, kernels)),
        shared_bytes=max(kernel[".group_segment_fixed_size"] for kernel in kernels),
    )


def _spills(kernel: dict[str, Any]) -> int:
    """An array that never reached registers costs as much as a spill, but shows only as scratch."""
    scratch = ceil_div(kernel[".private_segment_fixed_size"], _REGISTER_BYTES)
    return int(kernel.get(".vgpr_spill_count") or scratch)
