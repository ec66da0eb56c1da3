"""The cases on which kernels usually break, made by disturbing one problem at a time."""

from collections.abc import Iterable, Iterator, Sequence

from cktune.kernels.kernel import Kernel
from cktune.model.operation_registry import operation_named
from cktune.model.problems import AnyProblem
from cktune.model.workload import Conditions, NamedProblem

_REPEATS = 50


def plain_problems(kernels: Iterable[Kernel]) -> list[AnyProblem]:
    """One for each variant."""
    variants = dict.fromkeys(kernel.variant for kernel in kernels)
    return [operation_named(variant.op).example(variant) for variant in variants]


def edge_cases(problems: Sequence[AnyProblem]) -> dict[Conditions, list[NamedProblem]]:
    cases: dict[Conditions, dict[AnyProblem, NamedProblem]] = {}
    for base in problems:
        for name, problem, conditions in _disturbed(base):
            if problem.is_valid():
                cases.setdefault(conditions, {}).setdefault(problem, NamedProblem(name, problem))
    return {conditions: list(found.values()) for conditions, found in cases.items()}


def _disturbed(base: AnyProblem) -> Iterator[tuple[str, AnyProblem, Conditions]]:
    yield "plain", base, Conditions()
    for name, problem in base.operation.edge_cases(base):
        yield name, problem, Conditions()
    yield "misaligned", base, Conditions(offset=1)
    yield "repeated", base, Conditions(repeats=_REPEATS)
