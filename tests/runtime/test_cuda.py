"""The CUDA layer, through the real bindings, against a stand-in driver."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.amd import unavailable
from tests.own_kernels import need_toolchain
from tests.support import ROOT, python

_CUDA_12 = Path(sys.prefix, "cuda-12")
"""The bindings and the NVRTC that PyTorch's CUDA 12.8 build brings."""

_LAUNCHES = """
import threading
import numpy as np
from cktune import *
registry = Registry()
registry.register_kernel(Kernel(KernelKeyBuilder().tile(128, 256, 64).cluster(2, 2).build("sm90")))
dispatcher, problem = Dispatcher(registry), Problem(4096, 8192, 64)
assert dispatcher.run(1 << 30, 2 << 30, 3 << 30, problem) == 0.25
thread = threading.Thread(target=dispatcher.launch, args=(4 << 30, 5 << 30, 6 << 30, problem, 77))
thread.start(), thread.join()
assert list(GpuBuffer.from_host(np.arange(3), "cuda").copy_to_host(np.empty(3, int))) == [0, 1, 2]
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    pytest.importorskip("cuda.bindings", reason="needs the nvidia extra")
    folder, source = (
        tmp_path_factory.mktemp("driver"),
        Path(__file__).with_name("stand_in_cuda.cpp"),
    )
    subprocess.run(
        ["c++", "-std=c++17", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True
    )
    return {"LD_LIBRARY_PATH": str(folder), "STAND_IN_DRIVER_VERSION": "13000"}


def test_each_launch_carries_its_own_addresses_and_stream(driver):
    done = python("-c", _LAUNCHES, **driver)
    assert done.code == 0, done.err
    first, second = map(json.loads, done.out.splitlines())
    # Thirty clusters of four fit, and both the cluster and dependent-launch attributes are set.
    assert (first["grid"], first["attribute4"], first["attribute6"]) == (120, 4, 1)
    assert (first["map0"], first["map1"]) == ([1 << 30, 64, 4096], [2 << 30, 64, 8192])
    assert (second["map0"][0], second["map2"][0], second["output"]) == (4 << 30, 6 << 30, 6 << 30)
    assert (first["stream"], second["stream"]) == (0, 77)


def test_cuda_12_runs_on_its_own_driver_though_nvrtc_13_is_installed_too(driver):
    if not _CUDA_12.exists():
        unavailable(f"needs CUDA 12's packages, which .ci/run installs in {_CUDA_12}")
    older = {"PYTHONPATH": f"{ROOT}{os.pathsep}{_CUDA_12}", "STAND_IN_DRIVER_VERSION": "12040"}
    script = f"""{_LAUNCHES}
from cktune.compile.compilers import compiler_for
print(compiler_for("sm90").version)"""
    done = python("-c", script, **driver | older)
    assert done.code == 0, done.err
    first, _, compiler = done.out.splitlines()
    assert (json.loads(first)["grid"], compiler) == (120, "NVRTC 12.8")


def test_a_captured_dependent_launch_starts_once_its_predecessor_has_begun(driver):
    script = f"{_LAUNCHES}dispatcher.launch(1 << 30, 2 << 30, 3 << 30, problem, 99)"
    done = python("-c", script, **driver)
    assert done.code == 0, done.err
    *launches, edge = map(json.loads, done.out.splitlines())
    assert [launch["stream"] for launch in launches] == [0, 77, 99]
    assert edge == {"port": 2, "type": 1}


def test_an_im2col_map_reaches_the_driver_whole(driver):
    script = """from dataclasses import replace
import pytest
from cktune import *
from cktune.compile import cache
from cktune.model.plan import Launch, Pointer, TensorMap
from cktune.model.source import Source
from cktune.runtime.discovery import open_device
text = 'struct Map { alignas(64) char x[128]; }; extern "C" __global__ void f(int*, Map) {}'
device, code = open_device("cuda"), cache.compiled(Source(text, "sm90"))
recipe = TensorMap(1, 2, (64, 9, 8, 3), (128, 1152, 9216), (64, 96), 128, offset=32,
                   corners=((-1, -2), (-3, 4)), steps=(1, 2, 3, 1))
