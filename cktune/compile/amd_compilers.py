"""Compilers for AMD GPUs: ROCm's own where it is installed, and otherwise a clang from PyPI."""

import importlib.util
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cktune import rocm
from cktune.compile.amd_metadata import read_resources
from cktune.compile.compilers import first_error
from cktune.errors import CompileError, DeviceError
from cktune.model.arch import Architecture
from cktune.model.source import CodeObject, Compiler

AMD_COMPILER_EXTRA = (
    'Install the AMD compiler extra: in a clone of cktune, run pip install ".[amd-compiler]".'
)

# Every ROCm since 6.0 loads code object 5. The compilation unit's id would otherwise be a hash of
# temporary paths, and make each binary differ from the last.
_FLAGS = ("-std=c++17", "-O3", "-mcode-object-version=5", "-fuse-cuid=none")

# An error, since that stops the compiler early and no option can silence it.
_VERSION_PROBE = """
#define QUOTE(text) #text
#define SPELL(macro) QUOTE(macro)
#pragma GCC error "HIP " SPELL(HIP_VERSION_MAJOR) "." SPELL(HIP_VERSION_MINOR) "." \\
    SPELL(HIP_VERSION_PATCH) ", clang " __clang_version__ ";"
"""


def amd_compiler(arch: Architecture) -> Compiler:
    try:
        return Hiprtc(arch)
    except DeviceError as no_hiprtc:
        try:
            return ZigClang(arch)
        except DeviceError as no_clang:
            raise DeviceError(
                f"No compiler for {arch.name} is installed. {no_hiprtc} {no_clang}"
            ) from None


class Hiprtc:
    """ROCm's run-time compiler, through hip-python."""

    def __init__(self, arch: Architecture) -> None:
        release, self.version = _hiprtc_version()
        # Given a target that it does not know, hiprtc crashes the process instead of failing.
        if not arch.oldest_hiprtc or release < arch.oldest_hiprtc:
            raise DeviceError(f"hiprtc {release[0]}.{release[1]} does not know {arch.name}.")
        self.flags: tuple[str, ...] = _flags(arch)

    def compile(self, text: str) -> CodeObject:
        binary, log = _run_hiprtc(text, self.flags)
        if not binary:
            raise CompileError(first_error(log))
        return CodeObject(binary, read_resources(binary))


class ZigClang:
    """The clang and lld inside the ziglang package, which need no part of ROCm."""

    def __init__(self, arch: Architecture) -> None:
        package = importlib.util.find_spec("ziglang")
        if package is None or package.origin is None:
            raise DeviceError(
                f"ziglang, whose clang needs no ROCm, is missing. {AMD_COMPILER_EXTRA}"
            )
        self._zig = Path(package.origin).with_name("zig")
        self.version = _clang_version(self._zig)
        # Asked for an object, the driver would go on to call a linker that the package lacks.
        self.flags: tuple[str, ...] = (
            "-x",
            "hip",
            "--offload-device-only",
            "--no-gpu-bundle-output",
            "-nogpulib",
            "-nogpuinc",
            "-S",
            "-Xclang",
            "-emit-obj",
            *_flags(arch),
        )

    def compile(self, text: str) -> CodeObject:
        with tempfile.TemporaryDirectory(prefix="cktune-") as folder:
            Path(folder, "kernel.hip").write_text(text, encoding="utf-8")
            for step in (
                ("clang", *self.flags, "kernel.hip", "-o", "kernel.o"),
                ("ld.lld", "-shared", "--no-undefined", "kernel.o", "-o", "kernel.hsaco"),
            ):
                command = [str(self._zig), *step]
                answer = subprocess.run(command, cwd=folder, capture_output=True, text=True)
                if answer.returncode:
                    raise CompileError(first_error(answer.stderr))
            binary = Path(folder, "kernel.hsaco").read_bytes()
        return CodeObject(binary, read_resources(binary))


def _flags(arch: Architecture) -> tuple[str, ...]:
    """With neither xnack nor sramecc named, the code loads however the GPU has them set."""
    return (f"--offload-arch={arch.name}", *_FLAGS, *arch.compiler_flags)


class _Output(NamedTuple):
    binary: bytes
    """Empty after a failure."""
    log: str


def _run_hiprtc(text: str, flags: tuple[str, ...]) -> _Output:
    from hip import hiprtc

    rocm.redirect_bindings()
    status, program = hiprtc.hiprtcCreateProgram(text.encode(), b"kernel.hip", 0, [], [])
    if status:
        return _Output(b"", status.name)
    try:
        options = [flag.encode() for flag in flags]
        (status,) = hiprtc.hiprtcCompileProgram(program, len(options), options)
        if status:
            log = _fetch(program, hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog)
            return _Output(b"", log.decode(errors="replace").rstrip("\0") or status.name)
        return _Output(_fetch(program, hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode), "")
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    if buffer := bytearray(get_size(program)[1]):
        get_bytes(program, buffer)
    return bytes(buffer)


@cache
def _hiprtc_version() -> tuple[tuple[int, int], str]:
    """hiprtcVersion does not follow the releases, and asking the runtime would start the GPU."""
    try:
        log = _run_hiprtc(_VERSION_PROBE, ("--offload-arch=gfx90a",)).log
    except ImportError:
        raise DeviceError("hip-python, which reaches ROCm's hiprtc, is missing.") from None
    except (RuntimeError, OSError):
        raise DeviceError("ROCm's hiprtc is missing, or does not load.") from None
    if not (found := re.search(r"HIP ((\d+)\.(\d+)\.\d+, clang .*?) *;", log)):
        raise DeviceError(f"ROCm's hiprtc does not work ({first_error(log)}).")
    return (int(found[2]), int(found[3])), f"hiprtc {found[1]}"


@cache
def _clang_version(zig: Path) -> str:
    try:
        answer = subprocess.run(
            [zig, "clang", "--version"], capture_output=True, text=True, check=True
        )
        return f"ziglang {answer.stdout.splitlines()[0]}"
    except (OSError, subprocess.CalledProcessError, IndexError):
        raise DeviceError(f"{zig} does not run. {AMD_COMPILER_EXTRA}") from None
