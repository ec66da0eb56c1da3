"""Finding the user's CK Tile headers and clang, and compiling with them as CK's own build does."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cktune import rocm
from cktune.compile.amd_metadata import read_resources
from cktune.compile.compilers import first_error
from cktune.errors import CompileError, DeviceError
from cktune.model.arch import architecture
from cktune.model.source import CodeObject

GEMM_ENTRY = "gemm"

_MAIN_HEADER = "ck_tile/ops/gemm.hpp"
_GET_HEADERS = (
    "Install ROCm 7's composablekernel-dev package, "
    "or set CK_DIR to a checkout of Composable Kernel."
)

# CK's build passes each of these if the compiler knows it.
_TUNING_FLAGS = (
    ("-fno-offload-uniform-block",),
    ("-mllvm", "--lsr-drop-solution=1"),
    ("-mllvm", "-enable-post-misched=0"),
    ("-mllvm", "-amdgpu-coerce-illegal-types=1"),
)
# It passes these too, but with them a clang other than AMD's takes many minutes on one instance.
_AMD_CLANG_FLAGS = (
    ("-mllvm", "-amdgpu-early-inline-all=true"),
    ("-mllvm", "-amdgpu-function-calls=false"),
)
_DEVICE_PASS = "-O3", "--offload-device-only", "--no-gpu-bundle-output", "-c"
_HOST_PASS = (
    "-O0",
    "--offload-host-only",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-no-hip-rt",
    "-Wl,--no-undefined",
    # The padding in a kernel's arguments is then always zero, so a plan's digest is repeatable.
    "-ftrivial-auto-var-init=zero",
)


@dataclass(frozen=True)
class Toolchain:
    clang: Path
    clang_version: str
    rocm: Path | None
    """It has HIP's headers and the device libraries. With None, clang looks for those itself."""
    include: Path
    """The folder that holds ck_tile/."""
    headers_digest: str
    tuning_flags: tuple[str, ...]

    @property
    def version(self) -> str:
        return f"headers {self.headers_digest}, {self.clang_version}"

    def flags(self, arch_name: str) -> tuple[str, ...]:
        arch = architecture(arch_name)
        macros = {
            "NDEBUG": 1,
            "CKTUNE_ARCH": f'"{arch.name}"',
            "CKTUNE_ARCH_MAJOR": arch.name.removeprefix("gfx")[:-2],
            "CKTUNE_WAVE_SIZE": arch.wave_size,
            "CK_TILE_USE_WMMA": int(arch.instruction_family == "WMMA"),
            # By default CK truncates to bf16, which would fail verification. 0 rounds to nearest.
            "CK_TILE_FLOAT_TO_BFLOAT16_DEFAULT": 0,
        }
        if arch.name == "gfx950":
            macros["CK_GFX950_SUPPORT"] = 1
        if arch.name == "gfx950" or arch.name.startswith("gfx12"):
            macros |= {"CK_USE_OCP_FP8": 1, "CK_TILE_USE_OCP_FP8": 1}
        flags = ["-x", "hip", "-std=c++20", "-w", "-fuse-cuid=none", f"--offload-arch={arch.name}"]
        # clang searches ROCm's own folder after /usr/include, which may hold another HIP.
        flags += ["-isystem", str(self.include)]
        if self.rocm:
            flags += [f"--rocm-path={self.rocm}", "-isystem", str(self.rocm / "include")]
        return *flags, *(f"-D{name}={value}" for name, value in macros.items())

    def run(self, text: str, *flags: str) -> tuple[bytes | None, str]:
        """The output, which is None after a failure, and the compiler's messages."""
        with tempfile.TemporaryDirectory(prefix="cktune-") as folder:
            Path(folder, "instance.hip").write_text(text, encoding="utf-8")
            (output := Path(folder, "output")).touch()
            answer = _run(self.clang, *flags, "instance.hip", "-o", "output", folder=folder)
            return None if answer.returncode else output.read_bytes(), answer.stderr


