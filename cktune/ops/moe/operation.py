"""The expert layer operation."""

from collections.abc import Iterable

from cktune.model.problem_base import Variant
from cktune.model.reference import ReferencePlan
from cktune.model.routed_operation import RoutedOperation
from cktune.model.weights import SMALLEST_GROUP
from cktune.ops.moe.problem import MOE_LAYOUTS, Gate, MoeProblem
from cktune.ops.moe.reference import MoeReference

_MANY_SLOTS = 4500  # More than one block sorts.


class MoeOperation(RoutedOperation[MoeProblem]):
    problem_type = MoeProblem
    noun = "an expert layer"
    layouts = MOE_LAYOUTS
    required_columns = "experts", "tokens", "top_k", "hidden", "intermediate"
    switch_columns = *RoutedOperation.switch_columns, "interleaved", "bias"
    word_columns = *RoutedOperation.word_columns, "gate"

    def reference(self, problem: MoeProblem) -> ReferencePlan:
        return MoeReference(problem)

    def example(self, variant: Variant) -> MoeProblem:
        return self.of_variant(variant, 64, 4, 2, 256, 128)

    def edge_cases(self, problem: MoeProblem) -> Iterable[tuple[str, MoeProblem]]:
        """Every case is verified on an extreme routing too, with empty and overloaded experts."""
        changed, hidden, intermediate = problem.changed, problem.hidden, problem.intermediate
        yield "one token", changed(tokens=1)
        yield "ragged tokens", changed(tokens=problem.tokens + 3)
        for name, excess in (("ragged", 3), ("ragged, aligned", 16)):
            yield name, changed(hidden=hidden + excess, intermediate=intermediate + excess)
        if problem.b_dtype.is_four_bit:
            step = SMALLEST_GROUP
            odd = changed(hidden=hidden + step, intermediate=intermediate + step, group_size=step)
            yield "ragged, in whole groups", odd
        yield "dense MLP", changed(experts=1, top_k=1)
        yield "skewed", changed(experts=11, top_k=3, skew=2)
        yield "other ranks", changed(expert_parallel=4)
        yield "many slots", changed(tokens=_MANY_SLOTS // 6, experts=40, top_k=6, expert_parallel=8)
        yield "GeGLU", changed(gate=Gate.GEGLU, bias=True)
        yield "GeGLU by tanh", changed(gate=Gate.GEGLU_TANH, interleaved=True)
        yield "clamped", changed(gate=Gate.CLAMPED, interleaved=True, bias=True)
        yield from self.quantised_edge_cases(problem)

    def describe(self, variant: Variant) -> str:
        return "expert layer"


OPERATION = MoeOperation()
