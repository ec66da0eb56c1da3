"""cuBLASLt and PyTorch on a GPU. Each test prints all that it finds before it asserts."""

import json
import time

import pytest

from cktune import ConvProblem, Dispatcher, ElementwiseProblem, Problem, Ranking
from cktune.measure.messages import Contender, Options
from cktune.measure.worker_session import WorkerSession
from cktune.model.plan import ALIGNED
from cktune.ops.grouped.problem import GroupedProblem
from cktune.ops.moe.problem import MoeProblem
from cktune.providers.cublaslt.algorithm import Algorithm
from cktune.providers.registry import provider_named, resolve
from cktune.runtime.discovery import open_device
from tests.providers.proof import fault_of, verifier_of
from tests.support import cli

pytestmark = pytest.mark.gpu("sm90")
torch = pytest.importorskip("torch", reason="needs the torch extra")


def faults_among(candidates, problem):
    faults = {}
    for candidate in candidates:
        if fault := fault_of(candidate, problem, open_device()):
            faults[candidate.id] = fault
            verifier_of.cache_clear()
    print(f"{problem}: {len(faults)} of {len(candidates)} wrong", *faults.items(), sep="\n  ")
    return faults


@pytest.mark.parametrize(
    "problem",
    [
        Problem(16, 1024, 8192, "bf16"),
        Problem(1000, 777, 1500, "fp16", "rrr", alpha=2, beta=1),
        Problem(256, 512, 1024, "bf16", epilogue="fast_gelu(acc + bias)"),
        Problem(256, 512, 8192, "fp8", out_dtype="bf16", scale="row"),
        Problem(256, 512, 1024, "tf32", epilogue="relu(acc + bias)"),
    ],
    ids=str,
)
def test_cublaslts_algorithms_rebuild_from_their_ids_and_are_right(problem):
    provider, device = provider_named("cublaslt"), open_device()
    matmul = provider.matmul(problem, device)
    for result in matmul.heuristic(ALIGNED):
        algorithm = matmul.algorithm_of(result)
        rebuilt = matmul.check(algorithm)
        same = rebuilt and list(rebuilt.algo) == list(result.algo)
        print(algorithm.id, f"waves={result.waves:.2f}", f"{matmul.alignment(result)=}", f"{same=}")
    listed, began = provider.discover(problem, device, ALIGNED), time.monotonic()
    variants = provider.variants(listed[0].id, problem, device, ALIGNED)
    print(f"{len(variants)} variants in {time.monotonic() - began:.3f} s")
    print(*(call.id for call in variants[:8]), sep="\n")
    in_cs_type = [
        resolve(Algorithm.parse(call.id)._replace(splitk=8, reduction=scheme).id, "sm90")
        for call in listed
        for scheme in (1, 4)
    ]
    in_cs_type = [call for call in in_cs_type if not call.why_not_here(problem, device, None)]
    print(f"{len(in_cs_type)} reduce in C's type")
    assert not faults_among([resolve("vendor", "sm90"), *listed, *variants, *in_cs_type], problem)
    assert variants


@pytest.mark.parametrize(
    "problem",
    [
        ConvProblem(8, 64, 64, (28, 28), 3, pad=1, dtype="fp32", layout="NCHW"),
        ConvProblem(8, 64, 128, (28, 28), 3, pad=1, stride=2, direction="bwd_data"),
        ConvProblem(8, 64, 64, (28, 28), 3, pad=1, direction="bwd_weight", dtype="bf16"),
        ElementwiseProblem("silu(a) * b", (512, 512), "bf16"),
    ],
    ids=str,
)
def test_pytorchs_call_is_right_and_leaves_its_flags_alone(problem):
    before = torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32
    assert not faults_among([resolve("vendor", "sm90")], problem)
    assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32) == before


def test_the_libraries_winners_are_ranked_dispatched_captured_and_gated(capsys, tmp_path):
    gemm = Problem(16, 4096, 14336, "bf16")
    conv = ConvProblem(32, 128, 128, (28, 28), 3, pad=1, epilogue="relu(acc + bias)")
    workload, ranking = [gemm.as_argument(), conv.as_argument()], tmp_path / "r.json"
    libraries = "--provider=torch", "--provider=cublaslt"
    benched = cli(capsys, "bench", *workload, *libraries, "-o", ranking, "--json")
    # Whichever won, cuBLASLt's kernel is the one to dispatch and gate.
    document = json.loads(ranking.read_text())
    for entry in document["entries"]:
        entry["kernels"].sort(key=lambda kernel: kernel["id"] == "vendor")
    ranking.write_text(json.dumps(document))
    baseline = tmp_path / "baseline.json"
    recorded = cli(capsys, "gate", "record", *workload, "--ranking", ranking, "-o", baseline)
    checked = cli(capsys, "gate", "check", baseline, "--threshold=10%")
    for row in benched.json["results"]:
        print(*(row[key] for key in ("name", "kernel", "status", "stage", "time_us", "reason")))
    print(benched.err, recorded.out, recorded.err, checked.out, checked.err, sep="\n")
    assert {row["status"] for row in benched.json["results"]} == {"ok"}
    assert (benched.code, recorded.code, checked.code) == (0, 0, 0)
    assert "failed to list" not in benched.err

    dispatcher, stream = Dispatcher.from_ranking(ranking), torch.cuda.Stream()
    assert dispatcher.select_kernel(gemm).id.startswith("cublaslt:")
    assert Ranking.load(ranking).measured(conv) == ["vendor"]

    def ones(*shape, dtype=torch.float16):
        return torch.ones(shape, dtype=dtype, device="cuda")

    a, w, c = (ones(*s, dtype=torch.bfloat16) for s in ((16, 14336), (4096, 14336), (16, 4096)))
    x, filters, y = (
        ones(*shape).contiguous(memory_format=torch.channels_last)
        for shape in ((32, 128, 28, 28), (128, 128, 3, 3), (32, 128, 28, 28))
    )
    bias, graph = ones(128), torch.cuda.CUDAGraph()
    dispatcher.prepare([gemm, conv], stream)
    with torch.cuda.graph(graph, stream=stream):
        dispatcher.launch(a, w.T, c, gemm)
        dispatcher.launch_fused(x, filters, y, [bias], conv)
    graph.replay()
    assert (c[3, 5].item(), y[1, 2, 3, 4].item()) == pytest.approx((14336, 9 * 128 + 1), 0.02)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(16, 2112, 1024, "fp8", out_dtype="bf16", scale="block"),
        Problem(16, 512, 1024, "bf16", b_dtype="int4"),
        Problem(256, 512, 1024, "bf16", b_dtype="mxfp4"),
        Problem(5, 512, 1024, "int8", scale="row"),
        GroupedProblem(300, 256, 128, 8),
        GroupedProblem(256, 128, 300, 8, layout="crr"),
        MoeProblem(33, 8, 2, 256, 128, gate="clamped", interleaved=True, bias=True),
    ],
    ids=str,
)
def test_pytorchs_quantised_and_grouped_calls_are_right_in_a_graph(problem):
    device, session = open_device(), WorkerSession(open_device().spec)
    session.load(problem, Options(timed=True))
    call = provider_named("torch").default_call(problem, device)
    session.add_candidate(Contender.of(call, problem, ALIGNED))
    print(call.name, session.screen("vendor", hopeless_us=1e6).times_us)
    assert (session.verify("vendor"), session.recheck("vendor", 4)) == (None, None)