@dataclass(frozen=True)
class InstanceCompiler:
    """Gives an instance's kernels for the GPU, and its planner for the host."""

    toolchain: Toolchain
    arch: str

    @property
    def version(self) -> str:
        return self.toolchain.version

    @property
    def flags(self) -> tuple[str, ...]:
        common = self.toolchain.flags(self.arch)
        return *common, *self.toolchain.tuning_flags, *_DEVICE_PASS, *_HOST_PASS

    def compile(self, text: str) -> CodeObject:
        binary = self._compile_pass(text, *self.toolchain.tuning_flags, *_DEVICE_PASS)
        planner = self._compile_pass(text, *_HOST_PASS)
        return CodeObject(binary, read_resources(binary, GEMM_ENTRY), planner=planner)

    def _compile_pass(self, text: str, *flags: str) -> bytes:
        output, log = self.toolchain.run(text, *self.toolchain.flags(self.arch), *flags)
        if output is None:
            raise CompileError(first_error(log))
        return output


@cache
def find_toolchain() -> Toolchain:
    """Raises DeviceError, which says what to install or set."""
    installations = _rocm_installations()
    include = _find_headers(installations)
    clang = _find_clang(installations)
    answer = _run(clang, "--version")
    if answer.returncode or not answer.stdout:
        raise DeviceError(f"{clang} does not run. Install it again, or set HIP_CLANG_PATH.")
    # ROCm 7.0 and 7.1 both have "20.0.0git". Only the brackets after it tell them apart.
    version = re.sub(r"\w+://\S+ ", "", answer.stdout.splitlines()[0])
    wanted = _TUNING_FLAGS + (_AMD_CLANG_FLAGS if version.startswith("AMD") else ())
    known = tuple(word for flag in wanted if _knows(clang, flag) for word in flag)
    with_hip = next((each for each in installations if (each / "include/hip").is_dir()), None)
    return Toolchain(clang, version, with_hip, include, _digest(include / "ck_tile"), known)


def _rocm_installations() -> list[Path]:
    """The one that is named. Otherwise ROCm's Python packages, hipcc's own, and /opt/rocm."""
    if named := rocm.named_folder():
        return [named.absolute()]
    found: list[Path] = []
    for name in ("_rocm_sdk_devel", "_rocm_sdk_core"):
        if package := importlib.util.find_spec(name):
            found += map(Path, package.submodule_search_locations or ())
    if hipcc := shutil.which("hipcc"):
        found.append(Path(hipcc).resolve().parent.parent)
    found.append(rocm.SYSTEM_ROCM)
    # A distribution's hipcc may be in /usr, beside a complete installation elsewhere.
    return sorted(found, key=lambda folder: not (folder / "include" / _MAIN_HEADER).is_file())


def _find_headers(installations: list[Path]) -> Path:
    if named := os.environ.get("CK_DIR"):
        checkout = Path(named).absolute()
        folders = [checkout / "include", checkout / "projects/composablekernel/include", checkout]
        complaint = f"CK_DIR is {named}, which has no include/{_MAIN_HEADER}."
    else:
        folders = [folder / "include" for folder in installations]
        complaint = f"CK Tile's headers are not in {' or '.join(map(str, folders))}."
    for folder in folders:
        if (folder / _MAIN_HEADER).is_file():
            return folder
    raise DeviceError(f"{complaint} {_GET_HEADERS}")


def _find_clang(installations: list[Path]) -> Path:
    if named := os.environ.get("HIP_CLANG_PATH"):
        folders = [Path(named).absolute()]
    else:
        folders = [each / part for each in installations for part in ("llvm/bin", "lib/llvm/bin")]
    if found := shutil.which("clang++", path=os.pathsep.join(map(str, folders))):
        return Path(found)
    raise DeviceError(
        f"clang++, which compiles CK's instances, is not in {' or '.join(map(str, folders))}. "
        "Install ROCm's HIP SDK, or set HIP_CLANG_PATH to the folder that holds it."
    )


def _knows(clang: Path, flag: tuple[str, ...]) -> bool:
    return _run(clang, *flag, "-fsyntax-only", "-x", "c++", os.devnull).returncode == 0


def _digest(folder: Path) -> str:
    """CK Tile states no version of its own, and a checkout may have been edited."""
    digest = hashlib.sha256()
    try:
        for path in sorted(folder.rglob("*.[hi]*")):
            digest.update(path.read_bytes())
    except OSError as error:
        raise DeviceError(f"CK Tile's headers cannot be read: {error}.") from None
    return digest.hexdigest()[:12]


def _run(clang: Path, *words: str, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [clang, *words], cwd=folder, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise DeviceError(f"{clang} does not run: {error.strerror}.") from None
