"""One line of a workload."""

from dataclasses import dataclass

from cktune.model.problem import Problem


@dataclass(frozen=True)
class NamedProblem:
    name: str
    problem: Problem
    count: int = 1
    """How often the user's program runs it."""
