"""The HIP layer, through the real bindings, against a stand-in runtime that runs kernels."""

import importlib.util
import json
import os

import pytest

from cktune import Kernel, Problem, fp16_rcr
from cktune.compile.compilers import compiler_for
from cktune.model.arch import Backend
from cktune.model.source import Source
from cktune.runtime.discovery import gpu_present, resolve_arch
from tests.amd import INSTALL_ROCM, ROCM, amd_compilers, unavailable
from tests.providers import hipblaslt_stand_in
from tests.runtime import hip_stand_in
from tests.support import ROOT, python

# Only its signature and its LDS matter: padding falls after `small` and after `scale`.
_ECHO = """
extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 256)))
void echo(int small, long long* out, float scale, long long large, int last) {
  volatile __attribute__((shared)) char staged[30000];
  *out = staged[small];
}
"""

_ECHO_TWIN = """
struct Launch { long long blocks, threads; };
extern "C" __attribute__((visibility("default")))
const char* cktune_echo(void* const* arguments, const Launch* launch) {
  long long* out = *static_cast<long long**>(arguments[1]);
  out[0] += *static_cast<int*>(arguments[0]);
  out[1] = *static_cast<float*>(arguments[2]);
  out[2] = *static_cast<long long*>(arguments[3]);
  out[3] = *static_cast<int*>(arguments[4]);
  out[4] = launch->blocks;
  out[5] = launch->threads;
  return nullptr;
}
"""

_PRELUDE = f"""
from dataclasses import replace
import numpy as np
import pytest
from hip import hip
from cktune import *
from cktune.model.plan import Launch, Pointer, float32, int32, int64
from cktune.model.source import CodeObject, Source
from cktune.compile import cache
from cktune.runtime.hip import HipDevice

device = HipDevice(1)
stream = device.create_stream()
code = cache.compiled(Source({_ECHO!r}, "gfx942"))
echo = Launch("echo", 100, 128, (int32(5), Pointer(0), float32(7), int64(1 << 40), int32(-3)))

def zeros():
    return GpuBuffer.from_host(np.zeros(6, np.int64), device)

def read(buffer):
    return buffer.copy_to_host(np.empty(6, np.int64), stream).tolist()
"""

_LAUNCHES = """
first, second, copied = zeros(), zeros(), zeros()
call = device.bind(code, echo)
call([first.address], stream)
assert read(first) == [5, 7, 1 << 40, -3, 100, 128]

graph = device.capture(stream, lambda: [call([b.address], stream) for b in (first, second)])
assert read(second)[0] == 0
timer = GpuTimer(device)
timer.start(stream), graph.launch(stream), graph.launch(stream), timer.stop()
assert timer.elapsed_ms() > 0
graph.destroy()
assert (read(first)[0], read(second)[0]) == (15, 10)

device.copy(copied.address, second.address, 48, stream)
device.fill(copied.address, 255, 8, stream)
assert read(copied)[:2] == [-1, 7]

# The kernel's LDS lets two blocks share each of the four compute units.
for blocks, per_unit, launched in [(100, 1, 4), (100, 5, 8), (3, 5, 3)]:
    persistent = replace(echo, blocks=blocks, blocks_per_unit=per_unit)
    device.bind(code, persistent)([first.address], stream)
    assert read(first)[4] == launched

assert hip.hipGetDevice()[1] == 0
hip.hipSetDevice(1)
call([second.address], stream)
assert (read(second)[0], hip.hipGetDevice()[1], hip.hipGetLastError()[0]) == (15, 1, 0)
"""

_MISUSE = """
out, room = zeros(), device.available_bytes()
for size in (room + 1, 1 << 63, 1 << 70):
    with pytest.raises(InputError, match="hip:1 has no room"):
        device.allocate(size)
assert hip.hipGetLastError()[0] == 0
with GpuBuffer(1000, device):
    assert device.available_bytes() == room - 1000
assert device.available_bytes() == room

def launch(**changes):
    device.bind(code, replace(echo, **changes))([out.address], stream)

for error, misuse in [
    ("InvalidImage: the stand-in refused", lambda: device.bind(CodeObject(b"junk"), echo)),
    ("NotFound", lambda: launch(entry="absent")),
    ("InvalidValue", lambda: launch(arguments=echo.arguments[:-1])),
    ("LaunchFailure", lambda: launch(threads=512)),
    ("InvalidValue", lambda: device.fill(out.address, 0, 49, stream)),
    ("InvalidHandle", lambda: device.synchronize(12345)),
    ("StreamCaptureUnsupported", lambda: device.capture(stream, zeros)),
    ("StreamCaptureUnsupported", lambda: device.capture(stream, lambda: read(out))),
]:
    with pytest.raises(DeviceError, match="hipError" + error):
        misuse()
    assert (hip.hipGetDevice()[1], hip.hipGetLastError()[0]) == (0, 0)
device.capture(stream, launch).launch(stream)
assert read(out)[0] == 5
"""

