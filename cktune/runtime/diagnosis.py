"""What this machine has of the things that cktune can use."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from cktune.errors import CktuneError, DeviceError
from cktune.files import check_writable, writing
from cktune.model.arch import Backend, architecture
from cktune.model.source import Source
from cktune.runtime import cache
from cktune.runtime.compilers import compiler_for
from cktune.runtime.device import Device
from cktune.runtime.discovery import gpu_present, open_device, resolve_arch
from cktune.runtime.vendor import vendor_for


class Finding(NamedTuple):
    name: str
    ok: bool
    detail: str


def diagnose() -> tuple[list[Finding], bool]:
    """The findings, and whether the device that `auto` takes can run kernels."""
    findings = [_attempt("cpu", lambda: _describe(open_device("cpu")))]
    for backend in (Backend.CUDA, Backend.HIP):
        findings += _gpus(backend)
    host = _attempt("C++ compiler", _host_compiler)
    nvrtc = _attempt("NVRTC", lambda: compiler_for("sm90").version)
    best = open_device()
    findings += [
        host,
        nvrtc,
        _attempt("vendor baseline", lambda: _vendor(best)),
        _attempt("kernel cache", _cache),
    ]
    usable = host.ok if best.backend is Backend.CPU else nvrtc.ok
    return [*findings, Finding("--device auto", usable, best.spec)], usable


def _attempt(name: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, probe())
    except CktuneError as error:
        return Finding(name, False, str(error))


def _describe(device: Device) -> str:
    return f"{device.model}, {device.driver}"


def _gpus(backend: Backend) -> list[Finding]:
    if not gpu_present(backend):
        return [Finding(backend, False, "No such GPU, or no driver for it.")]
    names = (f"{backend}:{index}" for index in itertools.count())
    attempts = (_attempt(name, lambda name=name: _describe(open_device(name))) for name in names)  # type: ignore[misc]
    first = next(attempts)
    return [first, *itertools.takewhile(lambda finding: finding.ok, attempts)]


def _host_compiler() -> str:
    """An old compiler runs, but lacks the vector built-ins."""
    arch = resolve_arch("cpu")
    compiler = compiler_for(arch)
    try:
        compiler.compile(
            Source.assemble(
                "cpu/vectors.h", arch, {"kLanes": architecture(arch).vector_bytes // 4}
            ).text
        )
    except CktuneError as error:
        raise DeviceError(
            f"{compiler.version} fails ({error}). Install g++ 12 or clang++ 15 or later."
        ) from None
    return compiler.version


def _vendor(device: Device) -> str:
    if vendor := vendor_for(device):
        return vendor.label
    raise DeviceError("Optional. Install a build of PyTorch for this GPU to be timed beside it.")


def _cache() -> str:
    folder = cache.cache_folder()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    check_writable(folder / "probe")
    return str(folder)
