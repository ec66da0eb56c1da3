"""Compilers: source and target in, code object out. None of them needs a device."""

import ctypes
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from cktune import host
from cktune.errors import CompileError, DeviceError
from cktune.model.arch import Architecture, Backend, architecture
from cktune.model.source import CodeObject, Compiler, Resources, prelude

EMULATED = "emu:"
NVIDIA_EXTRA = 'Install the NVIDIA extra: in a clone of cktune, run pip install ".[nvidia]".'

_PTX_MATRIX = {
    "tcgen05.mma": r"\btcgen05\.mma\.",
    "wgmma": r"\bwgmma\.mma_async\.",
    "mma.sync": r"\bmma\.(sp\S*\.)?sync\.",
}


class HostCompiler:
    """The C++ compiler that $CXX names, or the first on the PATH."""

    def __init__(self, arch: Architecture) -> None:
        self.program, *options = _find_host_compiler()
        self.flags: tuple[str, ...] = (
            *options,
            "-std=c++17",
            "-O2",
            "-ftree-vectorize",
            "-ffp-contract=fast",
            "-Wno-psabi",
            "-shared",
            "-fPIC",
            "-fvisibility=hidden",
            "-pthread",
            *arch.compiler_flags,
        )
        answer = subprocess.run(
            [self.program, *options, "--version"], capture_output=True, text=True
        )
        if answer.returncode or not answer.stdout:
            raise DeviceError(f"{self.program} does not run. Set CXX to g++ or clang++.")
        self.version = answer.stdout.splitlines()[0]

    def compile(self, text: str) -> CodeObject:
        with tempfile.TemporaryDirectory(prefix="cktune-") as folder:
            Path(folder, "kernel.cpp").write_text(text, encoding="utf-8")
            command = [self.program, *self.flags, "kernel.cpp", "-o", "kernel.so"]
            answer = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if answer.returncode:
                raise CompileError(first_error(answer.stderr))
            return CodeObject(Path(folder, "kernel.so").read_bytes())


class EmulatorCompiler(HostCompiler):
    """Compiles a GPU's source for the host, behind the emulator's versions of the built-ins."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(host.best_architecture())
        self._portable, self._hopper = prelude("emulator/built_ins.h"), prelude("emulator/hopper.h")
        if arch.backend is Backend.HIP:
            macros = [f'CKTUNE_AMD="{arch.name}"', f"__{arch.name}__", *arch.macros]
        else:
            macros = [f"CKTUNE_SM={arch.name.removeprefix('sm')}"]
        macros.append(f"CKTUNE_WAVE_SIZE={arch.wave_size}")
        # Kernels are large and their runs short, so compiling is most of the cost.
        self.flags += ("-O1", "-fno-tree-vectorize")
        self.flags += ("-fno-strict-aliasing", "-fwrapv", *(f"-D{m}" for m in macros))
        # Hopper's prelude holds the other.
        self.version += f", emulator {hashlib.sha256(self._hopper.encode()).hexdigest()[:8]}"

    def compile(self, text: str) -> CodeObject:
        built_ins = self._hopper if '"hopper/instructions.h"' in text else self._portable
        return super().compile(f"{built_ins}\n{text}")


class Nvrtc:
    """NVRTC. It refuses code in which ptxas serialised wgmma or ignored setmaxnreg."""

    def __init__(self, arch: Architecture) -> None:
        try:
            from cuda import bindings
            from cuda.bindings import nvrtc

            if bindings.__version__.startswith("12."):
                _load_nvrtc_12()
            _, major, minor = nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError, OSError):
            raise DeviceError(
                f"NVRTC, which compiles for NVIDIA, is missing. {NVIDIA_EXTRA}"
            ) from None
        if (major, minor) < (12, 6):
            raise DeviceError(f"NVRTC {major}.{minor} is older than 12.6. {NVIDIA_EXTRA}")
        self._nvrtc: Any = nvrtc
        self.version = f"NVRTC {major}.{minor}"
        # A hit in NVRTC's own cache leaves the log empty, and the log must be checked.
        no_cache = ("--no-cache",) if (major, minor) >= (12, 9) else ()  # It had none before.
        self.flags: tuple[str, ...] = (
            "-std=c++17",
            "-default-device",
            *no_cache,
            "--ptxas-options=-v",
            *arch.compiler_flags,
        )

    def compile(self, text: str) -> CodeObject:
        nvrtc = self._nvrtc
        _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.hip", 0, [], [])
        try:
            options = [flag.encode() for flag in self.flags]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            messages = log.decode(errors="replace").rstrip("\0")
            if status:
                raise CompileError(first_error(messages or status.name))
            binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, binary)
            assembly = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
            nvrtc.nvrtcGetPTX(program, assembly)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        return CodeObject(bytes(binary), judge_ptxas_log(messages, assembly.decode()))


def _load_nvrtc_12() -> None:
    """The bindings take a loaded NVRTC, and otherwise 13, whose code an older driver refuses."""
    wheels = importlib.util.find_spec("nvidia")
    for place in (wheels and wheels.submodule_search_locations) or ():
        if (library := Path(place, "cuda_nvrtc/lib/libnvrtc.so.12")).exists():
            ctypes.CDLL(str(library))
            return


def judge_ptxas_log(log: str, assembly: str = "", strict: bool = True) -> Resources:
    """ptxas reports a serialised wgmma as mere information, though it costs most of the speed."""
    if strict and (warning := re.search(r"\(C75\d\d\).*", log)):
        raise CompileError(f"ptxas: {warning[0]}")
    registers, spilled, stack, shared = (
        max(map(int, re.findall(rf"(\d+) {what}", log)), default=0)
        for what in ("registers", "bytes spill stores", "bytes stack frame", "bytes smem")
    )
    spilled = spilled or stack  # An array in local memory costs as much as a spill.
    if not registers:
        raise CompileError("ptxas reported no kernel")
    kinds = (kind for kind, pattern in _PTX_MATRIX.items() if re.search(pattern, assembly))
    return Resources(registers, -(-spilled // 4), shared, next(kinds, None))


@cache
def compiler_for(target: str) -> Compiler:
    """The target is an architecture, or `emu:ARCH`."""
    arch = architecture(target.removeprefix(EMULATED))
    if target.startswith(EMULATED):
        return EmulatorCompiler(arch)
    if arch.backend is Backend.HIP:
        from cktune.compile.amd_compilers import amd_compiler

        return amd_compiler(arch)
    return Nvrtc(arch) if arch.backend is Backend.CUDA else HostCompiler(arch)


def _find_host_compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if found := shutil.which(named[0]):
            return [str(Path(found).absolute()), *named[1:]]
        raise DeviceError(
            f"CXX names {named[0]}, which is not a program. Set it to g++ or clang++."
        )
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return [found]
    raise DeviceError(
        "No C++ compiler is on the PATH. Install g++ 12 or clang++ 15 or later "
        "(apt install g++), or set CXX."
    )


def first_error(log: str) -> str:
    lines = log.strip().splitlines() or ["the compiler failed without a message"]
    errors = (line for line in lines if re.search(r"\b(error|fatal) *[:#]|undefined ref", line))
    return next(errors, lines[0]).strip()
