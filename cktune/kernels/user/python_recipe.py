"""How to call a user's Python function as a kernel, read from a table of a kernel set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from cktune.errors import InputError, unknown_name
from cktune.files import read_text
from cktune.kernels.user.recipe import Recipe, check_fields, existing_path, listed, shared_fields
from cktune.model.accuracy import Accuracy
from cktune.model.fusion import canonical_epilogue
from cktune.model.types import Scale

_ACCEPTABLE = "batch", "alpha", "beta", "zero_point"
_OPTIONAL = "accepts", "scale", "epilogue", "accuracy", "compile_seconds", "prepare"
_USUAL_COMPILE_SECONDS, _MOST_COMPILE_SECONDS = 120, 86_400


@dataclass(frozen=True)
class PythonRecipe(Recipe):
    text: str = field(repr=False)
    """The file as it was when the set was loaded."""
    accepts: frozenset[str]
    scales: tuple[Scale, ...]
    epilogues: tuple[str, ...]
    accuracy: Accuracy
    compile_seconds: float
    prepare: str | None
    """The function in the same file that repacks the constant operands."""

    @classmethod
    def read(cls, table: Mapping[str, Any], folder: Path) -> Self:
        """Relative paths start at `folder`. It reads the file, and does not run it."""
        check_fields(table, "a Python kernel", ("python",), _OPTIONAL)
        file, _, function = str(table["python"]).strip().rpartition(":")
        if not (file and function.isidentifier()):
            raise InputError(
                f"python is {table['python']!r}. Name a file and a function, as in mine.py:product."
            )
        source = existing_path(folder, file, "Python file", is_folder=False)
        accepts = listed(table.get("accepts", ()))
        if unknown := [name for name in accepts if name not in _ACCEPTABLE]:
            raise unknown_name("entry of accepts", unknown[0], _ACCEPTABLE)
        seconds = table.get("compile_seconds", _USUAL_COMPILE_SECONDS)
        if type(seconds) not in (int, float) or not 0 <= seconds <= _MOST_COMPILE_SECONDS:
            raise InputError(
                f"compile_seconds is {seconds!r}, and must be from 0 to {_MOST_COMPILE_SECONDS:,}."
            )
        scales, epilogues = listed(table.get("scale", "none")), listed(table.get("epilogue", ""))
        if not (scales and epilogues):
            raise InputError("scale and epilogue cannot be empty lists.")
        fields = shared_fields(table, function, {"python": f"{source}:{function}"})
        if (prepare := table.get("prepare")) is not None:
            if not (isinstance(prepare, str) and prepare.isidentifier()):
                raise InputError(f"prepare is {prepare!r}. Name a function in {source.name}.")
            if not fields["types"][1].is_four_bit:
                raise InputError("prepare repacks 4-bit weights, so b_dtype must be int4 or mxfp4.")
        return cls(
            **fields,
            source=source,
            entry=function,
            text=read_text(source),
            accepts=frozenset(accepts),
            scales=tuple(map(Scale.of, scales)),
            epilogues=tuple(map(canonical_epilogue, epilogues)),
            accuracy=Accuracy.from_json(listed(table.get("accuracy", ()))),
            compile_seconds=float(seconds),
            prepare=prepare,
        )

    @property
    def default_arch(self) -> str:
        return "*"

    @cached_property
    def dependencies(self) -> Mapping[str, str]:
        from cktune.compile.python_files import dependencies_of

        return dependencies_of(self.text, self.source.parent)
