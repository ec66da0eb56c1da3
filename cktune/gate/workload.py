"""Where a baseline's problems came from, so that a check can see the ones added since."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from cktune.files import shipped
from cktune.model.workload import NamedProblem
from cktune.workloads.reader import read_workloads
from cktune.workloads.source import file_of

_PARALLELISM = "tp", "ep"
_STREAM = re.compile(r"-$|/dev/(stdin$|fd/)|/proc/")


@dataclass(frozen=True)
class WorkloadSource:
    """The WORKLOAD arguments of `gate record`, and the options that complete them."""

    files: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    """Shipped workloads, and problems that are written out, such as 8x8x8."""
    dtype: str | None = None
    layout: str | None = None
    m: str | None = None
    epilogue: str | None = None
    tp: int | None = None
    ep: int | None = None

    @classmethod
    def of(cls, arguments: Sequence[str], *options: Any) -> Self:
        """Standard input and pipes cannot be read again, and are left out."""
        files, names = [], []
        for argument in arguments:
            if _STREAM.match(argument):
                continue
            if argument in shipped("workloads") or not os.path.exists(argument):  # noqa: PTH110 (Path raises on an overlong name)
                names.append(argument)
            elif Path(file := file_of(argument)).is_file():
                files.append(portable_path(file))
        return cls(tuple(files), tuple(names), *options)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        files, names = (tuple(map(str, stored[key])) for key in ("files", "names"))
        dtype, layout, m, epilogue = (
            stored[key] and str(stored[key]) for key in ("dtype", "layout", "m", "epilogue")
        )
        tp, ep = (int(stored[key]) if key in stored else None for key in _PARALLELISM)
        return cls(files, names, dtype, layout, m, epilogue, tp, ep)

    def to_json(self) -> dict[str, Any]:
        fields = vars(self).items()
        return {name: value for name, value in fields if value or name not in _PARALLELISM}

    @property
    def missing_files(self) -> list[str]:
        return [name for name in self.files if not Path(name).is_file()]

    def with_options(
        self,
        dtype: str | None,
        layout: str | None,
        m: str | None,
        epilogue: str | None,
        tp: int | None = None,
        ep: int | None = None,
    ) -> Self:
        """An option that is None stays as it is."""
        return replace(
            self,
            dtype=dtype or self.dtype,
            layout=layout or self.layout,
            m=m or self.m,
            epilogue=epilogue or self.epilogue,
            tp=tp or self.tp,
            ep=ep or self.ep,
        )

    def read(self, arguments: Sequence[str] = ()) -> list[NamedProblem]:
        """Today's problems of these arguments, or else of its own that are still there."""
        present = [name for name in self.files if name not in self.missing_files]
        chosen = arguments or [*present, *self.names]
        return read_workloads(
            chosen, self.dtype, self.layout, self.m, self.epilogue, self.tp, self.ep
        )


def portable_path(name: str) -> str:
    """A path inside the working folder must also serve in another checkout."""
    folder = Path(name).parent.resolve()
    inside = Path(name).is_absolute() and folder.is_relative_to(Path.cwd())
    return str(folder.relative_to(Path.cwd()) / Path(name).name) if inside else name
