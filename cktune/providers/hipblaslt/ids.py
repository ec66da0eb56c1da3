"""What names one of hipBLASLt's solutions: its index, and the build that gave it that index."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

PROVIDER = "hipblaslt"
_ID = re.compile(rf"{PROVIDER}:(0|[1-9][0-9]{{0,9}})")


def solution_id(index: int) -> str:
    return f"{PROVIDER}:{index}"


def solution_index(kernel_id: str) -> int | None:
    """None if the id names no solution. An index is an int32, and is not negative."""
    match = _ID.fullmatch(kernel_id)
    return int(match[1]) if match and int(match[1]) < 2**31 else None


class Build(NamedTuple):
    version: str
    """The number from hipblasLtGetVersion, such as 100201 for 1.2.1."""
    revision: str
    """From hipblasLtGetGitRevision."""
    kernel_folder: str = ""
    """HIPBLASLT_TENSILE_LIBPATH, which makes the library load other kernels than its own."""

    @property
    def versions(self) -> dict[str, str]:
        """As records and rankings store it."""
        return {name: value for name, value in self._asdict().items() if value}

    @classmethod
    def from_versions(cls, lines: Mapping[str, str]) -> Self | None:
        return cls(*(lines.get(name, "") for name in cls._fields)) if lines else None

    def __str__(self) -> str:
        folder = f" with the kernels in {self.kernel_folder}" if self.kernel_folder else ""
        return f"{self.version}-{self.revision}{folder}"