# The launch reports which workspace it was given, where a kernel would use it.
_GRAPH_WORKSPACES = """
from cktune.runtime.executable import Executable, PreparedCall
from cktune.runtime.workspaces import Workspaces
given = []
executable = Executable([lambda addresses, stream: given.append(addresses[3])], 1000)
call = PreparedCall(Problem(8, 8, 8), device, lambda alignments: executable, Workspaces(device))
call.prepare(stream)

def launch():
    call.launch((1 << 30, 2 << 30, 3 << 30), stream)

def capture():
    graph = device.capture(stream, lambda: (launch(), launch()))
    assert given[-2] == given[-1]
    return graph, given[-1]

(first, of_first), (second, of_second) = capture(), capture()
launch()
assert len({of_first, of_second, given[-1]}) == 3

room = device.available_bytes()
for _ in range(20):
    first.destroy()
    first, workspace = capture()
    assert workspace == of_first
assert device.available_bytes() == room

# The garbage collector may free another dispatcher's workspace at any time.
first.destroy()
garbage = [zeros()]
device.capture(stream, lambda: (launch(), garbage.clear(), launch())).destroy()
assert device.available_bytes() == room

# The thread's capture mode is as strict as it was.
with pytest.raises(DeviceError, match="StreamCaptureUnsupported"):
    device.capture(stream, zeros)
"""

_DESCRIPTION = """
import json
from cktune.model.types import DataType
from cktune.runtime.discovery import open_device
device = open_device("hip:0")
facts = device.target, str(device.model), device.driver, device.reported_cache_bytes
print(json.dumps([*facts, *device.roofline(DataType.FP16)]))
"""

_DISPATCH = """
import sys
import numpy as np
from cktune import Dispatcher, GpuBuffer, Problem
from tests.support import operands, product
problem = Problem(*map(int, sys.argv[2].split("x")))
a, b, c = operands(problem)
buffers = [GpuBuffer.from_host(stored, "hip:0") for stored in (a, b.T, c)]
assert Dispatcher.from_ranking(sys.argv[1], device="hip:0").run(*buffers, problem) > 0
np.testing.assert_array_equal(buffers[2].copy_to_host(np.empty_like(c)), product(problem, a, b, c))
"""

# On gfx942 fp8 is FNUZ. The stand-in ends the process if a handle is made during a capture, and
# refuses a handle that two streams share.
_HIPBLASLT = """
import sys
from pathlib import Path
import numpy as np
from cktune import Dispatcher, GpuBuffer, Problem, Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.model.records import METHOD
from cktune.runtime.discovery import open_device
from tests.providers.hipblaslt_stand_in import SPLIT, VERSIONS
from tests.support import operands, product, scales_for
device, problem = open_device("hip:1"), Problem(5, 9, 40, "fp8", scale="row")
entry = RankingEntry("fp8", problem, METHOD, {SPLIT: 1.0}, versions={"hipblaslt": VERSIONS})
Path(sys.argv[1]).write_text(Ranking(device.model, [entry]).text())
dispatcher = Dispatcher.from_ranking(sys.argv[1], device="hip:1")
assert dispatcher.select_kernel(problem).id == SPLIT
(a, b, c), scales = operands(problem, arch="gfx942"), scales_for(problem)
expected = product(problem, a, b, c, scales).astype(c.dtype)
*inputs, scale_a, scale_b = (GpuBuffer.from_host(x, device) for x in (a, b.T, *scales))

for is_captured in (False, False, True):
    stream, out = device.create_stream(), GpuBuffer.from_host(c, device)
    launch = lambda: dispatcher.launch(*inputs, out, problem, stream, scales=(scale_a, scale_b))
    device.capture(stream, launch).launch(stream) if is_captured else launch()
    np.testing.assert_array_equal(out.copy_to_host(np.empty_like(c), stream), expected)
assert "torch" not in sys.modules
"""

