"""Delimited text: finding a header, and naming the cells of the rows below it."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

from cktune.errors import InputError
from cktune.model.cells import Fields, UnsupportedError
from cktune.model.operation_registry import operation_named, operation_names
from cktune.workloads.formats import aiter_experts, cutlass
from cktune.workloads.formats.tables import column_name, column_names
from cktune.workloads.readings import NoiseError

_TAGS = re.compile(r"(\s*\[[^\]]*\]:?)+\s*")
_DIGIT = re.compile(r"\d")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
_THREE_NUMBERS = re.compile(r"\d[,;|\s]+\d+[,;|\s]+\d")
_SENTENCE_WORDS = {"the", "is", "are", "and", "we", "for", "each", "then", "where"}


class _Signs(NamedTuple):
    """What shows a line to be a header."""

    column_sets: list[set[str]]
    """It names all of one of these."""
    size_columns: list[str]
    quick_test: re.Pattern[str]
    """Finds the first column of some set, which nearly all other lines lack."""


@cache
def _signs_of(ops: tuple[str, ...]) -> _Signs:
    known = [operation_named(op) for op in ops]
    required = [operation.required_columns for operation in known]
    required += [aiter_experts.SIGNS, cutlass.SIGNS]
    sizes = [name for operation in known for name in operation.size_columns]
    # A short name must be a word of its own. Looking behind only after a match is the quicker.
    patterns = (
        rf"{name}(?<!\w{name})(?!\w)" if len(name) == 1 else name.replace("_", "[ _-]?")
        for name in dict.fromkeys(columns[0] for columns in required)
    )
    return _Signs(
        [set(columns) for columns in required],
        list(dict.fromkeys([*sizes, aiter_experts.SIGNS[0]])),
        re.compile("|".join(patterns)),
    )


def _signs() -> _Signs:
    return _signs_of(operation_names())


def delimiters_in(line: str) -> Iterator[str]:
    """The likeliest first. There is always a last resort, the space."""
    yield from filter(line.__contains__, "\t;|,")
    yield " "


def split(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        cells = line.split(None if delimiter == " " else delimiter)
    else:
        try:
            reader = csv.reader([line.strip(" "), ""], delimiter=delimiter, skipinitialspace=True)
            cells = next(reader)
        except csv.Error as error:
            raise InputError(f"the row cannot be read: {error}.") from None
        if reader.line_num > 1:
            raise InputError("a quote is left open.")
    return [cell.strip() for cell in cells]


def _is_prose(line: str, cells: list[str], delimiter: str) -> bool:
    """Whether a line that names m, n and k is a sentence or a formula, and so is no header."""
    for opening, closing in ("()", "[]", "{}"):
        if any(cell.count(opening) > cell.count(closing) for cell in cells):
            return True  # The line was divided inside brackets, as in X[m, n, k].
    has_sentence_word = not _SENTENCE_WORDS.isdisjoint(" ".join(cells).split())
    if delimiter == " ":
        first_columns = "name", "batch", *_signs().size_columns
        return has_sentence_word or column_name(cells[0]) not in first_columns
    is_spaced_as_prose = line.count(delimiter) == line.count(f"{delimiter} ")
    if delimiter in ",;" and is_spaced_as_prose:
        return has_sentence_word or len(cells[0].split()) > 2
    return False


class Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str
    tagged: bool
    """Whether a launcher has put something like `[rank0]: ` before each line."""

    @classmethod
    def find(cls, line: str, sizes: Collection[str] = "mnk") -> "Header | None":
        """A header names these sizes, or the required columns of some operation."""
        signs = _signs()
        if not signs.quick_test.search(lowered := line.lower()):
            return None
        tags = _TAGS.match(lowered)
        text = lowered[tags.end() if tags else 0 :].lstrip("#")
        for delimiter in delimiters_in(text):
            try:
                cells = split(text, delimiter)
            except InputError:
                continue
            names = column_names(cells)
            wanted = {*sizes}, *signs.column_sets
            if any(each <= {*names} for each in wanted) and not _is_prose(text, cells, delimiter):
                return cls(names, delimiter, bool(tags and tags[0][-1].isspace()))
        return None

    def check_names(self, unknown: Collection[str], origin: str) -> None:
        for name, times in Counter(self.names).items():
            if times > 1 and name and name not in unknown:
                raise InputError(f"the column {name!r} appears twice.")
        if unknown:
            listed = ", ".join(map(repr, unknown))
            columns = "column" if len(unknown) == 1 else "columns"
            warnings.warn(f"{origin}: ignoring the unknown {columns} {listed}.", stacklevel=1)

    def cells(self, line: str) -> Fields:
        """Those that are filled. A footer or a section's title has no sizes, and is no row."""
        tags = _TAGS.match(line) if self.tagged else None
        cells = split(line[tags.end() :] if tags else line, self.delimiter)
        row = Fields(pair for pair in zip(self.names, cells, strict=False) if pair[1])
        sizes = [row.get(name, "") for name in _signs().size_columns if name in self.names]
        has_sizes = all(sizes) or any(size[:1].isdigit() for size in sizes)
        if not (_THREE_NUMBERS.search(line) or (has_sizes and _DIGIT.search(line))):
            raise NoiseError("it holds no sizes.")
        if _SUMMARY.fullmatch(label := next(filter(None, cells), "")):
            raise UnsupportedError(f"the row {label!r} is taken for a summary of the others.")
        if any(cells[len(self.names) :]):
            raise InputError(
                "it has more cells than the header has columns. Write no thousands separator."
            )
        return row
