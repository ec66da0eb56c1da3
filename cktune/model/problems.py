"""Problems of any kind."""

from collections.abc import Mapping
from typing import Any

from cktune.model.types import Op
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.elementwise.problem import ElementwiseProblem
from cktune.ops.gemm.problem import Problem

AnyProblem = Problem | ConvProblem | ElementwiseProblem

_KINDS: Mapping[Op, type[AnyProblem]] = {
    kind.op: kind for kind in (Problem, ConvProblem, ElementwiseProblem)
}


def read_problem(document: Mapping[str, Any]) -> AnyProblem:
    """A valid problem, from what its `to_json` gave."""
    return _KINDS[Op.of(document.get("op", Op.GEMM))].from_json(document).checked()


def sort_key(problem: AnyProblem) -> tuple[Any, ...]:
    return list(_KINDS).index(problem.op), *vars(problem).values()
