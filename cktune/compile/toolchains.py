"""Compilers for users' own files: nvcc, hipcc and the host's, as their own builds would use.

The run-time compilers would refuse most existing files, for their host code and standard headers.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from cktune.compile.amd_metadata import read_resources
from cktune.compile.compilers import EMULATED, HostCompiler, first_error, judge_ptxas_log
from cktune.errors import CompileError, DeviceError
from cktune.model.arch import Architecture, Backend, architecture
from cktune.model.source import CodeObject, Compiler

_SOURCE, _DEPENDENCIES = "cktune_entry.cpp", "cktune_entry.d"


@cache
def toolchain_for(target: str, flags: tuple[str, ...] = ()) -> Compiler:
    arch = architecture(target.removeprefix(EMULATED))
    if target.startswith(EMULATED):
        raise DeviceError("The emulator runs only cktune's own kernels. Use a real device.")
    if arch.backend is Backend.CPU:
        return _Host(arch, flags)
    return _Nvcc(arch, flags) if arch.backend is Backend.CUDA else _Hipcc(arch, flags)


class _Toolchain(ABC):
    """The user's flags come last, so that they override."""

    version: str
    flags: tuple[str, ...]
    _program: str
    _environment: dict[str, str] | None = None

    @abstractmethod
    def _build(self, folder: Path) -> CodeObject: ...

    @property
    def _rules_flag(self) -> str:
        """-MM leaves out system headers, and with them the user's own behind -isystem."""
        return "-M" if any(flag.startswith("-isystem") for flag in self.flags) else "-MM"

    @property
    def _list_dependencies(self) -> tuple[str, ...]:
        return f"{self._rules_flag}D", "-MF", _DEPENDENCIES

    def compile(self, text: str) -> CodeObject:
        with tempfile.TemporaryDirectory(prefix="cktune-") as name:
            folder = Path(name)
            (folder / _SOURCE).write_text(text, encoding="utf-8")
            code = self._build(folder)
            named = [flag for flag in self.flags if flag.startswith("/") and Path(flag).is_file()]
            inputs = dict.fromkeys([*_read_dependencies(folder / _DEPENDENCIES), *named])
            return replace(code, inputs=tuple(inputs))

    def _run(self, folder: Path | None, *arguments: str, only_output: bool = False) -> str:
        answer = subprocess.run(
            [self._program, *arguments],
            cwd=folder,
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if only_output else subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if answer.returncode:
            raise CompileError(first_error(answer.stdout))
        return answer.stdout

    def _ask_version(self, pattern: str, *arguments: str) -> str:
        try:
            if found := re.search(pattern, self._run(None, *arguments, "--version")):
                return f"{Path(self._program).name} {found[1]}"
        except (OSError, CompileError):
            pass
        raise DeviceError(f"{self._program} does not run. Install it again.")


class _Host(_Toolchain):
    def __init__(self, arch: Architecture, flags: tuple[str, ...]) -> None:
        compiler = HostCompiler(arch)
        self._program, self.version = compiler.program, compiler.version
        self.flags = (*compiler.flags, "-Wl,--no-undefined", *flags)

    def _build(self, folder: Path) -> CodeObject:
        # Libraries among the flags must follow the source that needs them.
        self._run(folder, _SOURCE, *self.flags, "-o", "kernel.so")
        # Flags may name more sources, and a dependency file would cover only the last one.
        rules = self._run(folder, _SOURCE, *self.flags, self._rules_flag, only_output=True)
        (folder / _DEPENDENCIES).write_bytes(os.fsencode(rules))
        return CodeObject((folder / "kernel.so").read_bytes())


class _Nvcc(_Toolchain):
    def __init__(self, arch: Architecture, flags: tuple[str, ...]) -> None:
        wheels = importlib.util.find_spec("nvidia")
        homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
        others = [f"{place}/cu13" for place in (wheels and wheels.submodule_search_locations) or ()]
        self._program = _find("nvcc", homes, [*others, "/usr/local/cuda"]) or ""
        if not self._program:
            raise DeviceError(
                "nvcc, which compiles your own CUDA source, is missing. Set CUDA_HOME, or in a "
                'clone of cktune run pip install ".[nvcc]".'
            )
        self.version = self._ask_version(r"V(\d[\d.]+)")
        self.flags = ("-std=c++17", *arch.compiler_flags, *flags)

    def _build(self, folder: Path) -> CodeObject:
        self._run(
            folder, *self.flags, *self._list_dependencies, "-x", "cu", "-ptx", _SOURCE, "-o=k.ptx"
        )
        assembly = (folder / "k.ptx").read_text(errors="replace")
        marker = re.search(r"^.* cktune_entry = (\S+);$", assembly, re.MULTILINE)
        if not marker or f".entry {marker[1]}(" not in assembly:
            raise CompileError("the entry is not a __global__ function")
        # Without the marker, and the file's other kernels, it is the code that the user would ship.
        (folder / "k.ptx").write_text(assembly.replace(marker[0], ""))
        only = f"-Xptxas=-v,--entry={marker[1]}"
        log = self._run(folder, *self.flags, only, "-cubin", "k.ptx", "-o=k.cubin")
        resources = judge_ptxas_log(log, _reachable(assembly, marker[1]), strict=False)
        return CodeObject((folder / "k.cubin").read_bytes(), resources, marker[1])


class _Hipcc(_Toolchain):
    def __init__(self, arch: Architecture, flags: tuple[str, ...]) -> None:
        home = os.environ.get("ROCM_PATH")
        self._program = _find("hipcc", [home], ["/opt/rocm"]) or ""
        if not self._program:
            raise DeviceError(
                "hipcc, which compiles your own HIP source, is missing. Install ROCm's HIP SDK, "
                "and set ROCM_PATH if it is not in /opt/rocm."
            )
        # Otherwise hipcc may call nvcc, or look for its clang in another ROCm.
        self._environment = {**os.environ, "HIP_PLATFORM": "amd"}
        if home and not Path(self._program).is_relative_to(Path(home).absolute()):
            del self._environment["ROCM_PATH"]
        target = f"--offload-arch={arch.name}"
        self.version = self._ask_version(r"HIP version: (\S+)", "--offload-arch=gfx90a")
        self.flags = ("-x", "hip", target, "--cuda-device-only", "-std=c++17", "-O3", *flags)

    def _build(self, folder: Path) -> CodeObject:
        self._run(folder, *self.flags, *self._list_dependencies, "-S", _SOURCE, "-o", "k.s")
        assembly = (folder / "k.s").read_text(errors="replace")
        marker = re.search(r"^cktune_entry:\s+\.quad\s+(\S+)", assembly, re.MULTILINE)
        if not marker or f".amdhsa_kernel {marker[1]}\n" not in assembly:
            raise CompileError("the entry is not a __global__ function")
        self._run(folder, *self.flags, "--no-gpu-bundle-output", "-c", _SOURCE, "-o", "k.hsaco")
        binary = (folder / "k.hsaco").read_bytes()
        return CodeObject(binary, read_resources(binary, marker[1]), marker[1])


def _find(program: str, named: Sequence[str | None], usual: Sequence[str]) -> str | None:
    """In the installations that the user named, then on the PATH, then in the usual places."""
    folders = [
        *(f"{home}/bin" for home in named if home),
        os.environ.get("PATH", ""),
        *(f"{home}/bin" for home in usual),
    ]
    found = shutil.which(program, path=os.pathsep.join(filter(None, folders)))
    return found and str(Path(found).absolute())


def _reachable(assembly: str, symbol: str) -> str:
    """The PTX of a kernel and of the functions that it calls."""
    bodies: dict[str, str] = {}
    for body in re.split(r"^(?=(?:\.\w+ )?\.(?:entry|func) )", assembly, flags=re.MULTILINE)[1:]:
        if name := re.search(r"\.(?:entry|func)\s+(?:\(.*?\)\s*)?([\w$]+)", body):
            bodies[name[1]] = bodies.get(name[1], "") + body
    reached = [bodies.pop(symbol)]
    for body in reached:
        reached += [bodies.pop(word) for word in set(re.findall(r"[\w$]+", body)) & set(bodies)]
    return "".join(reached)


def _read_dependencies(path: Path) -> list[str]:
    """The prerequisites of make rules. Relative ones were in the temporary folder."""
    words = re.findall(r"(?:\\.|\S)+", os.fsdecode(path.read_bytes()).replace("\\\n", " "))
    names = (re.sub(r"\\(.)", r"\1", word).replace("$$", "$") for word in words)
    return [name for name in names if name.startswith("/")]
