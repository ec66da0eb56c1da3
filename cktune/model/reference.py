"""How an operation computes what its result must be. `verify/` runs it on the device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cktune.model.accuracy import Accuracy
from cktune.model.arch import Architecture
from cktune.model.bounds import INTEGER_TERM, Bound
from cktune.model.fusion import Spread
from cktune.model.plan import Pointer, Slot
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType

EXPECTED = Pointer(Slot.WORKSPACE)
"""Where a reference writes an `Expected`, of native/verify/expected.h, for each element."""


class Slab(NamedTuple):
    """Whole matrices of the result, or rows of one: either way consecutive lines."""

    first_batch: int
    batches: int
    first_row: int
    rows: int


class ReferenceStep(NamedTuple):
    """One launch of a reference kernel."""

    entry: str
    work: int
    """How many items its threads share."""
    arguments: Sequence[Any]
    """An int is passed as 64 bits, a float as 32, and a tuple as a struct. A Pointer names an
    operand's slot or is EXPECTED. The result's slot holds its values from before the launch."""


class ReferencePlan(ABC):
    """The fp64 reference of one problem, and how far from it a right result may lie.

    A problem's `fusion` is applied afterwards, to what the steps have written.
    """

    code = ""
    """C++ that defines the steps' kernels. It follows native/verify/checks.hip, which calls the
    result's type C, and it may include files of native/."""
    in_slabs = False
    """Whether the steps can compute any slab. Otherwise they are given the whole result."""
    is_exact_on_integers = True
    """Whether small integers give an exact result. Otherwise both passes take random values."""
    depends_on_accuracy = False
    """Whether the steps read `accuracy`."""
    accuracy = Accuracy.FULL
    """What the kernel under test has declared."""
    is_for_test_data = True
    """Otherwise it is for a caller's own operands."""

    def __init__(self, problem: AnyProblem) -> None:
        self.problem = problem

    @property
    def scratch(self) -> Pointer:
        """Where one step may leave up to `scratch_bytes` for the next."""
        return Pointer(self.problem.slot_count)

    @property
    def scratch_bytes(self) -> int:
        return 0

    def constants(self) -> Mapping[str, int | DataType]:
        """Values and types that are declared ahead of the code."""
        return {}

    @abstractmethod
    def steps(self, slab: Slab, bound: Bound) -> Sequence[ReferenceStep]:
        """They fill EXPECTED for the slab. None are needed where a formula gives the result."""

    def result_scale(self) -> Pointer | None:
        """An fp32 factor by which the value of the problem's formula is multiplied."""
        return None

    def bound_for_any_data(self) -> Bound:
        return Bound.for_any_data(self.problem)

    def bound_for_random_data(self) -> Bound:
        return Bound.for_random_data(self.problem)

    def bound_for_small_integers(self, arch: Architecture) -> Bound:
        return Bound.for_small_integers(self.problem, arch)

    def largest_whole_sum(self) -> float:
        """How large a partial sum of small integers gets, with a bias. Infinite if not whole."""
        k = self.problem.product.k
        return min(4 * k, 7 * INTEGER_TERM * math.sqrt(k)) + 2  # Seven standard deviations.

    def broadcast_indexing(self, spread: Spread) -> tuple[int, int, int]:
        """A row's or a column's run, count and block: see Tensor in native/verify/formula.h."""
        result = self.problem.result.tensor
        total, columns = math.prod(result.shape), result.columns
        return (1, columns, total) if spread is Spread.ROW else (columns, total, total)
