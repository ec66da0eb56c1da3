"""Each way of installing ROCm, laid out with stand-in libraries under the real names."""

import os
import shutil
import subprocess

import pytest

from cktune import Kernel, Problem, fp16_rcr, rocm
from cktune.model.arch import Backend
from cktune.runtime import discovery
from tests.amd import INSTALL_ROCM, ROCM, amd_compilers, unavailable
from tests.providers import hipblaslt_stand_in
from tests.runtime import hip_stand_in
from tests.support import ROOT, python

_ARCH, _SIZES = "gfx90a", (70, 45, 83)
_SONAME = "libamdhip64.so.7"

# What each kind of machine has, and the folder whose runtime must be the only one loaded.
_MACHINES = {
    "wheel": (["wheel"], "site/torch/lib"),
    "system": (["system"], "opt/rocm/lib"),
    "wheel and system": (["wheel", "system"], "site/torch/lib"),
    "pip and system": (["pip", "system"], "site/_rocm_sdk_core/lib"),
}

_TORCH = """
import ctypes, pathlib, types
{preload}
ctypes.CDLL(str(pathlib.Path(__file__).parent / "lib/libtorch_hip.so"))
__version__ = "2.11.0+rocm"
version = types.SimpleNamespace(hip="7.2")
cuda = types.SimpleNamespace(is_available=lambda: False)
"""

_ROCM_SDK = """
import pathlib
def find_libraries(*names):
    site = pathlib.Path(__file__).parent
    return [min(site.glob(f"_rocm_sdk_*/lib/lib{name}.so*")) for name in names]
"""

_USE_CKTUNE = """
from cktune import Problem, rocm
from cktune.providers.registry import provider_named
from cktune.runtime.discovery import open_device
device = open_device("hip:0")
assert provider_named("hipblaslt").default_call(Problem(8, 8, 8), device)
assert device.capture_in_progress(device.create_stream()) is None  # Through the native launcher.
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The stand-ins, and twins of the kernels that `bench` runs."""
    amd_compilers(_ARCH)
    folder = hip_stand_in.build(tmp_path_factory.mktemp("built"), f"-Wl,-soname,{_SONAME}")
    hipblaslt_stand_in.build(folder, on_hip_runtime=True)
    hip_stand_in.add_emulated_twins(folder, Problem(*_SIZES), _ARCH, _kernel().source())
    return folder


def _kernel():
    return Kernel(fp16_rcr(64, 64, 32, _ARCH))


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _install_torch(site, runtime_name, search_path, preload=""):
    """Its library asks the dynamic loader for the runtime by that name, as the real one does."""
    (folder := site / "torch/lib").mkdir(parents=True, exist_ok=True)
    (site / "torch/__init__.py").write_text(_TORCH.format(preload=preload))
    link = ["c++", "-shared", "-nostdlib", "-x", "c++", os.devnull, "-x", "none"]
    subprocess.run([*link, f"-Wl,-soname,{runtime_name}", "-o", site / "stub.so"], check=True)
    needs = ["-Wl,--no-as-needed", site / "stub.so", f"-Wl,-rpath,{search_path}"]
    subprocess.run([*link, *needs, "-o", folder / "libtorch_hip.so"], check=True)


def _lay_out(root, built, parts):
    """Returns the environment of a user who has set nothing."""
    runtime, hipblaslt = built / "lib/libamdhip64.so", built / "lib/libhipblaslt.so"
    site, system = root / "site", root / "opt/rocm"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        f"import pathlib, cktune.rocm\ncktune.rocm.SYSTEM_ROCM = pathlib.Path({str(system)!r})\n"
    )
    if "system" in parts:
        _copy(runtime, system / "lib" / f"{_SONAME}.2.70200")
        for name in (_SONAME, "libamdhip64.so"):
            (system / "lib" / name).symlink_to(f"{_SONAME}.2.70200")
        _copy(hipblaslt, system / "lib/libhipblaslt.so")
    if "wheel" in parts:  # The files lose their versions, and keep their sonames.
        _copy(runtime, site / "torch/lib/libamdhip64.so")
        _copy(hipblaslt, site / "torch/lib/libhipblaslt.so")
        _install_torch(site, "libamdhip64.so", "$ORIGIN")
    elif "pip" in parts:  # Only the sonames are files.
        _copy(runtime, site / "_rocm_sdk_core/lib" / _SONAME)
        _copy(hipblaslt, site / "_rocm_sdk_libraries_gfx90a/lib/libhipblaslt.so.1")
        (site / "rocm_sdk.py").write_text(_ROCM_SDK)
        preload = "import rocm_sdk; ctypes.CDLL(str(rocm_sdk.find_libraries('amdhip64')[0]))"
        _install_torch(site, _SONAME, "$ORIGIN", preload)
    else:
        _install_torch(site, _SONAME, system / "lib")
    return {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{site}",
        **dict.fromkeys(("ROCM_PATH", "ROCM_HOME", "LD_LIBRARY_PATH"), ""),
        "STAND_IN_TWINS": str(built),
        "STAND_IN_ARCH": _ARCH,
    }


