"""The self-test: a sample of every family that the device has, on problems made to suit each."""

from collections.abc import Sequence

from cktune.kernels.families import Space, served_archs, space_of, spaces
from cktune.kernels.kernel import Kernel
from cktune.kernels.key import KernelKey
from cktune.kernels.sampling import covering_sample, instruction_tiles
from cktune.model.operation_registry import operation_names
from cktune.model.problems import AnyProblem
from cktune.model.workload import NamedProblem
from cktune.tuning.candidates import CandidateSource

_FEWEST_KERNELS = 16


def self_test(arch: str) -> tuple[list[NamedProblem], CandidateSource]:
    """Each problem is named after the family whose kernel runs it."""
    kernels: dict[AnyProblem, list[Kernel]] = {}
    workload = []
    served = [op for op in operation_names() if arch in served_archs(op)]
    for space in (space for op in served for space in spaces(arch, op)):
        name, size = space.family.self_test(space.op)
        for kernel in map(
            Kernel, covering_sample(space, size or _sample_size(space), _has_a_problem)
        ):
            for problem in filter(kernel.supports, problems_for(kernel.key)):
                if problem not in kernels:
                    workload.append(NamedProblem(name, problem))
                kernels.setdefault(problem, []).append(kernel)
    return workload, kernels.__getitem__


def _sample_size(space: Space) -> int:
    return max(_FEWEST_KERNELS, len(instruction_tiles(space)) + 3)


def _has_a_problem(key: KernelKey) -> bool:
    return any(map(Kernel(key).supports, problems_for(key)))


def problems_for(key: KernelKey) -> Sequence[AnyProblem]:
    return space_of(key).family.self_test_problems(key)
