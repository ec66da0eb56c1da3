"""Fused epilogues and elementwise problems, against NumPy."""

from functools import partial

import numpy as np
import pytest

from cktune import (
    ConvProblem,
    Dispatcher,
    ElementwiseProblem,
    InputError,
    Kernel,
    KernelKeyBuilder,
    Problem,
)
from cktune.kernels.reflection import describe, instance_of
from cktune.runtime.discovery import open_device
from tests.amd import amd_compilers
from tests.support import CPU, cpu_kernel
from tests.tensors import assert_right, case_of, on_device

EVERY_SPREAD = "gelu(acc / 8 + bias) * d0 - col1"
TILE = KernelKeyBuilder().pipeline("compv3").tile(32, 32, 32)
PORTABLE = {
    "plain": TILE.dtype("bf16"),
    "split": TILE.dtype("fp16").layout("crr").split_k(2).epilogue("default"),
    "stream": TILE.dtype("fp8").persistent().stream_k(),
}


def fused_problems(key):
    types, scale = key.variant.fields, "row" if key.signature.dtype.is_float8 else "none"
    yield Problem(37, 48, 160, **types, epilogue=EVERY_SPREAD, scale=scale)
    yield Problem(40, 21, 99, **types, epilogue=EVERY_SPREAD, batch=3, alpha=2, beta=-1, ldc=23)


@pytest.mark.parametrize(("dtype", "split_k"), [("fp32", 1), ("bf16", 3)])
def test_the_cpu_family_fuses_row_column_and_full_tensors(dtype, split_k):
    kernel = cpu_kernel(dtype, split_k=split_k)
    for problem in fused_problems(kernel.key):
        assert_right(partial(kernel.run, device="cpu"), problem)


@pytest.mark.parametrize("name", PORTABLE)
def test_the_tile_family_fuses_them_once_however_k_is_divided(name):
    kernel = Kernel(PORTABLE[name].build("gfx942"))
    for problem in fused_problems(kernel.key):
        assert_right(partial(kernel.run, device="emu:gfx942"), problem, arch="gfx942")


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_fused_kernels_compile_for_amd(arch):
    kernel = Kernel(PORTABLE["split"].build(arch))
    source = kernel.source(next(fused_problems(kernel.key)))
    formula = Kernel(KernelKeyBuilder().pipeline("elementwise").build(arch))
    for each in (source, formula.source(ELEMENTWISE[0])):
        assert amd_compilers(arch)[0].compile(each.text).resources.spills == 0


ELEMENTWISE = [
    ElementwiseProblem("exp(a + b)", (20, 10, 3)),
    ElementwiseProblem("silu(x)", 1001, "bf16"),
    ElementwiseProblem("select(col0 > 0, x * bias, y - z)", (3, 5, 24), "fp16"),
]


def dispatched(dispatcher):
    def run(a, b, c, problem, scales=None, d_tensors=None):
        return dispatcher.run_fused(a, b, c, d_tensors, problem, scales=scales)

    return run


@pytest.mark.parametrize("problem", ELEMENTWISE, ids=str)
@pytest.mark.parametrize(("device", "offset"), [("cpu", 0), ("emu:gfx942", 1)])
def test_the_dispatcher_runs_an_elementwise_problem(problem, device, offset):
    run = dispatched(Dispatcher(device=device))
    assert_right(run, problem, offset=offset)
    assert_right(on_device(run, device), problem, offset=offset)  # From raw addresses.


def test_one_misaligned_d_tensor_takes_a_narrower_kernel():
    problem, dispatcher = ElementwiseProblem("a + b + d", 4096), Dispatcher(device="emu:gfx942")
    a, b, c, _, _ = case_of(problem)
    d = case_of(problem, offset=1)[3]["d"]
    dispatcher.run_fused(a, b, c, [d], problem)
    np.testing.assert_array_equal(c, a + b + d)


def test_tile_and_vector_width_each_change_an_elementwise_kernel():
    builder = KernelKeyBuilder().pipeline("elementwise").dtype("fp32")
    kernels = [Kernel(builder.tile(*tile).build(CPU)) for tile in ((1, 4, 1), (2, 4, 1), (1, 8, 1))]
    assert len({kernel.source().text.partition("cktune_instance")[0] for kernel in kernels}) == 3
    assert describe(kernels[1]).instance == instance_of(kernels[1].key)


@pytest.mark.gpu("any")
def test_a_gpu_agrees_with_numpy():
    arch = open_device().model.arch
    for kernel in (Kernel(PORTABLE[name].build(arch)) for name in ("plain", "split")):
        for problem in fused_problems(kernel.key):
            assert_right(on_device(kernel.run), problem, arch=arch)
    for problem in ELEMENTWISE:
        for offset in (0, 1):
            assert_right(on_device(dispatched(Dispatcher())), problem, offset=offset)


def test_d_tensors_come_by_name_or_sorted_and_wrong_ones_are_refused():
    problem, dispatcher = (
        Problem(8, 16, 4, "fp32", epilogue="acc * d0 + bias"),
        Dispatcher(device="cpu"),
    )
    a, b, c, d, expected = case_of(problem)
    bias, full = d["bias"][0], d["d0"]
    for given in ([bias, full], {"d0": full, "bias": bias}):
        c[...] = 0
        dispatcher.launch_fused(a, b, c, given, problem)
        np.testing.assert_array_equal(c, expected)
    assert dispatcher.validate(a, b, c, problem, d_tensors=d)
    assert not dispatcher.validate(a, b, c, problem, d_tensors=[bias + 1, full])
    for given, cause in (
        (None, r"takes \[bias, d0\]"),
        ({"bias": bias, "d1": full}, r"takes \[bias, d0\]"),
        ([full, bias], "bias has shape"),
        ([bias.astype(np.float16), full], "bias is float16"),
        ([bias, c], "C overlaps d0"),
    ):
        with pytest.raises(InputError, match=cause):
            dispatcher.run_fused(a, b, c, given, problem)
    with pytest.raises(InputError, match="takes none"):
        dispatcher.run_fused(a, b, c, [bias], Problem(8, 16, 4, "fp32"))


def test_a_convolutions_tensors_come_with_either_order_of_axes():
    problem, dispatcher = ConvProblem(2, 3, 4, (5, 6), 2, dtype="fp32"), Dispatcher(device="cpu")
    x, w, y, _, expected = case_of(problem)
    dispatcher.run(*(tensor.transpose(0, 2, 3, 1) for tensor in (x, w, y)), problem)
    np.testing.assert_array_equal(y, expected)
    with pytest.raises(
        InputError, match=r"A has shape \(2, 3, 5, 6\) and strides \(90, 30, 6, 1\)"
    ):
        dispatcher.run(np.ascontiguousarray(x), w, y, problem)
