import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cktune import (
    Dispatcher,
    GpuBuffer,
    InputError,
    Kernel,
    NoKernelError,
    Priority,
    Problem,
    Registry,
    SelectionStrategy,
    fp16_rcr,
)
from cktune.compile import cache
from cktune.runtime.cpu import CpuDevice
from cktune.runtime.workspaces import Workspaces
from tests.faulty import Faulty
from tests.support import assert_computes, cpu_kernel, operands, product

PROBLEM = Problem(20, 30, 40, "fp32")
SMALL, LARGE, HALF = cpu_kernel(), cpu_kernel(tile=(96, 64, 32)), cpu_kernel("fp16")


def dispatcher_of(*kernels):
    registry = Registry()
    for kernel in kernels:
        registry.register_kernel(kernel)
    return Dispatcher(registry)


def test_first_fit_does_not_depend_on_the_order_of_registration():
    picks = {
        dispatcher_of(*order).select_kernel(PROBLEM)
        for order in itertools.permutations([SMALL, LARGE, HALF])
    }
    assert picks == {LARGE}


def test_a_kernel_registered_later_at_high_priority_takes_over():
    dispatcher = Dispatcher(device="cpu")
    assert_computes(dispatcher.run, PROBLEM)
    Registry.default().register_kernel(Faulty(each="sum = 7"), Priority.HIGH)
    a, b, c = operands(PROBLEM)
    dispatcher.launch(a, b, c, PROBLEM)
    assert (dispatcher.explain(PROBLEM).source, set(c.flat)) == ("priority", {7})


def test_a_heuristic_switches_the_strategy_and_skips_what_cannot_run():
    dispatcher = dispatcher_of(SMALL, LARGE, HALF)
    dispatcher.set_heuristic(lambda problem: ["unknown", HALF.id, SMALL.id])
    selection = dispatcher.explain(PROBLEM)
    assert (selection.kernel, selection.source) == (SMALL, "heuristic")
    assert [name for name, _ in selection.skipped] == ["unknown", HALF.id]
    dispatcher.set_strategy(SelectionStrategy.FIRST_FIT)
    assert dispatcher.select_kernel(PROBLEM) is LARGE


def test_the_fall_back_to_first_fit_is_visible():
    dispatcher = dispatcher_of(SMALL)
    dispatcher.set_heuristic(lambda problem: ["unknown"])
    with pytest.warns(UserWarning, match="first fit. unknown: it is not registered"):
        assert dispatcher.explain(PROBLEM).source == "first_fit"


def test_invalid_and_unserved_problems_select_nothing_and_raise_by_name():
    dispatcher, invalid, unserved = dispatcher_of(SMALL), Problem(0, 1, 1, "fp32"), Problem(2, 3, 4)
    assert dispatcher.select_kernel(invalid) is dispatcher.select_kernel(unserved) is None
    with pytest.raises(InputError, match="0x1x1"):
        dispatcher.prepare([invalid])
    for call in (dispatcher.run, dispatcher.launch):
        with pytest.raises(NoKernelError, match="2x3x4 fp16 rcr"):
            call(*operands(unserved), unserved)


def test_run_explicit_runs_that_kernel_or_names_it():
    wrong = Faulty(each="sum = 7")
    dispatcher, (a, b, c) = dispatcher_of(LARGE, wrong, HALF), operands(PROBLEM)
    assert dispatcher.run_explicit(wrong.id, a, b, c, PROBLEM) > 0
    assert not dispatcher.validate(a, b, c, PROBLEM)
    for name in (SMALL.id, HALF.id):
        with pytest.raises(NoKernelError, match=name):
            dispatcher.run_explicit(name, a, b, c, PROBLEM)


def test_selecting_for_a_gpu_needs_none():
    kernel = Kernel(fp16_rcr(128, 128, 64, "sm90"))
    assert dispatcher_of(kernel).select_kernel(Problem(64, 64, 64)) is kernel


def test_after_prepare_a_launch_neither_compiles_nor_allocates(monkeypatch):
    dispatcher = dispatcher_of(cpu_kernel(split_k=2))
    dispatcher.prepare([PROBLEM])
    monkeypatch.delattr(cache, "compiled")
    monkeypatch.delattr(CpuDevice, "allocate")
    assert_computes(dispatcher.launch, PROBLEM)


