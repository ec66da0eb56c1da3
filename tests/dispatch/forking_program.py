"""Forks while another thread is inside cktune, and fails unless each child gets a right product.

It is a program of its own, since a fork that goes wrong can hang the parent too.
Usage: python -m tests.dispatch.forking_program SCENARIO
"""

import os
import signal
import sys
import threading
import traceback

from cktune import Dispatcher, Kernel, KernelKeyBuilder, Problem, Registry
from cktune.compile import cache
from tests.support import assert_computes, cpu_kernel, operands

PROBLEM = Problem(200, 200, 200, "fp32")
FORKS = 10
HANG_SECONDS = 60


def assert_passes_in_child(check):
    if os.fork() == 0:
        signal.alarm(HANG_SECONDS)
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.wait()[1] == 0, "the child failed or hung"


def fork_during(launch, check):
    """`launch` repeats in another thread, which spends nearly all its time inside a kernel."""
    launched, finished = threading.Event(), threading.Event()

    def repeat():
        while not finished.is_set():
            launch()
            launched.set()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    for _ in range(FORKS):
        launched.clear()
        launched.wait()
        assert_passes_in_child(check)
    finished.set()
    thread.join()


def fork_during_launches(dispatcher, problem=PROBLEM):
    arrays = operands(problem)
    fork_during(
        lambda: dispatcher.launch(*arrays, problem),
        lambda: assert_computes(dispatcher.launch, problem),
    )


def dispatcher_of(kernel, device="cpu"):
    registry = Registry()
    registry.register_kernel(kernel)
    return Dispatcher(registry, device=device)


def kernel_with_workspace():
    fork_during_launches(dispatcher_of(cpu_kernel(split_k=2)))


def vendor_library():
    dispatcher = Dispatcher(device="cpu")
    dispatcher.set_heuristic(lambda problem: ["vendor"])
    assert dispatcher.select_kernel(PROBLEM).id == "vendor"
    fork_during_launches(dispatcher)


def emulator():
    builder = KernelKeyBuilder().pipeline("compv3").tile(32, 32, 32)
    dispatcher = dispatcher_of(Kernel(builder.build("gfx942")), "emu:gfx942")
    fork_during_launches(dispatcher, Problem(32, 32, 64))


def first_launch():
    """The other thread is stopped in each compilation: the kernel's, and the thread pool's."""
    dispatcher, compiled = dispatcher_of(cpu_kernel()), cache.compiled
    meeting = threading.Barrier(2)

    def stopping(source):
        code = compiled(source)
        if threading.current_thread() is thread:
            meeting.wait()
            meeting.wait()
        return code

    cache.compiled = stopping
    arguments = dispatcher.launch, PROBLEM
    thread = threading.Thread(target=assert_computes, args=arguments, daemon=True)
    thread.start()
    for _ in range(2):
        meeting.wait()
        assert_passes_in_child(lambda: assert_computes(*arguments))
        meeting.wait()
    thread.join()


def patched_layer():
    import torch

    import cktune.torch
    from tests.pytorch.samples import ranking_of, taken, whole, whole_layer

    torch.set_num_threads(1)  # PyTorch's own OpenMP threads do not survive a fork.
    layer, x = whole_layer(n=200, k=200).requires_grad_(False), whole(200, 200)
    expected, kernel = layer(x), cpu_kernel().id
    cktune.torch.patch(layer, ranking_of({PROBLEM: kernel}), always=True)

    def check():
        assert torch.equal(layer(x), expected)
        assert list(taken(layer)) == [(PROBLEM, kernel)]

    fork_during(lambda: layer(x), check)


if __name__ == "__main__":
    signal.alarm(4 * HANG_SECONDS)
    globals()[sys.argv[1]]()
