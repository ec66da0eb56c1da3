"""AMD's tools, as far as they run with no GPU. `.ci/install-rocm DIR` installs them."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NoReturn

import pytest

from cktune import DeviceError
from cktune.compile.amd_compilers import Hiprtc, ZigClang
from cktune.compile.compilers import compiler_for
from cktune.model.arch import architecture
from cktune.model.source import Compiler

ROCM = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
CK = ROCM / "ck"
"""CK Tile's headers and a clang for them, laid out as a ROCm installation."""
INSTALL_ROCM = "run .ci/install-rocm DIR and set ROCM_PATH=DIR"


def unavailable(reason: str) -> NoReturn:
    """CI installs every tool, so there a skip would hide a broken installation."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def amd_compilers(arch: str) -> list[Compiler]:
    """Every compiler here that knows the architecture."""
    found, reasons = [], []
    for kind in (Hiprtc, ZigClang):
        try:
            found.append(kind(architecture(arch)))
        except DeviceError as error:
            reasons.append(str(error))
    return found or unavailable(f"needs a compiler for {arch}: {' '.join(reasons)}")


def gpu_compiler(arch: str) -> Compiler:
    """The one that cktune would choose, for either vendor."""
    try:
        return compiler_for(arch)
    except DeviceError as error:
        unavailable(str(error))


def disassemble(binary: bytes, arch: str) -> str:
    objdump = shutil.which("llvm-objdump", path=ROCM / "llvm" / "bin")
    if not objdump:
        unavailable(f"needs ROCm's llvm-objdump: {INSTALL_ROCM}")
    with tempfile.NamedTemporaryFile(suffix=".hsaco") as file:
        file.write(binary)
        file.flush()
        command = [objdump, "--disassemble", f"--mcpu={arch}", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