def test_a_misaligned_operand_passes_over_a_kernel_that_needs_alignment():
    aligned = Faulty(alignment=16, each="sum = 7")
    dispatcher, (a, b, c) = dispatcher_of(aligned, SMALL), operands(PROBLEM)
    dispatcher.set_heuristic(lambda problem: [aligned.id, SMALL.id])
    shifted = np.zeros(a.size + 1, a.dtype)[1:].reshape(a.shape)
    shifted[...] = a
    dispatcher.run(shifted, b, c, PROBLEM)
    np.testing.assert_array_equal(c, a @ b)
    with pytest.raises(NoKernelError, match="aligned to 16 bytes"):
        aligned.run(shifted, b, c, PROBLEM)


def test_threads_share_a_dispatcher_and_its_workspace():
    dispatcher = dispatcher_of(cpu_kernel(split_k=2))
    problems = [Problem(60 + seed % 3, 70, 80, "fp32") for seed in range(200)]
    with ThreadPoolExecutor(6) as pool:
        list(
            pool.map(
                assert_computes, itertools.repeat(dispatcher.launch), problems, itertools.count()
            )
        )


def test_each_threads_own_default_stream_has_its_own_workspace():
    workspaces, per_thread_stream = Workspaces(CpuDevice()), 2
    with ThreadPoolExecutor(1) as other:
        for stream, is_shared in ((0, True), (per_thread_stream, False)):
            theirs = other.submit(workspaces.reserve, 64, stream).result()
            assert (workspaces.reserve(64, stream) == theirs) is is_shared


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [OnlyDlpack, lambda array: array.ctypes.data])
def test_dlpack_producers_and_raw_addresses_are_used_in_place(wrap):
    assert_computes(lambda *arguments: SMALL.run(*map(wrap, arguments[:3]), arguments[3]), PROBLEM)


def test_buffers_are_operands():
    a, b, c = operands(PROBLEM)
    buffers = [GpuBuffer.from_host(array, "cpu") for array in (a, b.T, c)]
    SMALL.run(*buffers, PROBLEM)
    np.testing.assert_array_equal(buffers[2].copy_to_host(c), product(PROBLEM, a, b, c))


def test_torch_tensors_are_checked_on_every_call():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    dispatcher, problem = Dispatcher(device="cpu"), Problem(8, 24, 16, "bf16")
    for weights in (lambda w: w, lambda w: w.T, torch.nn.Parameter):
        x, w = torch.randint(-3, 4, (8, 16)).bfloat16(), torch.randint(-3, 4, (24, 16)).bfloat16()
        y = torch.empty(8, 24, dtype=torch.bfloat16)
        assert Problem.from_ab(x, w.T) == problem
        dispatcher.launch(x, weights(w), y, problem)
        assert torch.equal(y, x @ w.T)
    for bad in (x.half(), x[:4], x.T.contiguous().T, x.to("meta")):
        with pytest.raises(InputError, match="do not fit"):
            dispatcher.launch(bad, w, y, problem)


def test_operands_that_do_not_match_are_refused():
    a, b, c = operands(PROBLEM)
    frozen = c.copy()
    frozen.flags.writeable = False
    for given, message in [
        ((a.astype(np.float64), b, c), "A is float64, not float32"),
        ((a, np.ascontiguousarray(b), c), "B has shape"),
        ((a, b, c[:-1]), "C has shape"),
        ((a, b, frozen), "read-only"),
        ((a.tolist(), b, c), "A is a list"),
        ((0, b, c), "null"),
        ((a, b, GpuBuffer(8, "cpu")), "C has 8 bytes"),
        ((a, b, a.ctypes.data + 4), "C overlaps A"),
    ]:
        with pytest.raises(InputError, match=message):
            SMALL.run(*given, PROBLEM)


def test_column_slices_of_one_matrix_do_not_count_as_overlapping():
    a, b, _ = operands(PROBLEM)
    wide = np.hstack([a, np.zeros((20, 30), a.dtype)])
    SMALL.run(wide[:, :40], b, wide[:, 40:], Problem(20, 30, 40, "fp32", lda=70, ldc=70))
    np.testing.assert_array_equal(wide[:, 40:], a @ b)
