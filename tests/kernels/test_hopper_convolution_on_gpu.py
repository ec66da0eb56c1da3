"""The emulator's cases of convolutions and fused epilogues, on the hardware."""

import pytest

from cktune import ConvProblem, Problem
from cktune.measure.compiler_pool import compile_all
from cktune.ops.gemm import GEMM
from tests.kernels.convolution_cases import assert_pytorch_agrees
from tests.kernels.test_hopper_emulated import CONVOLUTIONS, FUSED, at_the_limits, seeded_problems
from tests.tensors import assert_right, on_device

pytestmark = pytest.mark.gpu("sm90")

CASES = [*FUSED, *CONVOLUTIONS]


def problems_of(kernel, epilogue):
    """With offsets. The last has more tiles, or steps of K, than a GPU has multiprocessors."""
    signature = kernel.key.signature
    if signature.op == GEMM:
        depth = kernel.key.algorithm.tile.k * (signature.split_k + 1)
        large = Problem(2312, 2056, depth, **kernel.variant.fields, epilogue=epilogue)
    else:
        size = {1: (4100,), 2: (61, 67), 3: (13, 17, 19)}[signature.layout.rank]
        fields = {"direction": signature.direction, "dtype": signature.dtype, "epilogue": epilogue}
        window = 1, 2, kernel.key.algorithm.halo + 1 if kernel.key.algorithm.halo else 2
        large = ConvProblem(5, 64, 64, size, window[-len(size) :], pad=1, **fields)
    return [*seeded_problems(kernel, epilogue), (large, 0)]


@pytest.fixture(scope="module")
def _compiled():
    runs = [(case.values[0], each) for case in CASES for each, _ in problems_of(*case.values)]
    runs += at_the_limits()
    compile_all([kernel.source(problem) for kernel, problem in runs], lambda *_: None)


@pytest.mark.usefixtures("_compiled")
@pytest.mark.parametrize(("kernel", "epilogue"), CASES)
def test_seeded_problems_are_right(kernel, epilogue):
    for problem, offset in problems_of(kernel, epilogue):
        assert_right(on_device(kernel.run), problem, arch="sm90", offset=offset)
    torch = pytest.importorskip("torch", reason="agrees with NumPy, and has no PyTorch to compare")
    for problem, _ in problems_of(kernel, epilogue):
        assert_pytorch_agrees(torch, problem)


@pytest.mark.usefixtures("_compiled")
def test_whatever_is_accepted_at_tmas_limits_is_right():
    for kernel, problem in at_the_limits():
        assert_right(on_device(kernel.run), problem, arch="sm90")