_TIMED_ARCH = "gfx90a"  # Timing rotates through three caches: 24 MB here, and 768 MB on gfx942.
_RAGGED = (70, 45, 83)
_SHAPE = "x".join(map(str, _RAGGED))


@pytest.fixture(scope="module", params=["installed", "version 7"])
def bindings(request):
    """The environment that selects a hip-python, over whatever ROCm is installed."""
    if importlib.util.find_spec("hip") is None:
        unavailable("needs hip-python")
    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(ROCM / "lib")])
    environment = {"LD_LIBRARY_PATH": os.pathsep.join(libraries)}
    if request.param == "installed":
        return environment
    if not (ROCM / "hip-python-7").exists():
        unavailable(f"needs hip-python 7: {INSTALL_ROCM}")
    return environment | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROCM / 'hip-python-7'}"}


@pytest.fixture(scope="module")
def stand_in_folder(tmp_path_factory):
    return hip_stand_in.build(tmp_path_factory.mktemp("rocm"))


@pytest.fixture(scope="module")
def stand_in(bindings, stand_in_folder):
    return bindings | hip_stand_in.environment(stand_in_folder)


@pytest.fixture(scope="module")
def _echo(stand_in_folder):
    amd_compilers("gfx942")
    twin = compiler_for(resolve_arch("cpu")).compile(_ECHO_TWIN)
    hip_stand_in.add_twin(stand_in_folder, Source(_ECHO, "gfx942"), twin)


@pytest.fixture(scope="module")
def kernel(stand_in_folder):
    """A tile kernel, with twins for it and for the kernels that verify and time it."""
    amd_compilers(_TIMED_ARCH)
    kernel = Kernel(fp16_rcr(64, 64, 32, _TIMED_ARCH))
    hip_stand_in.add_emulated_twins(
        stand_in_folder, Problem(*_RAGGED), _TIMED_ARCH, kernel.source()
    )
    return kernel


def _bench(*arguments, device="hip:0", **environment):
    return python("-m", "cktune", "bench", _SHAPE, "--device", device, *arguments, **environment)


def test_bench_ranks_a_kernel_that_the_dispatcher_then_runs(stand_in, kernel, tmp_path):
    ranking, stand_in = tmp_path / "ranking.json", stand_in | {"STAND_IN_ARCH": _TIMED_ARCH}
    done = _bench("--kernel", kernel.id, "--no-vendor", "-o", ranking, "--json", **stand_in)
    assert done.code == 0, done.err + done.out
    assert done.json["device"]["arch"] == _TIMED_ARCH
    assert [(row["kernel"], row["status"]) for row in done.json["results"]] == [(kernel.id, "ok")]
    done = python("-c", _DISPATCH, ranking, _SHAPE, **stand_in)
    assert done.code == 0, done.err


@pytest.mark.usefixtures("_echo")
@pytest.mark.parametrize("script", [_LAUNCHES, _MISUSE], ids=["launches", "misuse"])
def test_a_device_that_is_not_the_current_one(stand_in, script):
    done = python("-c", _PRELUDE + script, **stand_in)
    assert done.code == 0, done.err


@pytest.mark.usefixtures("_echo")
def test_each_graph_has_a_workspace_of_its_own_for_as_long_as_it_lives(stand_in):
    done = python("-c", _PRELUDE + _GRAPH_WORKSPACES, **stand_in)
    assert done.code == 0, done.err


def test_hipblaslt_runs_on_each_stream_and_in_a_graph_or_says_how_to_get_it(
    stand_in, stand_in_folder, tmp_path
):
    def advice():
        command = "list", "--provider=hipblaslt", "--problem", _SHAPE, "--arch=gfx942"
        done = python("-m", "cktune", *command, **stand_in)
        assert done.code == 3, done.err
        return " ".join(done.err.split())

    if "PYTHONPATH" in stand_in:  # Version 7 has no bindings for it.
        assert "'hip-python[libraries]>=10'" in advice()
        return
    assert "Install ROCm's hipblaslt package" in advice()
    hipblaslt_stand_in.build(stand_in_folder, on_hip_runtime=True)
    done = python("-c", _HIPBLASLT, tmp_path / "ranking.json", **stand_in)
    (stand_in_folder / "lib/libhipblaslt.so").unlink()
    assert done.code == 0, done.err


