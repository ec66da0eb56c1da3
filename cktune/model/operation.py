"""What an operation must answer. Each one that cktune ships has a folder under ops/."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, Generic, TypeVar

from cktune.model.cells import Fields
from cktune.model.problem_base import Variant
from cktune.model.problems import AnyProblem
from cktune.model.reading import ProblemReading, Reading
from cktune.model.reference import ReferencePlan
from cktune.model.types import DataType, Direction, Layout

P = TypeVar("P", bound=AnyProblem)


class Operation(ABC, Generic[P]):
    """Its problems give their own sizes and operands, and it gives the rest."""

    problem_type: type[P]
    noun: str
    """One of its problems in a sentence, such as "a convolution"."""
    dtypes: tuple[DataType, ...]
    default_dtype = DataType.FP16
    """That of a problem on the command line which states none."""
    layouts: tuple[Layout, ...] = (Layout.DENSE,)
    """Those of its kernels, the default first."""
    directions: tuple[Direction, ...] = ()
    required_columns: tuple[str, ...]
    """A table of its problems has all of these. The first is the one least likely in other text."""

    @property
    def name(self) -> str:
        return self.problem_type.op

    @abstractmethod
    def reference(self, problem: P) -> ReferencePlan: ...

    @abstractmethod
    def example(self, variant: Variant) -> P:
        """A small problem that nearly every kernel of the variant can run."""

    @abstractmethod
    def edge_cases(self, problem: P) -> Iterable[tuple[str, P]]:
        """Named disturbances of the problem, on which kernels usually break.

        Invalid ones are dropped. Misaligned operands and repeated launches are tried anyway.
        """

    @property
    def columns(self) -> tuple[str, ...]:
        """All that it reads of a table's row, or of an argument such as `NAME,size=8`."""
        problem_type: Any = self.problem_type
        return tuple(field.name for field in fields(problem_type))

    @property
    def size_columns(self) -> tuple[str, ...]:
        """Those that hold a number in every row, and none in a footer or a title."""
        return self.required_columns

    def recognises(self, row: Mapping[str, str]) -> bool:
        """Whether a row that has no `op` is one of its problems. It has only its filled cells."""
        return all(name in row for name in self.required_columns)

    def parse(self, row: Fields, dtype: DataType) -> P:
        """The row's problem, in this type. By default every other column is a whole number."""
        sizes = {
            name: row.whole(name)
            for name in self.columns
            if name != "dtype" and (name in row or name in self.required_columns)
        }
        problem_type: Any = self.problem_type
        problem: P = problem_type(**sizes, dtype=dtype)
        return problem

    def read(self, row: Fields, layout: str) -> Mapping[str, Reading]:
        """What the row says, each under the suffix that it adds to the row's name.

        Only an operation whose rows can say more than its problems overrides this. `layout` is the
        one from the command line.
        """
        stated = row.type("dtype")
        dtype = next((each for each in self.dtypes if each == stated), self.dtypes[0])
        return {"": ProblemReading(self.parse(row, dtype), stated).checked()}

    def describe(self, variant: Variant) -> str:
        """What a kernel of the variant computes."""
        return self.name

    def describe_operands(self, variant: Variant) -> Mapping[str, tuple[DataType, str]]:
        """Each operand's type, and a few words on it."""
        operands = self.example(variant).operands
        return {operand.name: (operand.tensor.dtype, operand.role.value) for operand in operands}