def _add_hiprtc(folder, is_wheel):
    """The real one, with what it needs. A wheel has it and its compiler under bare names only."""
    if not (ROCM / "lib/libhiprtc.so").exists():
        unavailable(f"needs hiprtc: {INSTALL_ROCM}")
    for library in (ROCM / "lib").glob("*.so*"):
        is_versioned = library.name.startswith(("libhiprtc.so.", "libamd_comgr.so."))
        if not (library.name.startswith("libamdhip64") or (is_wheel and is_versioned)):
            (folder / library.name).symlink_to(library)


@pytest.mark.parametrize("machine", _MACHINES)
@pytest.mark.parametrize("torch_first", [True, False], ids=["torch first", "cktune first"])
def test_one_runtime_is_loaded(built, tmp_path, machine, torch_first):
    parts, folder = _MACHINES[machine]
    steps = ["import torch", _USE_CKTUNE] if torch_first else [_USE_CKTUNE, "import torch"]
    script = "\n".join([*steps, "print(*rocm.loaded_runtimes(), sep='\\n')"])
    done = python("-c", script, **_lay_out(tmp_path, built, parts))
    assert done.code == 0, done.err
    (loaded,) = done.out.splitlines()
    assert loaded.startswith(f"{tmp_path / folder}/")


@pytest.mark.parametrize("machine", _MACHINES)
def test_bench_compiles_and_times_a_kernel_beside_the_baseline(built, tmp_path, machine):
    parts, folder = _MACHINES[machine]
    environment = _lay_out(tmp_path, built, parts)
    _add_hiprtc(tmp_path / folder, "wheel" in parts)
    shape, kernel_id = "x".join(map(str, _SIZES)), _kernel().id
    command = "bench", shape, "--device=hip", "--kernel", kernel_id, "--json"
    done = python("-m", "cktune", *command, "--provider=cktune", "--provider=vendor", **environment)
    assert done.code == 0, done.err + done.out
    statuses = {row["kernel"]: row["status"] for row in done.json["results"]}
    assert statuses == {kernel_id: "ok", "vendor": "ok"}


def test_a_wheel_outranks_rocm_path_and_borrows_no_library_from_it(built, tmp_path):
    environment = _lay_out(tmp_path, built, ["wheel", "system"])
    (tmp_path / "site/torch/lib/libhipblaslt.so").unlink()
    script = """from cktune import rocm
print(rocm.library_path("amdhip64").parent.parent.name, rocm.library_path("hipblaslt"))"""
    done = python("-c", script, **environment | {"ROCM_PATH": str(tmp_path / "opt/rocm")})
    assert done.out.split() == ["torch", "None"], done.err


def test_a_second_runtime_that_another_library_loaded_is_refused_with_the_fix(built, tmp_path):
    environment = _lay_out(tmp_path, built, ["wheel", "system"])
    script = f"""import ctypes
ctypes.CDLL({str(tmp_path / "opt/rocm/lib" / _SONAME)!r})
{_USE_CKTUNE}
print("fine")
import torch
rocm.check_one_runtime()"""
    done = python("-c", script, **environment)
    assert (done.out, "Import torch before any other" in done.err) == ("fine\n", True), done.err


def test_on_wsl2_the_installed_runtime_says_whose_gpu_it_is(tmp_path, monkeypatch):
    monkeypatch.setitem(discovery._DRIVER_FILES, Backend.HIP, tmp_path / "kfd")
    monkeypatch.setattr(discovery, "_WSL_DRIVER_FILE", tmp_path / "dxg")
    monkeypatch.setattr(rocm, "library_path", lambda name: tmp_path / _SONAME)
    assert not discovery.gpu_present(Backend.HIP)
    (tmp_path / "dxg").touch()
    assert discovery.gpu_present(Backend.HIP)
    monkeypatch.setattr(rocm, "library_path", lambda name: None)
    assert not discovery.gpu_present(Backend.HIP)
