"""The elementwise operation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from cktune.model.bounds import Bound
from cktune.model.cells import Fields
from cktune.model.operation import Operation
from cktune.model.problem_base import Variant
from cktune.model.reference import ReferencePlan, ReferenceStep, Slab
from cktune.model.types import DataType
from cktune.ops.elementwise.problem import ELEMENTWISE_TYPES, ElementwiseProblem


class FormulaReference(ReferencePlan):
    """The problem's formula is all there is to compute."""

    in_slabs = True

    def steps(self, slab: Slab, bound: Bound) -> Sequence[ReferenceStep]:
        return []


class ElementwiseOperation(Operation[ElementwiseProblem]):
    problem_type = ElementwiseProblem
    noun = "an elementwise problem"
    dtypes = ELEMENTWISE_TYPES
    required_columns = "expression", "shape"
    size_columns = ("shape",)

    def reference(self, problem: ElementwiseProblem) -> ReferencePlan:
        return FormulaReference(problem)

    def example(self, variant: Variant) -> ElementwiseProblem:
        return ElementwiseProblem("a * bias + b", (256, 256), variant.dtype)

    def edge_cases(self, problem: ElementwiseProblem) -> Iterable[tuple[str, ElementwiseProblem]]:
        yield "ragged", replace(problem, shape=tuple(size + 3 for size in problem.shape))

    def recognises(self, row: Mapping[str, str]) -> bool:
        return "expression" in row

    def parse(self, row: Fields, dtype: DataType) -> ElementwiseProblem:
        return ElementwiseProblem(row.text("expression") or "", row.sizes("shape"), dtype)

    def describe(self, variant: Variant) -> str:
        return "elementwise formula"

    def describe_operands(self, variant: Variant) -> Mapping[str, tuple[DataType, str]]:
        return dict.fromkeys("ABC", (variant.dtype, "dense"))


OPERATION = ElementwiseOperation()
