"""The Hopper kernels, on the hardware, against the device reference and against PyTorch."""

import math
import random
from collections import defaultdict

import pytest

from cktune import ConvProblem, Dispatcher, InputError, Kernel, KernelKey, KernelKeyBuilder, Problem
from cktune.dispatch.ranking import shipped_ranking
from cktune.measure.compiler_pool import compile_all
from cktune.runtime import workspaces
from cktune.tuning.self_test import problems_for
from tests.kernels.hopper_sample import sample_keys
from tests.support import assert_computes, cli, python, run_on_copies
from tests.tensors import assert_right, on_device

pytestmark = pytest.mark.gpu("sm90")


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="compares with PyTorch")


@pytest.fixture(scope="module")
def _compiled():
    compile_all([Kernel(key).source() for key in sample_keys()], lambda *_: None)


def tensors(torch, problem, offsets=(0, 0, 0)):
    """Small integers, with junk before them, in the padding, and in C unless beta reads it.

    Each storage ends with its last element, so that a memory checker sees any overrun.
    """
    made = []
    for matrix, offset in zip(problem.matrices, offsets, strict=True):
        dtype = getattr(torch, matrix.dtype.array_name)
        size = offset + matrix.span_bytes // matrix.dtype.size
        storage = torch.full((size,), torch.nan if dtype.is_floating_point else 99, device="cuda")
        if matrix.name != "C" or problem.beta:
            storage.as_strided(matrix.shape, matrix.strides, offset).random_(-3, 4)
        made.append(storage.to(dtype).as_strided(matrix.shape, matrix.strides, offset))
    return made


def expected_product(problem, a, b, c, scales=()):
    old = problem.beta * c.double() if problem.beta else 0
    return (problem.alpha * math.prod(scales) * (a.double() @ b.double()) + old).to(c.dtype)


def random_problem(generator, kernel):
    def size(largest):
        return generator.choice(
            [1, 7, 16, generator.randint(1, 300), generator.randint(1, largest)]
        )

    key, types = kernel.key, kernel.variant.fields
    sizes = size(2500), size(2500), size(1500) + (key.signature.split_k - 1) * key.algorithm.tile.k
    tight = Problem(*sizes, **types)
    return Problem(
        *sizes,
        **types,
        **{
            name: ld + generator.choice([0, 1, -ld % 16, -ld % 16, -ld % 16 + 16])
            for name, ld in vars(tight).items()
            if name.startswith("ld")
        },
        batch=generator.choice([1, 1, 3]),
        broadcast=generator.choice(["none", "a", "b"]),
        alpha=generator.choice([1, -2]),
        beta=generator.choice([0, 0, 2]),
        scale=generator.choice(["none", "tensor", "row"]) if tight.dtype.is_float8 else "none",
    )


