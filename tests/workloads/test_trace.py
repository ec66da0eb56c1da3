"""Traces of PyTorch's own profiler, which must read as a capture of the same program does."""

import gzip
import json
import warnings

import pytest

import cktune
from cktune import InputError, Problem
from cktune.ops.grouped.problem import GroupedProblem
from cktune.workloads.formats import trace
from cktune.workloads.reader import read_workloads
from tests.support import cli

torch = pytest.importorskip("torch", reason="makes traces with PyTorch's profiler")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


def profiled(path, work, record_shapes=True):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=record_shapes) as profiler:
        work()
    profiler.export_chrome_trace(str(path))
    return path


def counts(path):
    return {item.problem: item.count for item in read_workloads([str(path)])}


def training():
    model = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16, bias=False))
    for _ in range(3):
        model(torch.ones(2, 5, 16)).square().sum().backward()


def autocast():
    with torch.autocast("cpu", torch.bfloat16):
        torch.mm(torch.ones(3, 4), torch.ones(4, 5))
        nn.Conv2d(4, 8, 3)(torch.ones(2, 4, 9, 9))


def convolutions():
    model = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.Conv2d(8, 8, 1, groups=2, bias=False))
    model.to(memory_format=torch.channels_last)(torch.ones(2, 4, 9, 9)).sum().backward()


def batches():
    a, b = torch.ones(3, 30, 48)[:, :, :40], torch.ones(3, 50, 40).mT
    torch.einsum("bmk,bkn->bmn", a, b)
    torch.baddbmm(torch.ones(3, 30, 50), a, b, alpha=0.5, beta=2)
    torch.bmm(torch.ones(3, 30, 80)[:, :, ::2], b)  # The CPU loops over addmm_ for this one.


def overloads():
    a, b = torch.ones(3, 4), torch.ones(4, 5)
    torch.mm(a, b, out=torch.empty(3, 8)[:, :5])
    torch.ones(3, 16)[:, :5].addmm_(a, b)
    torch._addmm_activation(b[0], a, b, use_gelu=True)
    torch.mm(a.bfloat16().to("meta"), b.bfloat16().to("meta"), out_dtype=torch.float32)
    torch._int_mm(*torch.ones(2, 32, 32, dtype=torch.int8))


def scaled():
    a, w = (torch.ones(rows, 512).to(torch.float8_e4m3fn) for rows in (16, 256))
    torch._scaled_mm(a, w.T, torch.ones(()), torch.ones(()), out_dtype=torch.bfloat16)
    kinds = nn.functional.ScalingType
    a, w, scale_a, scale_w = (x.to("meta") for x in (a, w, torch.ones(4, 16), torch.ones(2, 4)))
    nn.functional.scaled_mm(
        a, w.T, scale_a.T, kinds.BlockWise1x128, scale_w.T, kinds.BlockWise128x128
    )


def grouped():
    x, w = torch.ones(16, 32).bfloat16(), torch.ones(2, 24, 32).bfloat16()
    offsets = torch.tensor([8, 16], dtype=torch.int32)
    y = torch._grouped_mm(x.requires_grad_(), w.requires_grad_().mT, offsets)
    y.backward(torch.ones_like(y))


def test_a_grouped_gemm_and_its_gradients_are_read_without_their_loops(tmp_path):
    assert counts(profiled(tmp_path / "trace.json", grouped)) == {
        GroupedProblem(16, 24, 32, 2): 1,
        GroupedProblem(16, 32, 24, 2, layout="rrr"): 1,
        GroupedProblem(24, 32, 16, 2, layout="crr"): 1,
    }


@pytest.mark.parametrize(
    "work", [training, autocast, convolutions, batches, overloads, scaled, grouped]
)
def test_a_trace_has_the_problems_and_counts_of_a_capture(tmp_path, work):
    with cktune.capture() as captured:
        work()
    assert counts(profiled(tmp_path / "trace.json", work)) == captured.problems != {}


@pytest.mark.gpu("any")
def test_a_trace_with_a_gpus_events_has_the_problems_of_a_capture(tmp_path):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(392, 64)).cuda()

    def work():
        with torch.autocast("cuda", torch.bfloat16):
            model(torch.ones(4, 8, 9, 9, device="cuda")).square().sum().backward()

    with cktune.capture() as captured:
        work()
    with torch.profiler.profile(record_shapes=True) as profiler:
        work()
    profiler.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    assert counts(tmp_path / "trace.json.gz") == captured.problems


@pytest.fixture(scope="module")
def linear_trace(tmp_path_factory):
    def work():
        for _ in range(4):
            nn.functional.linear(torch.ones(2, 3, 8), torch.ones(6, 8))

    return profiled(tmp_path_factory.mktemp("trace") / "trace.json", work)


LINEAR = Problem(6, 6, 8, "fp32")


def test_events_may_come_in_any_order_and_from_several_threads(tmp_path, linear_trace):
    document = json.loads(linear_trace.read_text())
    events = document["traceEvents"]
    document["traceEvents"] = [event | {"tid": 1} for event in events] + events[::-1]
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(json.dumps(document).encode()))
    assert (counts(linear_trace), counts(tmp_path / "t.json.gz")) == ({LINEAR: 4}, {LINEAR: 8})


def test_the_options_apply_to_a_trace(capsys, linear_trace):
    found = cli(capsys, "import", linear_trace, "--m=1,2", "--json").json["problems"]
    assert [(row["m"], row["count"]) for row in found] == [(1, 4), (2, 4)]


def test_only_a_product_that_is_hidden_is_named(tmp_path):
    def work():
        nn.functional.linear(torch.ones(6, 8), torch.ones(6, 8))
        nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 2, 4, 8))

    path = profiled(tmp_path / "trace.json", work)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert counts(path) == {LINEAR: 1}
    (warning,) = caught
    assert "Skipping event" in str(warning.message)
    assert "flash_attention" in str(warning.message)


def test_a_trace_without_shapes_or_products_says_how_to_record_one(tmp_path):
    with pytest.raises(InputError, match="record_shapes=True"):
        counts(profiled(tmp_path / "a.json", training, record_shapes=False))
    with pytest.raises(InputError, match="no GEMM or convolution"):
        counts(profiled(tmp_path / "b.json", lambda: torch.ones(3) + 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: text.replace('"dur"', '"length"'), "no usable ts, dur"),
        (lambda text: text.replace("Input Strides", "Other"), "newer PyTorch"),
        (lambda text: text.replace("[[6, 8], [8, 6]]", "[[6, 8], 8]"), "not those of aten::mm"),
        (lambda _: '{"traceEvents": [' + "[" * 100_000, "nested too deeply"),
        (lambda _: '{"traceEvents": ["' + "x" * 2 * trace.LONGEST_EVENT, "4,000,000 characters"),
    ],
)
def test_a_damaged_trace_is_refused_with_the_cause(tmp_path, linear_trace, change, message):
    (tmp_path / "t.json").write_text(change(linear_trace.read_text()))
    with pytest.raises(InputError, match=message):
        counts(tmp_path / "t.json")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_past_the_limit_is_refused_before_it_is_parsed(monkeypatch, tmp_path, pack):
    monkeypatch.setattr(trace, "LARGEST_TRACE", 200_000)
    (tmp_path / "t.json").write_bytes(pack(b'{"traceEvents": [not JSON' + b" " * 200_000))
    with pytest.raises(InputError, match="200,000 bytes at most"):
        counts(tmp_path / "t.json")
