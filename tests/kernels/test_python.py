"""Python functions as kernels, on the CPU."""

import json
import sys

import numpy as np
import pytest

from cktune import (
    CompileError,
    Dispatcher,
    InputError,
    Kernel,
    KernelSet,
    Problem,
    Ranking,
    Registry,
)
from cktune.compile import python_files
from cktune.errors import CktuneError
from cktune.gate.baseline import Baseline
from cktune.measure import supervisor
from cktune.measure.messages import Contender, Options
from cktune.measure.worker_session import WorkerSession
from cktune.model.plan import ALIGNED
from cktune.model.source import CodeObject
from cktune.runtime import python_program
from cktune.runtime.cpu import CpuDevice, _Replay
from cktune.runtime.discovery import open_device
from tests.own_kernels import write_python_set
from tests.providers.proof import fault_of
from tests.support import CPU, ROOT, assert_computes, cli, cpu_kernel

torch = pytest.importorskip("torch", reason="needs the torch extra")

ID, PROBLEM = "user_product_fp32_rcr", Problem(9, 7, 11, "fp32")
ON_CPU = "9x7x11,dtype=fp32", "--device", "cpu"


def kernel_of(path):
    (key,) = KernelSet.load(path).expand(CPU)
    return Kernel(key)


def contender_of(path):
    kernel = kernel_of(path)
    return Contender.of(kernel, PROBLEM, ALIGNED, CodeObject(kernel.source().text.encode()))


def by_constant(outcome):
    rows = (row for row in outcome.json["results"] if row["provider"] == "user")
    return {row["kernel"].partition("=")[2]: (row["status"], row["reason"]) for row in rows}


def test_a_kernel_that_is_two_percent_off_in_bf16_is_wrong(capsys, tmp_path):
    body = "c.copy_(a.float() @ b.float() * (PERCENT / 100))"
    path = write_python_set(tmp_path, body, dtype="bf16", constants={"PERCENT": [100, 102]})
    outcome = cli(
        capsys, "verify", "64x64x4096,dtype=bf16", "--device=cpu", "--set", path, "--json"
    )
    assert outcome.code == 1
    assert {name: status for name, (status, _) in by_constant(outcome).items()} == {
        "100": "ok",
        "102": "wrong",
    }


def test_each_failure_costs_one_candidate_and_keeps_its_reason(capsys, tmp_path):
    body = """
    if MODE == "raises": raise ValueError("no such tile")
    if MODE == "uncompiled": raise CompilationError("too much shared memory")
    if MODE == "aborts": os.abort()
    if MODE == "hangs" and MODE in called: time.sleep(100)
    if MODE == "slow_start" and MODE not in called: time.sleep(2.5)
    called.add(MODE)
    torch.mm(a, b, out=c)
    """
    top = 'called = set(); CompilationError = type("CompilationError", (Exception,), {})'
    modes = ["raises", "uncompiled", "aborts", "hangs", "slow_start"]
    path = write_python_set(tmp_path, body, top, constants={"MODE": modes})
    outcome = cli(capsys, "verify", *ON_CPU, "--set", path, "--timeout", 2, "--json")
    assert by_constant(outcome) == {
        "raises": ("crashed", "mine.py, line 4: ValueError: no such tile"),
        "uncompiled": (
            "compile_error",
            "mine.py, line 5: CompilationError: too much shared memory",
        ),
        "aborts": ("crashed", "killed by SIGABRT"),
        "hangs": ("timeout", "no answer in 2 s"),
        "slow_start": ("ok", None),
    }


def test_the_first_call_has_its_compile_seconds_too(tmp_path, monkeypatch):
    limits = {}
    monkeypatch.setattr(
        supervisor.Supervisor,
        "_call",
        lambda _, name, *rest, timeout: limits.update({name: timeout}),
    )
    watched = supervisor.Supervisor(Dispatcher(device="cpu")._device, Options(timeout=1))
    watched.load(PROBLEM)
    watched.screen(contender_of(write_python_set(tmp_path, compile_seconds=500)), 0)
    assert limits["add_candidate"] > 500
    assert limits["screen"] == 1


