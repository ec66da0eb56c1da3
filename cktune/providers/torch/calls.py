"""PyTorch's calls as executables, which take addresses and a stream."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

from cktune.model.arch import Backend, rotation_bytes
from cktune.model.matrix import Form, Matrix, dense
from cktune.model.operands import Role
from cktune.model.plan import Slot, ceil_div
from cktune.model.problems import AnyProblem
from cktune.model.routed_problem import RoutedProblem
from cktune.ops.conv import CONV
from cktune.ops.gemm.problem import Problem
from cktune.providers.torch.convolution_search import BestOfSearches
from cktune.providers.torch.eager import EagerProgram, broadcast_form
from cktune.providers.torch.experts import RoutedProgram
from cktune.providers.torch.quantised import Method, QuantisedProgram, packed_for_int4_mm
from cktune.runtime.device import Device
from cktune.runtime.executable import Executable
from cktune.runtime.fork_safety import lock_delaying_fork
from cktune.runtime.torch_memory import TorchMemory, matrix_form
from cktune.runtime.torch_repacking import TorchRepack

_MOST_RESULTS = 256
_MOST_RESULTS_ON_AMD = 2048  # The Infinity Cache is several times as large as NVIDIA's L2.

_in_cpu_call = lock_delaying_fork()  # A child must not inherit a lock that a kernel holds.


def blas_call(torch: Any, device: Device, problem: Problem) -> Executable:
    """One call, with PyTorch's own defaults, that writes C itself."""
    memory, guard = TorchMemory(torch, device), _fork_guard(torch, device)
    alpha, beta = problem.alpha, problem.beta
    view_a, view_b, view_c = (
        memory.viewer(matrix, matrix_form(matrix, problem.batch)) for matrix in problem.matrices
    )
    biases = [memory.viewer(bias, dense((problem.n,))) for bias in problem.d_tensors]
    bias_slot = problem.operand("bias").slot if biases else 0
    plain, scaled = (torch.mm, torch.addmm) if problem.batch == 1 else (torch.bmm, torch.baddbmm)

    def call(addresses: Sequence[int], stream: int) -> None:
        a, b, c = view_a(addresses[0]), view_b(addresses[1]), view_c(addresses[2])
        with guard, memory.on_stream(stream):
            if biases:
                scaled(biases[0](addresses[bias_slot]), a, b, alpha=alpha, out=c)
            elif alpha == 1 and beta == 0:
                plain(a, b, out=c)
            else:
                scaled(c, a, b, beta=beta, alpha=alpha, out=c)

    def make_handles(stream: int) -> None:
        """The library's handle cannot be made during a graph capture."""
        with memory.on_stream(stream):
            square = torch.zeros(64, 64, dtype=torch.float16, device=memory.device)
            torch.mm(square, square)
            torch.addmm(square[0], square, square)  # With a bias it is another library.

    executable = Executable([call])
    if device.backend is not Backend.CPU:
        executable.warm_up = make_handles
    executable.warm_up_launches = 1
    return executable


def eager_call(torch: Any, device: Device, problem: AnyProblem) -> Executable:
    """For a convolution, a formula, or a GEMM that is more than one call."""
    memory = TorchMemory(torch, device)
    compute: Callable[..., Any] = EagerProgram(torch, memory.device, problem)
    if problem.op == CONV and device.backend is not Backend.CPU:
        compute = BestOfSearches(torch, device, problem, compute)
    return _copying_call(memory, device, problem, compute, partial(broadcast_form, problem))


def quantised_call(torch: Any, device: Device, problem: Problem, method: Method) -> Executable:
    memory, form_of, repack = TorchMemory(torch, device), partial(broadcast_form, problem), None
    if method is Method.PACKED_INT4_MM:
        weights = {x: form_of(x.tensor) for x in problem.operands if x.role is Role.CONSTANT}
        repack = TorchRepack(memory, weights, packed_for_int4_mm, "PyTorch's int4 packing")
    compute = QuantisedProgram(memory.device, problem, method)
    return _copying_call(memory, device, problem, compute, form_of, repack)


def routed_call(torch: Any, device: Device, problem: RoutedProblem) -> Executable:
    memory, compute = TorchMemory(torch, device), RoutedProgram(problem)
    return _copying_call(memory, device, problem, compute, lambda x: (x.shape, x.strides))


def _copying_call(
    memory: TorchMemory,
    device: Device,
    problem: AnyProblem,
    compute: Callable[[dict[int, Any]], Any],
    form_of: Callable[[Matrix], Form],
    repack: TorchRepack | None = None,
) -> Executable:
    """The calls that a PyTorch program would make, and then a copy of their result into C."""
    guard = _fork_guard(memory.torch, device)
    views = {x.slot: memory.viewer(x.tensor, form_of(x.tensor)) for x in problem.operands}
    sizes = {operand.slot: operand.tensor.span_bytes for operand in problem.operands}
    if repack:
        views[repack.slot], sizes[repack.slot] = repack.prepared_at, repack.bound.plan.size
    held = results_held(device, problem)
    results: deque[Any] = deque()

    def tensors_at(addresses: Sequence[int]) -> dict[int, Any]:
        return {slot: view(addresses[slot]) for slot, view in views.items()}

    def call(addresses: Sequence[int], stream: int) -> None:
        tensors = tensors_at(addresses)
        with guard, memory.on_stream(stream), memory.without_autocast():
            tensors[Slot.C].copy_(compute(tensors))

    def call_without_copy(addresses: Sequence[int], stream: int) -> None:
        if len(results) > held:
            results.popleft()
        with memory.on_stream(stream):
            results.append(compute(tensors_at(addresses)))

    def warm_up(stream: int) -> None:
        """Searching for an algorithm and making constants cannot be captured in a graph."""
        with memory.on_stream(stream):
            scratch = {slot: memory.zero_bytes(size) for slot, size in sizes.items()}
            slots = range(max(scratch) + 1)
            addresses = [scratch[slot].data_ptr() if slot in scratch else 0 for slot in slots]
            call(addresses, stream)

    executable, without_copy = Executable([call]), Executable([call_without_copy])
    if device.backend is not Backend.CPU:
        executable.warm_up = warm_up
    executable.repacks = without_copy.repacks = [repack.bound] if repack else []
    executable.without_copy = without_copy
    executable.warm_up_launches, without_copy.warm_up_launches = 1, 2 * held + 2
    return executable


def results_held(device: Device, problem: AnyProblem) -> int:
    """Results are held for a while, so that they go round cold memory as C's copies do."""
    rotation = rotation_bytes(device.model.arch, device.reported_cache_bytes)
    most = _MOST_RESULTS_ON_AMD if device.backend is Backend.HIP else _MOST_RESULTS
    return min(ceil_div(rotation, problem.bytes_moved), most)


def _fork_guard(torch: Any, device: Device) -> AbstractContextManager[Any]:
    if device.backend is not Backend.CPU:
        return nullcontext()
    _use_one_thread_after_forks(torch)
    return _in_cpu_call


@cache
def _use_one_thread_after_forks(torch: Any) -> None:
    """GNU OpenMP's threads do not survive a fork, and a child would wait for them for ever."""
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