device.bind(code, Launch("f", 1, 32, (Pointer(0, offset=8), recipe)))([256, 512], 0)
with pytest.raises(DeviceError, match="must suit its rank"):
    device.bind(code, Launch("f", 1, 32, (Pointer(0), replace(recipe, steps=(1,)))))"""
    pointer, tensor_map = map(
        bytes.fromhex, python("-c", script, **driver).json["arguments"].split()
    )
    assert struct.unpack("Q", pointer) == (264,)
    assert struct.unpack("10Q", tensor_map[:80]) == (544, 64, 9, 8, 3, 0, 128, 1152, 9216, 0)
    assert struct.unpack("11h", tensor_map[80:102]) == (64, 96, 0, 0, 0, -1, -2, 0, -3, 4, 0)
    # The steps, the rank, 16-bit elements, the swizzle, the promotion, and that it is im2col.
    assert tuple(tensor_map[102:114]) == (1, 2, 3, 1, 0, 4, 1, 0, 3, 3, 0, 1)


@pytest.mark.parametrize("command", [("bench", "64x64x64", "--no-vendor"), ("doctor",)])
def test_a_gpu_needs_a_host_compiler_too(driver, command):
    done = python("-m", "cktune", *command, "--device", "cuda", **driver, PATH="", CXX="")
    assert (done.code, "apt install g++" in " ".join((done.out + done.err).split())) == (3, True)


def test_a_forked_child_is_refused_the_gpu_before_it_calls_the_driver(driver):
    script = f"""{_LAUNCHES}
import os, sys, pytest
sys.stdout.flush()
if os.fork() == 0:
    for call in (dispatcher.launch, dispatcher.run, dispatcher.validate):
        with pytest.raises(DeviceError, match="forked.*spawn"):
            call(1 << 30, 2 << 30, 3 << 30, problem)
    with pytest.raises(DeviceError, match="forked"):
        GpuBuffer(8, "cuda")
    os._exit(0)
assert os.wait()[1] == 0
dispatcher.launch(1 << 30, 2 << 30, 3 << 30, problem)"""
    done = python("-c", script, **driver)
    assert done.code == 0, done.err


def test_a_captured_launch_gets_the_workspace_of_its_graph(driver):
    script = """import ctypes
from cktune.runtime.discovery import open_device
from cktune.runtime.workspaces import Workspaces
workspaces, capturing_stream = Workspaces(open_device("cuda")), 99
first, again = (workspaces.reserve(size, capturing_stream) for size in (1000, 500))
ctypes.c_uint64.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_capture_id").value += 1
assert first == again != workspaces.reserve(1000, capturing_stream)"""
    done = python("-c", script, **driver)
    assert done.code == 0, done.err


def test_a_users_kernel_is_found_by_its_mangled_name_and_gets_its_own_grid(driver):
    need_toolchain("sm90")
    script = f"""from cktune import *
Registry.default().register_set("{ROOT}/examples/tiled_gemm.toml", "sm90")
problem = Problem(100, 40, 8)
kernel = next(kernel for kernel in Registry.default() if kernel.supports(problem))
kernel.run(1 << 30, 2 << 30, 3 << 30, problem)"""
    launch = python("-c", script, **driver).json
    assert (launch["grid"], launch["threads"], launch["rows"]) == (3, 16, [7, 16])
    assert launch["function"].startswith("_Z10tiled_gemmILi16EE")


@pytest.mark.parametrize(
    ("device", "version", "message"),
    [("cuda:0", "12040", "Install version 580"), ("cuda:3", "13000", "sees 1 NVIDIA GPU")],
)
def test_an_old_driver_or_an_absent_card_exits_3(driver, device, version, message):
    done = python(
        "-m",
        "cktune",
        "bench",
        "8x8x8",
        "--device",
        device,
        **driver | {"STAND_IN_DRIVER_VERSION": version},
    )
    assert (done.code, message in done.err) == (3, True), done.err