def test_work_that_a_graph_omits_is_wrong(tmp_path, monkeypatch):
    def capture_nothing(device, stream, enqueue):
        enqueue()
        return _Replay(lambda: None)

    session = WorkerSession("cpu")
    session.load(PROBLEM, Options(timed=False))
    session.add_candidate(contender_of(write_python_set(tmp_path)))
    assert session.verify(ID) is None
    monkeypatch.setattr(CpuDevice, "capture", capture_nothing)
    assert session.verify(ID).startswith("it cannot be captured in a graph")


def test_it_is_tuned_and_dispatched_and_an_edit_makes_its_record_stale(capsys, tmp_path):
    path, ranking = write_python_set(tmp_path), tmp_path / "r.json"
    command = "tune", *ON_CPU, "--set", path, "--no-vendor", "-o", ranking, "--json"
    assert cli(capsys, *command).code == 0
    assert list(Ranking.load(ranking).entries[PROBLEM].times_us) == [ID]
    Registry.default().register_set(path, CPU)
    dispatcher = Dispatcher.from_ranking(ranking)
    assert_computes(dispatcher.run, PROBLEM)
    assert dispatcher.select_kernel(PROBLEM).id == ID

    bundle = cli(capsys, "export", ranking, "--format=bundle", "--set", path, "-o", tmp_path / "b")
    assert bundle.code == 0
    assert f"cannot call Python, so it leaves out the ranking's winner {ID}" in bundle.err
    assert ID not in json.loads((tmp_path / "b/bundle.json").read_text())["kernels"]

    write_python_set(tmp_path, "c.zero_()")
    assert "wrong" in cli(capsys, *command).err
    assert PROBLEM not in Ranking.load(ranking).entries


def test_the_digest_follows_the_modules_that_it_imports_and_not_its_folder(tmp_path):
    digests = []
    for place, inner in enumerate(["TILE = 1", "TILE = 1", "TILE = 2"]):
        (folder := tmp_path / str(place)).mkdir()
        (folder / "outer_helper.py").write_text("from inner_helper import TILE")
        (folder / "inner_helper.py").write_text(inner)
        digests.append(contender_of(write_python_set(folder, top="import outer_helper")).digest)
    assert digests[0] == digests[1] != digests[2]


def test_the_digest_follows_an_edit_to_an_editable_install(tmp_path, monkeypatch):
    (package := tmp_path / "src/my_project").mkdir(parents=True)
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(
        python_files, "_distributions", lambda: {"my_project": ["numpy"], "torch": ["torch"]}
    )
    path, digests = write_python_set(tmp_path, top="from my_project import tiles"), set()
    for tile in 16, 32:
        (package / "__init__.py").write_text(f"tiles = {tile}")
        digests.add(contender_of(path).digest)
    assert len(digests) == 2


def test_more_compile_seconds_make_a_timeout_stale(tmp_path):
    short, long = (contender_of(write_python_set(tmp_path, compile_seconds=s)) for s in (1, 900))
    assert short.digest != long.digest


def test_without_pytorch_it_does_not_compile(tmp_path, monkeypatch):
    monkeypatch.setattr(python_program, "why_torch_cannot_use", lambda device: "Install PyTorch.")
    with pytest.raises(CompileError, match="needs PyTorch"):
        assert_computes(kernel_of(write_python_set(tmp_path)).run, PROBLEM)


def test_the_gate_runs_the_baselines_own_text(capsys, tmp_path):
    baseline, top = tmp_path / "baseline.json", "import gated_helper"
    (tmp_path / "gated_helper.py").write_text("")
    path = write_python_set(tmp_path, top=top)
    assert cli(capsys, "gate", "record", *ON_CPU, "--set", path, "-o", baseline).code == 0
    write_python_set(tmp_path, "time.sleep(0.002); torch.mm(a, b, out=c)", top)
    slower = cli(capsys, "gate", "check", baseline, "--device=cpu")
    assert (slower.code, "slower" in slower.out) == (1, True)

    (tmp_path / "gated_helper.py").write_text("CHANGED = True")
    refused = cli(capsys, "gate", "check", baseline, "--device=cpu")
    assert (refused.code, "gated_helper has changed" in refused.err) == (4, True)
    assert Baseline.load(baseline).entries[0].kernel == ID
    assert "gated_helper" not in sys.modules


