"""What the operations for grouped GEMMs and expert layers share."""

from collections.abc import Iterator
from typing import Any, TypeVar

from cktune.model.cells import Fields
from cktune.model.operation import Operation
from cktune.model.problem_base import Variant
from cktune.model.routed_problem import RoutedProblem
from cktune.model.types import DataType
from cktune.model.weights import SMALLEST_GROUP

R = TypeVar("R", bound=RoutedProblem)

_OTHER_SPELLINGS = {"fp8_ocp": "fp8", "fp8_fnuz": "fp8"}


class RoutedOperation(Operation[R]):
    dtypes = DataType.BF16, DataType.FP16
    default_dtype = DataType.BF16
    switch_columns: tuple[str, ...] = ("zero_point",)
    word_columns: tuple[str, ...] = ("layout", "scale")

    def parse(self, row: Fields, dtype: DataType) -> R:
        fields: dict[str, Any] = {name: row.whole(name) for name in self.required_columns}
        for name in self.columns:
            if name in fields or name == "dtype" or name not in row:
                continue
            if name in self.switch_columns:
                fields[name] = row.switch(name)
            elif name in self.word_columns:
                fields[name] = row.word(name, "")
            elif name == "skew":
                fields[name] = row.real(name, 0.0)
            elif name != "b_dtype":
                fields[name] = row.whole(name)
        if (b_dtype := row.type("b_dtype")) and b_dtype != row.type("dtype"):
            fields["b_dtype"] = _OTHER_SPELLINGS.get(b_dtype, b_dtype)
        return self.problem_type(**fields | {"dtype": dtype})

    def of_variant(self, variant: Variant, *sizes: int) -> R:
        problem_type: Any = self.problem_type
        problem: R = problem_type(*sizes, variant.dtype, variant.layout, b_dtype=variant.b_dtype)
        return problem

    def quantised_edge_cases(self, problem: R) -> Iterator[tuple[str, R]]:
        if problem.b_dtype is DataType.INT4:
            yield "small groups", problem.changed(group_size=SMALLEST_GROUP)
            yield "zero points", problem.changed(zero_point=True)
