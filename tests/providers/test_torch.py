"""PyTorch's own call as a candidate, on the CPU."""

import os
import weakref
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cktune import ConvProblem, Dispatcher, ElementwiseProblem, Problem, Ranking
from cktune.measure.messages import Options
from cktune.measure.worker_session import WorkerSession
from cktune.model.arch import Backend, DeviceModel
from cktune.model.fusion import BIAS
from cktune.model.types import DIRECTIONS
from cktune.ops.grouped.problem import GroupedProblem
from cktune.ops.moe.problem import MoeProblem
from cktune.providers.registry import provider_named, resolve
from cktune.providers.torch import calls
from cktune.providers.torch.convolution_search import BestOfSearches
from cktune.runtime.discovery import open_device
from tests.providers.proof import fault_of
from tests.support import CPU, assert_computes, cli, cpu_kernel
from tests.tensors import case_of
from tests.verify.test_other_problems import EVERY_FUNCTION

torch = pytest.importorskip("torch", reason="needs the torch extra")

BASELINES = [
    *(
        ConvProblem(
            2,
            3,
            5,
            (9, 8),
            3,
            g=2,
            stride=2,
            pad=(1, 0),
            pad_right=(0, 2),
            direction=way,
            dtype="fp32",
        )
        for way in DIRECTIONS
    ),
    ConvProblem(2, 3, 5, 11, 2, dtype="fp32", layout="NCW", epilogue="acc * d0 + bias - col0"),
    ConvProblem(2, 3, 5, (4, 5, 6), 2, dtype="bf16", epilogue="gelu(acc + bias)"),
    *(Problem(33, 20, 9, "fp32", batch=2, beta=1, epilogue=formula) for formula in EVERY_FUNCTION),
    Problem(64, 64, 64, "bf16", epilogue="gelu(acc + bias)"),
    Problem(64, 64, 64, "bf16", epilogue="fast_gelu(acc + bias)"),
    Problem(33, 20, 9, "fp32", epilogue="relu(acc + bias)"),
    *(
        ConvProblem(2, 3, 5, 11, 3, stride=2, pad=(1,), pad_right=(2,), direction=way, dtype="fp32")
        for way in DIRECTIONS
    ),
    ElementwiseProblem("gelu(a)", 4096),
    Problem(40, 24, 4096, "bf16", "rrr"),
    Problem(40, 24, 300, "fp16", "crr", alpha=0.3, beta=-1, batch=2),
    Problem(40, 24, 64, "bf16", epilogue="acc + bias"),
    Problem(5, 140, 200, "fp8", out_dtype="bf16", scale="block", scale_order="kn", epilogue=BIAS),
    Problem(5, 24, 128, "bf16", b_dtype="int4", group_size=32, zero_point=True, epilogue=BIAS),
    Problem(5, 24, 64, "fp16", b_dtype="mxfp4"),
    Problem(5, 24, 70, "int8", scale="row"),
    *(GroupedProblem(37, 24, 16, 5, layout=layout) for layout in ("rcr", "rrr", "crr")),
    GroupedProblem(37, 21, 19, 5, layout="crr"),
    MoeProblem(9, 5, 2, 64, 32),
    MoeProblem(9, 3, 2, 35, 19, layout="rrr", gate="clamped", interleaved=True, bias=True),
    MoeProblem(9, 3, 2, 64, 32, gate="geglu", expert_parallel=2, b_dtype="int4", group_size=32),
]


@pytest.mark.parametrize("problem", BASELINES, ids=lambda problem: str(problem)[:60])
def test_it_passes_both_passes_within_the_accuracy_that_it_declares(problem):
    assert fault_of(resolve("vendor", CPU), problem, open_device("cpu")) is None


def test_every_timed_launch_computes_once_frees_its_result_and_copies_nothing(monkeypatch):
    """A GPU replays a capture, so a search or a warm-up inside one would count in every round."""
    results, compute = [], calls.EagerProgram.__call__

    def counted(*arguments):
        results.append(weakref.ref(result := compute(*arguments)))
        return result

    monkeypatch.setattr(calls.EagerProgram, "__call__", counted)
    monkeypatch.setattr(calls, "_MOST_RESULTS", 2)
    worker = WorkerSession("cpu")
    worker.load(ConvProblem(1, 8, 8, (32, 32), 3, dtype="fp32", epilogue="relu(acc)"), Options())
    worker.add_candidate(*worker.discover(provider_named("vendor")).contenders)
    settled = len(results)
    monkeypatch.setattr(torch.Tensor, "copy_", None)
    worker.time([("vendor", 20)])
    assert (settled > 3, len(results) - settled) == (True, 20)
    assert sum(result() is not None for result in results) == 3


