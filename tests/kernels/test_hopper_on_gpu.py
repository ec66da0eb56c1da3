"""The Hopper kernels, on the hardware, against the device reference and against PyTorch."""

import random

import pytest

from cktune import Dispatcher, InputError, Kernel, KernelKeyBuilder, NoKernelError, Problem
from cktune.measure.compiling import compile_all
from tests.kernels.hopper_sample import sample_keys
from tests.support import cli, python

pytestmark = pytest.mark.gpu("sm90")


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="compares with PyTorch")


@pytest.fixture(scope="module")
def _compiled():
    compile_all([Kernel(key).source() for key in sample_keys()], lambda *_: None)


def tensors(torch, problem):
    """Small integers, with NaN in the padding, and in C unless beta reads it."""
    made = []
    for matrix in problem.operands:
        dtype = getattr(torch, matrix.dtype.array_name)
        size = matrix.batch * matrix.outer * matrix.ld
        storage = torch.full((size,), torch.nan, dtype=dtype, device="cuda")
        made.append(storage.as_strided(matrix.shape, matrix.strides))
        if matrix.name != "C" or problem.beta:
            made[-1].copy_(torch.randint(-3, 4, matrix.shape, device="cuda"))
    return made


def expected_product(problem, a, b, c):
    old = problem.beta * c.double() if problem.beta else 0
    return (problem.alpha * (a.double() @ b.double()) + old).to(c.dtype)


def random_problem(generator, key):
    def size(largest):
        return generator.choice([1, 7, 8, generator.randint(1, 300), generator.randint(1, largest)])

    m, n, k = (
        size(2500),
        size(2500),
        size(1500) + (key.signature.split_k - 1) * key.algorithm.tile.k,
    )
    if key.algorithm.epilogue == "cshuffle":
        n += -n % 8
    tight = Problem(m, n, k, key.signature.dtype, key.signature.layout)
    lds = {
        name: -(-getattr(tight, name) // 8) * 8 + generator.choice([0, 8])
        for name in ("lda", "ldb", "ldc")
    }
    if key.algorithm.epilogue == "default":
        lds["ldc"] = n + generator.randint(0, 1)
    scalars = {"alpha": generator.choice([1, -0.5]), "beta": generator.choice([0, 0, 2])}
    return Problem(
        m, n, k, tight.dtype, tight.layout, batch=generator.choice([1, 1, 3]), **lds, **scalars
    )


@pytest.mark.usefixtures("_compiled")
@pytest.mark.parametrize("key", sample_keys(), ids=str)
def test_ragged_padded_batched_and_scaled_problems_are_exact(torch, key):
    generator, kernel = random.Random(key.id), Kernel(key)
    torch.manual_seed(0)
    many_tiles = Problem(
        4104, 3080, 520 * key.signature.split_k, key.signature.dtype, key.signature.layout, beta=1
    )
    for problem in [*(random_problem(generator, key) for _ in range(12)), many_tiles]:
        a, b, c = tensors(torch, problem)
        expected = expected_product(problem, a, b, c)
        kernel.run(a, b, c, problem)
        assert torch.equal(c, expected), problem
        lines = c.as_strided((problem.batch * problem.m, problem.ldc), (problem.ldc, 1))
        assert lines[:, problem.n :].isnan().all(), problem


def test_split_k_is_right_after_the_first_and_the_fiftieth_launch(torch):
    kernel = Kernel(KernelKeyBuilder().tile(16, 64, 64).split_k(8).build("sm90"))
    problem = Problem(16, 256, 16384)
    a, b, c = tensors(torch, problem)
    expected = expected_product(problem, a, b, c)
    c.fill_(123)
    for _ in range(50):
        kernel.run(a, b, c, problem)
        assert torch.equal(c, expected)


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
    shifted = torch.zeros(64 * 64 + 1, dtype=torch.half, device="cuda")[1:].view(64, 64)
    with pytest.raises(NoKernelError, match="aligned to 16 bytes"):
        dispatcher.select_kernel(problem).run(shifted, b, c, problem)
    dispatcher.launch(shifted.copy_(a[0]), b, c, problem)
    assert torch.equal(c, expected_product(problem, a, b, c))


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
