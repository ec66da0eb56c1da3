"""What comes of a workload's line: calls, or the reason that it is skipped."""

from collections.abc import Sized
from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.model.cells import UnsupportedError
from cktune.model.reading import Reading
from cktune.model.types import Choice

MOST_DISTINCT = 50_000
"""Problems in one file, and reasons for skipping its lines."""


class Kind(Choice):
    """Why a line was skipped."""

    ERROR = "error"
    UNSUPPORTED = "unsupported"
    NOISE = "noise"
    HEADER = "header"


class NoiseError(InputError):
    """A line that records no call."""


class HeaderError(InputError):
    """A line that describes the others."""


_KINDS = {UnsupportedError: Kind.UNSUPPORTED, NoiseError: Kind.NOISE, HeaderError: Kind.HEADER}


class Skip(NamedTuple):
    kind: Kind
    reason: str

    @classmethod
    def of(cls, error: InputError) -> "Skip":
        """A message may quote any amount of the line."""
        return cls(_KINDS.get(type(error), Kind.ERROR), str(error)[:300])


class Prior(NamedTuple):
    """The result that another tuner wrote beside a problem."""

    arch: str | None = None
    cus: int | None = None
    kernel: str | None = None
    split_k: int | None = None
    us: float | None = None

    def to_json(self) -> dict[str, Any] | None:
        return {k: v for k, v in self._asdict().items() if v is not None} if self.us else None


class WorkloadCall(NamedTuple):
    reading: Reading
    times: int = 1
    """How many calls the line stands for. A library's search for an algorithm is none."""
    name: str | None = None
    prior: Prior | None = None


Outcome = list[WorkloadCall] | Skip


def check_room(found: Sized, what: str) -> None:
    """Before one more is added."""
    if len(found) >= MOST_DISTINCT:
        raise InputError(f"it has over {MOST_DISTINCT:,} distinct {what}, which is the limit.")