def test_alone_it_is_ranked_and_dispatched_in_the_problems_own_type(capsys, tmp_path):
    gemm = Problem(24, 16, 32, "bf16")
    conv = ConvProblem(1, 4, 8, (6, 6), 3, dtype="bf16", epilogue="relu(acc + bias)")
    workload, ranking = [gemm.as_argument(), conv.as_argument()], tmp_path / "r.json"
    options = "--device=cpu", "--provider=torch", "-o", ranking, "--json"
    done = cli(capsys, "tune", *workload, *options)
    assert done.code == 0, done.err
    assert [(row["kernel"], row["provider"], row["stage"]) for row in done.json["results"]] == [
        ("vendor", "torch", "final")
    ] * 2
    assert cli(capsys, "tune", *workload, *options).json["unchanged"] == 2
    assert [Ranking.load(ranking).measured(each) for each in (gemm, conv)] == [["vendor"]] * 2
    dispatcher = Dispatcher.from_ranking(ranking)
    assert_computes(dispatcher.run, gemm)
    a, b, c, d, expected = case_of(conv, 0)
    with torch.autocast("cpu", torch.float16):
        dispatcher.run_fused(a, b, c, d, conv)
    assert dispatcher.select_kernel(conv).id == "vendor"
    assert abs(c.astype(float) - expected).max() <= abs(expected).max() / 64


def test_a_library_that_is_named_must_be_there_and_one_that_is_left_out_is_not_timed(capsys):
    command = "bench", "8x8x8,dtype=fp32", "--device=cpu", "--kernel", cpu_kernel().id, "--json"
    done = cli(capsys, *command, "--provider=cktune")
    assert [row["provider"] for row in done.json["results"]] == ["cktune"]
    for flags, code, words in (
        (["--provider=cublaslt"], 3, "runs on cuda devices"),
        (["--provider=troch"], 2, "Did you mean torch?"),
        (["--provider=torch", "--no-vendor"], 2, "--no-vendor leaves out torch"),
        (["--kernel=cublaslt:7"], 2, "not the id of any kernel of cublaslt"),
    ):
        done = cli(capsys, *command, *flags)
        assert (done.code, words in " ".join(done.err.split())) == (code, True), done.err


def test_of_several_searches_the_fastest_is_kept_and_the_callers_flags_come_back(monkeypatch):
    cudnn, seen = torch.backends.cudnn, []
    gpu = SimpleNamespace(backend=Backend.CUDA, index=0)
    problem, before = ConvProblem(1, 8, 8, (8, 8), 3), (cudnn.benchmark, cudnn.allow_tf32)

    def compute(tensors):
        seen.append((cudnn.benchmark, cudnn.allow_tf32, cudnn.deterministic))

    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(
        BestOfSearches, "_time_ms", lambda *_: 0.06 if cudnn.deterministic else 0.08
    )
    search = BestOfSearches(torch, gpu, problem, compute)
    search({})
    assert len(set(seen)) == 3
    search({})
    assert seen[3:] == [(True, False, True)] * 2
    assert (cudnn.benchmark, cudnn.allow_tf32) == before

    seen.clear()
    BestOfSearches(torch, gpu, replace(problem, dtype="fp32"), compute)({})
    assert not any(allow_tf32 for _, allow_tf32, _ in seen)


_MI300X = SimpleNamespace(
    backend=Backend.HIP,
    index=0,
    model=DeviceModel("MI300X", "gfx942", 304),
    reported_cache_bytes=4 << 20,
)


def test_miopen_is_given_channels_last_and_the_callers_convolutions_are_not(monkeypatch):
    name = "PYTORCH_MIOPEN_SUGGEST_NHWC"
    monkeypatch.delenv(name, raising=False)
    problem = ConvProblem(1, 8, 8, (8, 8), 3)
    assert BestOfSearches(torch, _MI300X, problem, lambda tensors: os.environ[name])({}) == "1"
    assert name not in os.environ


def test_results_go_round_the_infinity_cache_and_not_only_the_reported_l2():
    problem = ConvProblem(1, 64, 64, (56, 56), 3)
    assert calls.results_held(_MI300X, problem) * problem.bytes_moved >= 3 * (256 << 20)


@pytest.mark.parametrize(
    ("backend", "is_tuned", "library"),
    [("Cublas", False, "rocBLAS"), ("Cublaslt", False, "hipBLASLt"), ("Cublas", True, "TunableOp")],
)
def test_on_rocm_the_label_names_the_library_that_pytorch_prefers(
    monkeypatch, backend, is_tuned, library
):
    preferred = getattr(torch._C._BlasBackend, backend)
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda: preferred)
    monkeypatch.setattr(torch.cuda.tunable, "is_enabled", lambda: is_tuned)
    call = provider_named("torch").default_call(Problem(8, 8, 8), _MI300X)
    assert call.name.startswith(library)
