"""Building the stand-in HIP runtime, and the twins that it runs in place of GPU code."""

import dataclasses
import os
import subprocess
from pathlib import Path

from cktune.compile import cache
from cktune.compile.amd_metadata import kernel_metadata
from cktune.measure.spacer import spacer_source
from cktune.model.source import Source
from cktune.verify.checks import checks_source
from tests.amd import ROCM
from tests.support import CPU

_SPACER_TWIN = """
#pragma GCC visibility push(default)
extern "C" const char* cktune_spacer(void* const*, const void*) { return nullptr; }
extern "C" const char* cktune_flush_cache(void* const*, const void*) { return nullptr; }
"""
"""Timing launches thousands of spacers, which would take the emulator most of a minute."""


def build(folder, *flags):
    (folder / "lib").mkdir()
    source, library = Path(__file__).with_name("stand_in_hip.cpp"), folder / "lib/libamdhip64.so"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *flags, source, "-o", library]
    subprocess.run(command, check=True)
    return folder


def environment(folder):
    """hip-python 10 looks in ROCM_PATH first, and version 7 only asks the loader."""
    libraries = str(folder / "lib"), os.environ.get("LD_LIBRARY_PATH"), str(ROCM / "lib")
    return {
        "ROCM_PATH": str(folder),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        "STAND_IN_TWINS": str(folder),
    }


def add_twin(folder, source, twin):
    """Argument offsets come from the real code object, so that a packing mistake shows."""
    code = cache.compiled(source)
    words = []
    for kernel in kernel_metadata(code.binary):
        arguments = [a for a in kernel[".args"] if not a[".value_kind"].startswith("hidden")]
        words += [kernel[".name"], kernel[".max_flat_workgroup_size"]]
        words += [kernel[".group_segment_fixed_size"], len(arguments)]
        for argument in arguments:
            is_pointer = argument[".value_kind"] == "global_buffer"
            words += [argument[".offset"], argument[".size"], int(is_pointer)]
    (folder / f"{code.digest}.kernels").write_text(" ".join(map(str, words)))
    (folder / f"{code.digest}.hsaco").write_bytes(code.binary)
    (folder / f"{code.digest}.so").write_bytes(twin.binary)


def add_emulated_twins(folder, problem, arch, *sources):
    """For these sources, and for the kernels that verify and time the problem."""
    for source in (*sources, checks_source(problem, arch)):
        add_twin(folder, source, cache.compiled(dataclasses.replace(source, arch=f"emu:{arch}")))
    add_twin(folder, spacer_source(arch), cache.compiled(Source(_SPACER_TWIN, CPU)))
