"""What this machine has of the things that cktune can use."""

import functools
import platform
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cktune.compile import cache
from cktune.compile.compilers import compiler_for
from cktune.compile.toolchains import toolchain_for
from cktune.errors import CktuneError, DeviceError
from cktune.files import check_writable, writing
from cktune.model.arch import Backend, architecture
from cktune.model.source import Source
from cktune.providers.provider import Provider
from cktune.providers.registry import providers, why_unusable
from cktune.runtime import launcher
from cktune.runtime.discovery import gpu_count, gpu_present, open_device, resolve_arch


class Diagnostic(NamedTuple):
    name: str
    ok: bool
    detail: str


def diagnose(spec: str) -> list[Diagnostic]:
    """The last finding says whether the named device can run kernels."""
    return [
        Diagnostic("Python", True, f"{platform.python_version()} on {platform.machine()}"),
        _attempt("cpu", partial(_describe, "cpu")),
        *_gpus(Backend.HIP),
        *_gpus(Backend.CUDA),
        _attempt("C++ compiler", _host_compiler),
        _attempt("AMD compiler", lambda: compiler_for("gfx942").version),
        _attempt("NVIDIA compiler", lambda: compiler_for("sm90").version),
        _attempt("compiler of your HIP", lambda: toolchain_for("gfx942").version),
        _attempt("compiler of your CUDA", lambda: toolchain_for("sm90").version),
        *(
            _attempt(_title(provider), partial(_provider, provider, spec))
            for provider in providers()
            if not provider.in_kernel_sets
        ),
        _attempt("kernel cache", _cache),
        _attempt(f"--device {spec}", partial(_usable, spec), DeviceError),
    ]


def _attempt(
    name: str, probe: Callable[[], str], expected: type[CktuneError] = CktuneError
) -> Diagnostic:
    try:
        return Diagnostic(name, True, probe())
    except expected as error:
        return Diagnostic(name, False, str(error))


def _describe(spec: str) -> str:
    device = open_device(spec)
    return f"{device.model}, {device.driver}"


def _gpus(backend: Backend) -> list[Diagnostic]:
    if not gpu_present(backend):
        return [Diagnostic(backend, False, "No such GPU, or no driver for it.")]
    try:
        count = gpu_count(backend)
    except (ImportError, DeviceError):
        count = 0
    # With none, opening the first says why.
    names = [f"{backend}:{index}" for index in range(max(count, 1))]
    return [_attempt(name, partial(_describe, name)) for name in names]


@functools.cache
def _host_compiler() -> str:
    """An old compiler runs, but lacks the vector built-ins."""
    arch = resolve_arch("cpu")
    compiler, lanes = compiler_for(arch), architecture(arch).vector_bytes // 4
    try:
        compiler.compile(Source.assemble("cpu/vectors.h", arch, {"kLanes": lanes}).text)
    except CktuneError as error:
        raise DeviceError(
            f"{compiler.version} fails ({error}). Install g++ 12 or clang++ 15 or later."
        ) from None
    return compiler.version


def _title(provider: Provider) -> str:
    return "vendor baseline" if provider.origin.is_baseline else f"provider {provider.name}"


def _provider(provider: Provider, spec: str) -> str:
    device = open_device(spec)
    if reason := why_unusable(provider, device):
        raise DeviceError(f"Optional. {reason}")
    versions = provider.versions(device)
    return ", ".join(f"{name} {version}" for name, version in versions.items()) or "available"


def _cache() -> str:
    folder = cache.cache_folder()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    check_writable(folder / "probe")
    return str(folder)


def _usable(spec: str) -> str:
    device = open_device(spec)
    if device.backend is Backend.CPU:
        _host_compiler()
    launcher.native()
    return f"{device.spec}, {_describe(spec)}, {compiler_for(device.target).version}"