def assert_exact(torch, run, problem, offsets=(0, 0, 0)):
    a, b, c = tensors(torch, problem, offsets)
    scales = [2.0 ** torch.randint(-1, 2, scale.shape, device="cuda") for scale in problem.scales]
    storage = c.as_strided((offsets[2] + problem.result.tensor.span_bytes // c.itemsize,), (1,), 0)
    expected = storage.clone()
    expected.as_strided(c.shape, c.stride(), offsets[2]).copy_(
        expected_product(problem, a, b, c, scales)
    )
    run(a, b, c, problem, scales=scales or None)
    assert ((storage == expected) | (storage.isnan() & expected.isnan())).all(), (problem, offsets)


@pytest.mark.usefixtures("_compiled")
@pytest.mark.parametrize("key", sample_keys(), ids=str)
def test_ragged_misaligned_batched_and_scaled_problems_are_exact(torch, key):
    generator, kernel = random.Random(key.id), Kernel(key)
    torch.manual_seed(0)
    for _ in range(12):
        offsets = [generator.choice([0, 0, 0, 1, 3]) for _ in range(3)]
        assert_exact(torch, kernel.run, random_problem(generator, kernel), offsets)
    depth = key.algorithm.tile.k * (key.signature.split_k + 6)
    assert_exact(torch, kernel.run, Problem(4104, 3080, depth, **kernel.variant.fields, beta=1))


@pytest.mark.parametrize("part", range(8))
def test_the_shipped_kernels_stay_inside_their_buffers(part):
    """Results show most faults. Run it under compute-sanitizer's memcheck for the rest."""
    kernels = [Kernel(key) for key in [*shipped_keys(), *sample_keys()][part::8]]
    runs = [(k, p) for k in kernels for p in filter(k.supports, sized_for(k.key))]
    compile_all([kernel.source(problem) for kernel, problem in runs], lambda *_: None)
    for kernel, problem in runs:
        if isinstance(problem, ConvProblem):
            assert_right(on_device(kernel.run), problem, arch="sm90")
        else:
            assert_computes(run_on_copies(kernel), problem, arch="sm90")
    assert {kernel for kernel, _ in runs} == set(kernels)


def shipped_keys():
    """Each of the shipped heuristic's algorithms once, in one of its layouts or directions."""
    keys_of = defaultdict(list)
    for library in shipped_ranking("sm90").model.libraries.values():
        for key in (KernelKey.parse(name, "sm90") for name in library.ids):
            signature = key.signature
            keys_of[signature.op, signature.dtype, signature.split_k, key.algorithm].append(key)
    return [keys[place % len(keys)] for place, keys in enumerate(keys_of.values())]


def sized_for(key):
    """A deep split of a convolution needs many images, or many channels."""
    if key.algorithm.pipeline == "multistage":  # Its split is only a limit, so K can stay short.
        return problems_for(key.replace(split_k=min(key.signature.split_k, 16)))
    problems = problems_for(key)
    if isinstance(first := problems[0], ConvProblem) and not Kernel(key).supports(first):
        more = {"n": 48} if first.direction == "bwd_weight" else {"c": 704, "k": 384}
        return [ConvProblem(**vars(first) | more)]
    return problems


@pytest.mark.parametrize(
    "builder",
    [
        KernelKeyBuilder().tile(16, 64, 64).split_k(8),
        KernelKeyBuilder().tile(128, 128, 64).split_k(3).epilogue("cshuffle"),
        KernelKeyBuilder().tile(64, 64, 64).split_k(32),
        KernelKeyBuilder().tile(128, 128, 64).stream_k(),
        KernelKeyBuilder()
        .tile(64, 64, 64)
        .stream_k()
        .pipeline("pingpong")
        .dependent_launch("early"),
    ],
)
def test_a_split_sum_is_right_and_has_the_same_bits_in_fifty_launches(torch, builder):
    key, problem = (
        builder.dtype("fp16", c="fp32").build("sm90"),
        Problem(200, 300, 16384, out_dtype="fp32"),
    )
    dispatcher = Dispatcher(device="cuda")
    dispatcher.set_heuristic(lambda _: [key.id])
    a, w = (torch.randn(rows, 16384, device="cuda").half() for rows in (200, 300))
    results = torch.full((50, 200, 300), 123.0, device="cuda")
    dispatcher.prepare(problem, stream := torch.cuda.Stream())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        for c in results:
            dispatcher.launch(a, w.T, c, problem)
    graph.replay()
    assert (results == results[0]).all()
    assert dispatcher.validate(a, w.T, results[0], problem)


def test_graphs_captured_on_one_stream_can_be_replayed_together(torch):
    key = KernelKeyBuilder().dtype("fp16", c="fp32").tile(64, 64, 64).split_k(16).build("sm90")
    problem = Problem(64, 64, 4096, out_dtype="fp32")
    assert Kernel(key).plan(problem).workspace_bytes
    dispatcher = Dispatcher(device="cuda")
    dispatcher.set_heuristic(lambda _: [key.id])
    dispatcher.prepare(problem, stream := torch.cuda.Stream())

    def captured(value):
        a = torch.full((64, 4096), value, dtype=torch.half, device="cuda")
        results = torch.zeros(200, 64, 64, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            for c in results:
                dispatcher.launch(a, a.T, c, problem)
        return graph, a, results

    def replay_together(values):
        graphs = [captured(value) for value in values]
        torch.cuda.synchronize()
        for graph, _, _ in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        torch.cuda.synchronize()
        for value, (_, _, results) in zip(values, graphs, strict=True):
            assert (results == 4096 * value * value).all()

    before = sum(map(len, workspaces._graph_workspaces.values()))
    for _ in range(4):
        replay_together([1, 2])
    # The driver reports a graph's end a little later, so a round may come too soon to reuse its.
    assert sum(map(len, workspaces._graph_workspaces.values())) - before < 8


@pytest.mark.parametrize("m", [65600, 32800])
def test_an_output_past_two_to_the_31_is_right_to_the_last_row(torch, m):
    a, w = (torch.randint(-3, 4, (rows, 64), device="cuda").half() for rows in (m, 32768))
    c = torch.empty(m, 32768, dtype=torch.half, device="cuda")
    for epilogue, ldc in (("cshuffle", 32768), ("cshuffle", 32767), ("default", 32768)):
        out = c.fill_(torch.nan).as_strided((m, ldc), (ldc, 1))
        key = KernelKeyBuilder().tile(128, 128, 64).epilogue(epilogue).build("sm90")
        Kernel(key).run(a, w[:ldc].T, out, Problem(m, ldc, 64))
        for first in range(0, m, 8200):
            assert torch.equal(out[first : first + 8200], a[first : first + 8200] @ w[:ldc].T)


def test_fp8_is_summed_as_accurately_as_by_cublas(torch):
    problem = Problem(256, 256, 8192, "fp8", out_dtype="fp32", scale="tensor")
    a, w = (torch.randn(256, 8192, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    c, one = torch.empty(256, 256, device="cuda"), torch.ones((), device="cuda")
    key = KernelKeyBuilder().dtype("fp8", c="fp32").tile(128, 128, 128).build("sm90")

    def error(name):
        Dispatcher(device="cuda").run_explicit(name, a, w.T, c, problem, scales=(one, one))
        return (c - a.double() @ w.double().T).square().mean().sqrt().item()

    fast = torch._scaled_mm(a, w.T, one, one, out_dtype=torch.float32, use_fast_accum=True)
    ours, theirs = error(key.id), error("vendor")
    print(ours, theirs, unpromoted := (fast - a.double() @ w.double().T).square().mean().sqrt())
    assert ours < 1.05 * theirs < unpromoted / 2


@pytest.mark.parametrize(
    "problem",
    [
        "256x512x1024,dtype=bf16,layout=crr,batch=2,broadcast=b,beta=1",
        "256x512x1024,dtype=fp16,out_dtype=fp32",
        "256x512x1024,dtype=fp8,out_dtype=bf16,scale=row",
        "256x512x128,dtype=fp8,b_dtype=bf8,out_dtype=fp32,scale=tensor",
        "256x512x1024,dtype=int8",
        "256x512x1024,dtype=tf32",
    ],
)
@pytest.mark.usefixtures("torch")
def test_every_type_is_verified_and_timed_beside_cublaslt(capsys, tmp_path, problem):
    kernels = tmp_path / "set.toml"
    kernels.write_text('arch = "sm90"\ndtype = "*"\nlayout = "*"\n[[kernels]]\ntile = "64x64x128"')
    done = cli(capsys, "bench", problem, "--set", kernels, "--json")
    row = done.json["results"][0]
    assert {each["status"] for each in done.json["results"]} == {"ok"}, done.err
    assert 0 < row["vendor_time_us"] <= row["vendor_default_time_us"]


@pytest.mark.parametrize("when", ["early", "late"])
def test_a_dependent_launch_waits_for_the_kernel_that_writes_its_inputs(torch, when):
    key = (
        KernelKeyBuilder()
        .tile(64, 64, 64)
        .stages(3)
        .dependent_launch(when)
        .prefetch(4)
        .build("sm90")
    )
    dispatcher, problem = Dispatcher(device="cuda"), Problem(512, 512, 512)
    dispatcher.set_heuristic(lambda _: [key.id])
    dispatcher.prepare(problem)
    shift = torch.eye(512, device="cuda", dtype=torch.half).roll(1, 0)
    start = torch.randn(512, 512, device="cuda", dtype=torch.half)
    x, y, graph = start.clone(), torch.empty_like(start), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(50):
            dispatcher.launch(shift, x.T, y, problem)
            dispatcher.launch(shift, y.T, x, problem)
    graph.replay()
    expected = start
    for _ in range(100):
        expected = expected.T.roll(1, 0)
    assert torch.equal(x, expected)


def test_bench_then_dispatch_on_changing_tensors_and_streams(torch, capsys, tmp_path):
    ranking, problem = tmp_path / "ranking.json", Problem(48, 1000, 2048, "bf16")
    ids = [
        KernelKeyBuilder().dtype("bf16").tile(64, 64, 64).split_k(s).build("sm90").id
        for s in (1, 4)
    ]
    kernels = [word for name in ids for word in ("--kernel", name)]
    done = cli(
        capsys, "bench", "48x1000x2048", "--dtype", "bf16", *kernels, "-o", ranking, "--json"
    )
    assert done.code == 0, done.err
    assert all(row["status"] == "ok" and row["vendor_time_us"] > 0 for row in done.json["results"])
    dispatcher = Dispatcher.from_ranking(ranking)
    for name in [None, "vendor", *ids]:
        for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                a, b, c = (tensor[0] for tensor in tensors(torch, problem))
                if name:
                    assert dispatcher.run_explicit(name, a, b, c, problem) > 0
                else:
                    dispatcher.launch(a, b, c, problem)
                assert dispatcher.validate(
                    a, b, c, problem, tolerance=2.0 if name in (None, "vendor") else None
                )
                c[47, 999] += 512
                assert dispatcher.validate(a, b, c, problem).worst.index == (47, 999)


def test_operands_that_cannot_work_are_refused(torch):
    dispatcher, problem = Dispatcher(device="cuda"), Problem(64, 64, 64)
    a, b, c = tensors(torch, problem)
    with pytest.raises(InputError, match="A is on cpu"):
        dispatcher.launch(a.cpu(), b, c, problem)


def test_a_winner_that_needs_alignment_is_passed_over_for_one_that_packs(torch):
    strict = KernelKeyBuilder().pipeline("compv3").tile(64, 64, 32).pad(k=False).build("sm90")
    packing, dispatcher = KernelKeyBuilder().tile(64, 64, 64).build("sm90"), Dispatcher()
    dispatcher.set_heuristic(lambda _: [strict.id, packing.id])
    assert dispatcher.select_kernel(Problem(512, 512, 512)).id == strict.id
    assert_exact(torch, dispatcher.launch, Problem(512, 512, 512), offsets=(1, 0, 0))
    assert dispatcher.select_kernel(Problem(512, 512, 512, lda=513)).id == packing.id
    assert_exact(torch, dispatcher.launch, Problem(512, 512, 512, lda=513))


def test_a_problem_larger_than_the_card_is_refused(capsys):
    done = cli(capsys, "bench", "400000x400000x64", "--device", "cuda")
    assert (done.code, "GiB free" in done.err) == (2, True)


_CAPTURE_THE_VENDOR = """
import torch
from cktune import Dispatcher, Problem
a, b, c = (torch.ones(64, 64, dtype=torch.half, device="cuda") for _ in range(3))
dispatcher, problem, graph = Dispatcher(), Problem(64, 64, 64), torch.cuda.CUDAGraph()
dispatcher.set_heuristic(lambda _: ["vendor"])
dispatcher.prepare(problem, stream := torch.cuda.Stream())
with torch.cuda.graph(graph, stream=stream):
    dispatcher.launch(a, b.T, c, problem)
assert (c == 1).all()
graph.replay()
assert (c == 64).all()
"""


@pytest.mark.usefixtures("torch")
def test_a_prepared_vendor_pick_can_be_captured_in_a_fresh_process():
    done = python("-c", _CAPTURE_THE_VENDOR)
    assert done.code == 0, done.err


@pytest.mark.parametrize("k", [4096, 262144])
def test_validate_allows_for_tensor_cores_on_terms_of_one_sign(torch, k):
    dispatcher, problem = Dispatcher(device="cuda"), Problem(64, 64, k)
    a, w = (torch.rand(64, k, device="cuda").half() / 4 for _ in range(2))
    c = torch.empty(64, 64, device="cuda", dtype=torch.half)
    dispatcher.run(a, w.T, c, problem)
    assert dispatcher.validate(a, w.T, c, problem)
    assert not dispatcher.validate(a, w.T, c * 1.02, problem)