def test_reading_and_listing_run_none_of_the_file(capsys, tmp_path):
    ran = tmp_path / "ran"
    path = write_python_set(tmp_path, top=f"open({str(ran)!r}, 'w')")
    exported, baseline = tmp_path / "registry.json", tmp_path / "static.json"
    for command in (
        ["list", "--dtype=fp32", "--problem", "8x8x8"],
        ["describe", ID, "--source", "--json"],
        ["select", "8x8x8,dtype=fp32"],
        ["export-json", "-o", exported],
        ["gate", "record", "--static", "-o", baseline],
    ):
        outcome = cli(capsys, *command, "--set", path, "--arch", "gfx942")
        assert outcome.code == 0, outcome
    assert [kernel.id for kernel in Registry.from_json_file(exported)] == [ID]
    assert not ran.exists()
    write_python_set(tmp_path, "def")
    broken = cli(capsys, "gate", "check", baseline)
    assert (broken.code, "line 4" in broken.out) == (1, True)


def test_other_operands_and_scalars_come_by_name(tmp_path):
    body = "c.copy_(torch.relu(named['alpha'] * (a @ b) + named['beta'] * c + named['bias']))"
    formula, accepts = "relu(acc + bias)", ["batch", "alpha", "beta"]
    kernel = kernel_of(write_python_set(tmp_path, body, epilogue=formula, accepts=accepts))
    problem = Problem(2, 3, 4, "fp32", batch=5, alpha=2, beta=-1, epilogue=formula)
    a, b, c = torch.ones(5, 2, 4), torch.ones(5, 3, 4).mT, torch.ones(5, 2, 3)
    kernel.run(a, b, c, problem, d_tensors=[torch.tensor([-9.0, 0, 1])])
    np.testing.assert_array_equal(c, np.broadcast_to([0, 7, 8], c.shape))
    assert kernel.why_not(PROBLEM) == f"its `epilogue` is {problem.epilogue}"


def test_it_declines_what_its_table_does_not_state(tmp_path):
    kernel = kernel_of(write_python_set(tmp_path, dtype="fp8", constraints=["k % 16 == 0"]))
    assert kernel.supports(Problem(8, 8, 16, "fp8", lda=32))
    for fields in {"batch": 2}, {"alpha": 2}, {"beta": 1}, {"scale": "row"}:
        assert next(iter(fields)) in kernel.why_not(Problem(8, 8, 16, "fp8", **fields))
    assert kernel.why_not(Problem(8, 8, 8, "fp8")) == "it needs k % 16 == 0"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"body": "c.zero_()"}, "it is wrong"),
        ({"body": "1 / 0"}, "it failed: mine.py, line 4: ZeroDivisionError"),
        ({"top": "import absent_module"}, "it does not compile: mine.py, line 2: ModuleNotFound"),
        ({"python": "mine.py:other"}, "mine.py has no function other"),
    ],
)
def test_the_dispatcher_passes_over_one_that_fails_its_first_use(tmp_path, fields, reason):
    registry = Registry()
    registry.register_set(write_python_set(tmp_path, **fields), CPU)
    registry.register_kernel(cpu_kernel())
    with pytest.warns(UserWarning, match=reason):
        assert_computes(Dispatcher(registry).run, PROBLEM)


