"""The problems that stand for a kernel of a grouped GEMM or an expert layer."""

from cktune.kernels.key import KernelKey
from cktune.model.operation_registry import operation_named
from cktune.model.routed_problem import RoutedProblem
from cktune.ops.moe.problem import Gate, MoeProblem


def nominal_problem(key: KernelKey) -> RoutedProblem:
    problem: RoutedProblem = operation_named(key.signature.op).example(key.variant)
    return problem


def self_test_problems(key: KernelKey) -> list[RoutedProblem]:
    """One with ragged rows, and for a layer everything that its epilogues can do."""
    problem = nominal_problem(key).with_load(77)
    if isinstance(problem, MoeProblem):
        problem = problem.changed(gate=Gate.CLAMPED, interleaved=True, bias=True)
    return [problem]
