"""A dispatcher verifies a user's kernel on a problem before it first uses it there."""

import pytest

from cktune import Dispatcher, InputError, NoKernelError, Problem, Registry
from cktune.runtime.cpu import CpuDevice
from tests.own_kernels import host_source, write_set
from tests.support import CPU, assert_computes, cli, cpu_kernel

EVEN, RAGGED = Problem(8, 8, 8, "fp32"), Problem(8, 8, 11, "fp32")
DROPS_THE_TAIL = host_source(depth="k / 4 * 4")


def registry_of(path, *others):
    registry = Registry()
    registry.register_set(path, CPU)
    for kernel in others:
        registry.register_kernel(kernel)
    return registry


def test_it_serves_only_the_problems_on_which_it_is_right(tmp_path):
    dispatcher = Dispatcher(registry_of(write_set(tmp_path, DROPS_THE_TAIL), cpu_kernel()))
    with pytest.warns(UserWarning, match="user_multiply.* is not used for .*: it is wrong"):
        assert_computes(dispatcher.run, RAGGED)
    assert dispatcher.select_kernel(RAGGED).id == cpu_kernel().id
    assert_computes(dispatcher.run, EVEN)
    assert dispatcher.select_kernel(EVEN).id.startswith("user_")


@pytest.mark.filterwarnings("ignore:.*is not used for")
def test_with_no_other_kernel_the_call_is_refused_with_the_fault(tmp_path):
    dispatcher = Dispatcher(registry_of(write_set(tmp_path, DROPS_THE_TAIL)))
    with pytest.raises(NoKernelError, match="it is wrong on small integers"):
        dispatcher.prepare(RAGGED)


@pytest.mark.filterwarnings("ignore:Nothing is ranked")
def test_a_winner_that_was_broken_after_it_was_ranked_is_passed_over(capsys, tmp_path):
    ranking, path = tmp_path / "r.json", write_set(tmp_path)
    options = "--dtype", "fp32", "--device", "cpu", "--no-vendor"
    assert cli(capsys, "bench", "8x8x11", *options, "--set", path, "-o", ranking).code == 0
    write_set(tmp_path, DROPS_THE_TAIL)
    dispatcher = Dispatcher.from_ranking(ranking, registry_of(path, cpu_kernel()))
    with pytest.warns(UserWarning, match="is not used for"):
        assert_computes(dispatcher.run, RAGGED)


def test_one_that_is_mended_and_registered_again_is_used(tmp_path):
    registry = registry_of(write_set(tmp_path, DROPS_THE_TAIL), cpu_kernel())
    dispatcher = Dispatcher(registry)
    with pytest.warns(UserWarning, match="is not used for"):
        dispatcher.prepare(RAGGED)
    registry.clear()
    registry.register_set(write_set(tmp_path), CPU)
    assert_computes(dispatcher.run, RAGGED)


def test_it_is_verified_once_for_each_problem(tmp_path):
    log = tmp_path / "calls"
    counted = host_source(f'FILE* log = fopen("{log}", "a"); fputc(0, log); fclose(log)')
    dispatcher = Dispatcher(registry_of(write_set(tmp_path, f"#include <cstdio>\n{counted}")))
    dispatcher.select_kernel(EVEN)
    assert log.stat().st_size == 2  # One launch for each pass.
    for _ in range(3):
        assert_computes(dispatcher.run, EVEN)
    assert log.stat().st_size == 5


def test_one_that_there_is_no_room_to_verify_is_passed_over(tmp_path, monkeypatch):
    def refuse(device, size):
        raise InputError("cpu has no room.")

    dispatcher = Dispatcher(registry_of(write_set(tmp_path), cpu_kernel()))
    monkeypatch.setattr(CpuDevice, "allocate", refuse)
    with pytest.warns(UserWarning, match="cannot be verified: cpu has no room"):
        assert dispatcher.select_kernel(EVEN).id == cpu_kernel().id


def test_pytorch_does_not_lend_it_to_a_smaller_m(tmp_path, monkeypatch, capsys):
    torch = pytest.importorskip("torch", reason="tests PyTorch's operators")
    from cktune.torch import linear, prepare, router

    monkeypatch.setattr(router, "_routers", {router.SHARED: router.Router()})
    ranking, path = tmp_path / "r.json", write_set(tmp_path, host_source("m = m / 4 * 4"))
    monkeypatch.setitem(Registry._shared, "default", registry_of(path))
    options = "--dtype", "fp32", "--device", "cpu", "--no-vendor"
    assert cli(capsys, "bench", "8x16x32", *options, "--set", path, "-o", ranking).code == 0
    prepare(ranking)
    x, weight = torch.full((7, 32), 3.0), torch.ones(16, 32)
    assert (linear(x, weight) == 96).all()