def test_a_patched_layer_runs_it_outside_autocast(tmp_path):
    from tests.pytorch.samples import layer_problem, patch_always, ranking_of, whole, whole_layer

    log = tmp_path / "calls"
    body = f"open({str(log)!r}, 'a').write('.'); c.copy_(a @ b)"
    Registry.default().register_set(path := write_python_set(tmp_path, body), CPU)
    model, x = torch.nn.Sequential(whole_layer(bias=False)), whole(8, 40)
    expected = model(x)
    patch_always(model, ranking_of({layer_problem(8): ID}))
    log.unlink()
    with torch.no_grad():
        assert torch.equal(model(x), expected)
    assert log.read_text() == "."

    a, b, c = torch.full((1, 1), 257.0), torch.ones(1, 1), torch.empty(1, 1)
    with torch.autocast("cpu"):
        kernel_of(path).run(a, b, c, Problem(1, 1, 1, "fp32"))
    assert c.item() == 257


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"python": "mine.py"}, "Name a file and a function"),
        ({"python": "absent.py:product"}, "absent.py does not exist"),
        ({"source": "mine.py"}, "Unknown field for a Python kernel 'source'"),
        ({"accepts": ["gamma"]}, "Unknown entry of accepts"),
        ({"accuracy": "roughly"}, "not an accuracy"),
        ({"compile_seconds": -1}, "compile_seconds is -1"),
        ({"epilogue": []}, "cannot be empty"),
        ({"dtype": None}, "needs `dtype`"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        KernelSet.load(write_python_set(tmp_path, **fields))


def test_the_triton_example_is_listed_without_triton(capsys):
    outcome = cli(capsys, "list", "--set", ROOT / "examples/triton_gemm.toml", "--arch", "sm90")
    assert len(outcome.out.split()) == 7


def test_a_set_takes_a_function_from_python(tmp_path):
    write_python_set(tmp_path)
    kernel_set = KernelSet("mine").add_python(
        f"{tmp_path}/mine.py:product", dtype="fp32", layout="rcr"
    )
    assert [key.id for key in kernel_set.expand(CPU)] == [ID]


INT4 = Problem(5, 24, 128, "bf16", b_dtype="int4", group_size=32)
UNPACKING = """
calls = []
def unpacked(b, scale_b):
    calls.append(1)
    values = torch.stack((b & 15, b >> 4), -1).flatten(1).to(torch.int8) - 8
    return {"b": values.T, "group": values.shape[1] // scale_b.shape[1], "calls": calls}
"""
WITH_UNPACKED = """
weights = b * named["scale_b"].repeat_interleave(named["group"], 1).T
c.copy_(a.float() @ weights.float())
"""


def int4_kernel(folder, top=UNPACKING, **fields):
    fields = {"dtype": "bf16", "b_dtype": "int4", "prepare": "unpacked"} | fields
    return kernel_of(write_python_set(folder, WITH_UNPACKED, top, **fields))


def test_weights_are_prepared_once_and_outside_the_timing(tmp_path):
    kernel, session = int4_kernel(tmp_path), WorkerSession("cpu")
    code = CodeObject(kernel.source().text.encode())
    session.load(INT4, Options(timed=True))
    session.add_candidate(Contender.of(kernel, INT4, ALIGNED, code))
    assert (session.verify(kernel.id), session.recheck(kernel.id, 3)) == (None, None)
    calls = python_program._import(code, tmp_path.resolve() / "mine.py").calls
    before = len(calls)
    session.time([(kernel.id, 5)])
    assert len(calls) == before > 0
    with_zeros = Problem(5, 24, 128, "bf16", b_dtype="int4", group_size=32, zero_point=True)
    assert "lacks zero_point" in kernel.why_not(with_zeros)


@pytest.mark.parametrize(
    ("top", "fields", "reason"),
    [
        ("", {}, "has no function unpacked"),
        ("def unpacked(b, scale_b): return b", {}, "must return a dictionary"),
        ("def unpacked(b, scale_b): return {'b': b[b > 0]}", {}, "depend on the operands' values"),
        ("def unpacked(b, scale_b): return {'b': b, 'top': int(b.max())}", {}, "entry `top`"),
        ("", {"b_dtype": "bf16"}, "b_dtype must be int4 or mxfp4"),
        ("", {"prepare": "mine.py:unpacked"}, "Name a function in mine.py"),
    ],
)
def test_a_mistake_in_prepare_is_named(tmp_path, top, fields, reason):
    with pytest.raises(CktuneError, match=reason):
        fault_of(int4_kernel(tmp_path, top, **fields), INT4, open_device("cpu"))