def test_every_card_is_found_and_has_a_bus_address(stand_in):
    script = """from cktune.runtime import discovery
discovery.gpu_present = lambda backend: backend == "hip"
print(*(f"{one.spec} {one.bus_id().count(':')}" for one in discovery.every_device()))"""
    assert python("-c", script, **stand_in).out.split() == ["hip:0", "2", "hip:1", "2"]


def test_an_unsupported_first_gpu_is_passed_over(stand_in):
    script = """from cktune.runtime import discovery
from cktune.tuning import diagnosis
discovery.gpu_present = diagnosis.gpu_present = lambda backend: backend == "hip"
devices = discovery.open_device(), discovery.device_for("gfx942"), *discovery.every_device()
print(*(device.spec for device in devices), *(found.ok for found in diagnosis._gpus("hip")))"""
    done = python(
        "-W", "error::UserWarning", "-c", script, STAND_IN_FIRST_ARCH="gfx1036", **stand_in
    )
    assert done.out.split() == ["hip:1", "hip:1", "hip:1", "False", "True"], done.err


@pytest.mark.parametrize(("reported", "dies"), [("6", 6), ("0", 8)], ids=["told", "not told"])
def test_a_kernel_is_loaded_with_the_dies_of_its_device(stand_in, reported, dies):
    amd_compilers("gfx942")
    script = f"""from types import SimpleNamespace
from hip import hip
from cktune import Kernel, fp16_rcr
from cktune.compile import amd_dies, cache
from cktune.runtime.hip import HipDevice
device, code = HipDevice(0), cache.compiled(Kernel(fp16_rcr(64, 64, 32, "gfx942")).source())
device._launcher = SimpleNamespace(bind=lambda loaded, launch: loaded)
assert device.bind(code, None) == amd_dies.with_dies(code, {dies})
assert hip.hipGetLastError()[0] == 0"""
    done = python("-c", script, STAND_IN_DIES=reported, **stand_in)
    assert done.code == 0, done.err


def test_the_device_describes_itself(stand_in):
    done = python("-c", _DESCRIPTION, **stand_in)
    assert done.code == 0, done.err
    *facts, flops, bandwidth = json.loads(done.out)
    model = "Stand-in MI300X (gfx942, 4 compute units)"
    assert facts == ["gfx942", model, "HIP 7.2.53211", 4 << 20]
    # The data sheet's figures for an MI300X, which has 304 compute units.
    assert (flops * 304 / 4, bandwidth) == pytest.approx((1307.4e12, 5.3e12), rel=0.01)


@pytest.mark.parametrize(
    ("device", "settings", "message"),
    [
        ("hip:2", {}, "sees 2 AMD GPU"),
        ("hip:0", {"STAND_IN_ARCH": "gfx803"}, "no kernels for Stand-in MI300X (gfx803"),
        ("hip:0", {"STAND_IN_VERSION": "60140093"}, "6.1 is too old: it replays a graph one"),
    ],
)
def test_an_absent_card_an_unknown_one_or_an_old_runtime_exits_3(
    stand_in, device, settings, message
):
    done = _bench(device=device, **stand_in | settings)
    assert (done.code, message in " ".join(done.err.split())) == (3, True), done.err


def test_a_runtime_that_does_not_load_exits_3(bindings, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamdhip64.so").touch()
    broken = {"ROCM_PATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path / "lib")}
    done = _bench(**bindings | broken)
    assert (done.code, "Install ROCm" in " ".join(done.err.split())) == (3, True), done.err


def test_the_real_runtime_with_no_gpu_exits_3(bindings):
    if gpu_present(Backend.HIP):
        pytest.skip("needs a machine with no AMD GPU")
    if not (ROCM / "lib/libamdhip64.so").exists():
        unavailable(f"needs the HIP runtime: {INSTALL_ROCM}")
    done = _bench("--json", **bindings)
    assert (done.code, "sees no AMD GPU" in " ".join(done.err.split())) == (3, True), done.err
