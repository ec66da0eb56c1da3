import ctypes
import mmap
import os
import random
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cktune import ConvProblem, Dispatcher, Kernel, KernelKeyBuilder, Problem, host
from cktune.model.arch import architectures
from cktune.model.types import GEMM_LAYOUTS
from cktune.runtime.buffers import numpy_type
from tests.support import CPU, assert_computes, cpu_kernel, operands, product
from tests.tensors import assert_right, random_convolution

ARCHS = [arch.name for arch in architectures().values() if host.runs(arch)]
CASES = [
    (arch, dtype, layout, split_k)
    for arch in ARCHS
    for dtype, layout, split_k in zip(
        ("fp32", "fp16", "bf16", "fp16"), GEMM_LAYOUTS, (1, 1, 3, 1), strict=True
    )
]


@pytest.mark.parametrize(("arch", "dtype", "layout", "split_k"), CASES)
@settings(max_examples=30)
@given(st.data())
def test_any_shape_padding_and_scale_is_exact(arch, dtype, layout, split_k, data):
    m, n, k = (data.draw(st.integers(split_k, 150)) for _ in range(3))
    tight = Problem(m, n, k, dtype, layout)
    lds = {
        name: getattr(tight, name) + data.draw(st.integers(0, 3)) for name in ("lda", "ldb", "ldc")
    }
    alpha, beta = data.draw(st.sampled_from([(1, 0), (-0.5, 0), (2, 1)]))
    problem = Problem(
        m, n, k, dtype, layout, batch=data.draw(st.integers(1, 3)), alpha=alpha, beta=beta, **lds
    )
    assert_computes(cpu_kernel(dtype, layout, split_k=split_k, arch=arch).run, problem)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize("sizes", [(256, 256, 4097), (64, 64, 1), (64, 64, 7), (64, 1, 64)])
def test_remainders_and_degenerate_sizes(dtype, sizes):
    assert_computes(cpu_kernel(dtype).run, Problem(*sizes, dtype))


def test_a_k_too_short_to_split_is_declined_with_the_reason():
    assert "too short for 3 slices" in cpu_kernel(split_k=3).why_not(Problem(64, 64, 1, "fp32"))


def test_split_k_over_junk_is_right_after_the_first_and_the_fiftieth_launch():
    problem, kernel, dispatcher = (
        Problem(16, 256, 16384),
        cpu_kernel("fp16", split_k=4),
        Dispatcher(device="cpu"),
    )
    a, b, c = operands(problem)
    expected = product(problem, a, b, c).astype(c.dtype)
    c[...] = 123
    for _ in range(50):
        dispatcher.run_explicit(kernel.id, a, b, c, problem)
        np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("dtype", "layout"), [("fp16", "ccr"), ("bf16", "rcr")])
@pytest.mark.parametrize("alpha", [1, 1.337, 2**-7])
def test_every_16_bit_value_converts_as_numpy_converts_it(arch, dtype, layout, alpha):
    b = np.arange(1 << 16, dtype=np.uint16).view(numpy_type(cpu_kernel(dtype).key.signature.dtype))[
        None
    ]
    a, c = np.ones((1, 1), b.dtype), np.empty_like(b)
    cpu_kernel(dtype, layout, arch=arch).run(
        a, b, c, Problem(1, 1 << 16, 1, dtype, layout, alpha=alpha)
    )
    with np.errstate(all="ignore"):
        expected = (b.astype(np.float32) * np.float32(alpha)).astype(b.dtype)
        np.testing.assert_array_equal(c.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("layout", GEMM_LAYOUTS)
def test_nothing_is_read_past_the_end_of_an_operand(layout):
    problem, mappings, addresses = Problem(13, 21, 19, "fp32", layout), [], []
    for matrix in problem.matrices:
        mappings.append(mmap.mmap(-1, 2 * mmap.PAGESIZE))
        fence = ctypes.addressof(ctypes.c_char.from_buffer(mappings[-1])) + mmap.PAGESIZE
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), mmap.PAGESIZE, 0) == 0
        addresses.append(fence - matrix.span_bytes)
    assert cpu_kernel(layout=layout).run(*addresses, problem) > 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_a_working_thread_pool():
    kernel, problem = cpu_kernel(), Problem(200, 200, 50, "fp32")
    assert_computes(kernel.run, problem)
    if (child := os.fork()) == 0:
        try:
            assert_computes(kernel.run, problem)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


_ARM_MAIN = """
#include <cstdio>
#include <cstdlib>
int main() {
  static Element a[37 * 45], b[45 * 70], c[37 * 70];
  fread(a, sizeof a, 1, stdin), fread(b, sizeof b, 1, stdin);
  host::this_block = {0, 2, aligned_alloc(64, 1 << 20)};
  for (; host::this_block.index < 2; ++host::this_block.index) {
    cpu::gemm(a, b, nullptr, 37, 70, 45, 45, 45, 0, 0, {c, 70, 0, 1, 0}, {});
  }
  fwrite(c, sizeof c, 1, stdout);
}
"""


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_the_arm_kernels_are_exact_under_emulation(dtype, tmp_path):
    compiler, emulator = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    if not (compiler and emulator):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    text = cpu_kernel(dtype, arch="neon").source().text + _ARM_MAIN
    command = [compiler, "-std=c++17", "-O2", "-static", "-x", "c++", "-", "-o", tmp_path / "gemm"]
    subprocess.run(command, input=text.encode(), check=True)
    a, b, c = operands(problem := Problem(37, 70, 45, dtype))
    done = subprocess.run(
        [emulator, tmp_path / "gemm"],
        input=a.tobytes() + b.T.tobytes(),
        capture_output=True,
        check=True,
    )
    found = np.frombuffer(done.stdout, c.dtype).reshape(c.shape)
    np.testing.assert_array_equal(found, product(problem, a, b, c).astype(c.dtype))


@pytest.mark.parametrize("layout", ["rcr", "rrr"])
@pytest.mark.parametrize("sizes", [(1, 1, 3), (1, 131, 1031), (2, 64, 64), (3, 70, 37)])
def test_few_rows_are_exact_with_no_packing(layout, sizes):
    padded = {"lda": sizes[2] + 1, "ldb": max(sizes[1:]) + 3}
    problem = Problem(*sizes, "bf16", layout, batch=2, beta=2, **padded)
    assert_computes(cpu_kernel("bf16", layout, split_k=3).run, problem)


@pytest.mark.parametrize(
    ("direction", "layout", "dtype"),
    [("fwd", "nhwgc", "fp32"), ("bwd_data", "ndhwgc", "bf16"), ("bwd_weight", "nwgc", "fp16")],
)
def test_seeded_depthwise_layers_are_right(direction, layout, dtype):
    builder = KernelKeyBuilder().pipeline("depthwise").direction(direction).layout(layout)
    kernel, generator = Kernel(builder.dtype(dtype).tile(32, 32, 1).build(CPU)), random.Random(0)
    for _ in range(20):
        assert_right(kernel.run, random_convolution(generator, kernel.key, (1,), (1, 5, 32, 70)))


def test_an_untuned_depthwise_layer_takes_the_depthwise_pipeline():
    problem = ConvProblem(8, 1, 1, (28, 28), 3, g=96, pad=1, dtype="fp32")
    assert Dispatcher(device="cpu").select_kernel(problem).key.algorithm.pipeline == "depthwise"
