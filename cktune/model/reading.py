"""What a line of a workload says, before it is known that cktune can run it."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from cktune.errors import InputError
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType

NO_TYPE_TEXT = "(no type)"


class Reading(Protocol):
    """`ProblemReading` serves any operation.

    GEMMs and convolutions have their own, since libraries' logs say things about them that no
    problem can, and `cktune import` shows those.
    """

    @property
    def dtype(self) -> str | None:
        """None where the line states none."""

    def why_not_runnable(self) -> str | None:
        """What it says that a problem cannot, or None."""

    def problem(self) -> AnyProblem:
        """Only for one that has a type and is runnable."""

    def with_dtype(self, dtype: str) -> Self: ...

    def with_epilogue(self, epilogue: str) -> Self:
        """Unchanged if it has an epilogue already, or can have none."""

    def with_m(self, m: int) -> Self | None:
        """None if `--m` does not apply to it."""

    def stated(self) -> dict[str, Any]:
        """The cells of the row that says the same."""

    def described(self) -> str: ...

    def to_json(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class ProblemReading:
    """A problem, but for its type, which may be unstated or one that no kernel has."""

    sizes: AnyProblem
    """Its own type stands in until there is a usable `dtype`."""
    dtype: str | None

    def checked(self) -> Self:
        if reason := self.sizes.why_invalid():
            raise InputError(f"{reason}.")
        return self

    def why_not_runnable(self) -> str | None:
        operation = self.sizes.operation
        if self.dtype and self.dtype not in operation.dtypes:
            return f"no kernel has {self.dtype} for {operation.noun}."
        return None

    def problem(self) -> AnyProblem:
        return self.sizes

    def with_dtype(self, dtype: str) -> Self:
        sizes = self.sizes
        if dtype in sizes.operation.dtypes:
            sizes = sizes.with_dtype(DataType(dtype))
        return replace(self, sizes=sizes, dtype=dtype).checked()

    def with_epilogue(self, epilogue: str) -> Self:
        return self

    def with_m(self, m: int) -> Self | None:
        resized = self.sizes.with_load(m)
        return replace(self, sizes=resized).checked() if resized else None

    def stated(self) -> dict[str, Any]:
        fields = self.sizes.row | {"dtype": self.dtype}
        return {name: value for name, value in fields.items() if value is not None}

    def described(self) -> str:
        title, own_type = self.sizes.title, self.sizes.dtype
        details = str(self.sizes).removeprefix(f"{title} {own_type}")
        return f"{title} {self.dtype or NO_TYPE_TEXT}{details}"

    def to_json(self) -> dict[str, Any]:
        return self.sizes.to_json() | {"dtype": self.dtype}


def settings_text(cells: dict[str, str]) -> list[str]:
    """A switch that is on shows as its name alone."""
    return [name if value == "True" else f"{name}={value}" for name, value in cells.items()]
