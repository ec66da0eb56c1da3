"""Delimited text: finding a header, and naming the cells of the rows below it."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from cktune.errors import InputError
from cktune.workloads.formats.tables import column_name
from cktune.workloads.readings import NoiseError, UnsupportedError
from cktune.workloads.values import Fields

_SIZES = ("m", "n", "k", "model_dim", "shape")
_NAMES_A_SIZE = re.compile(r"k(?<!\wk)(?!\w)|model_dim|expression")
_TAGS = re.compile(r"(\s*\[[^\]]*\]:?)+\s*")
_DIGIT = re.compile(r"\d")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
_THREE_NUMBERS = re.compile(r"\d[,;|\s]+\d+[,;|\s]+\d")
_SENTENCE_WORDS = {"the", "is", "are", "and", "we", "for", "each", "then", "where"}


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
        return has_sentence_word or column_name(cells[0]) not in ("name", "batch", *_SIZES)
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
        """A header names these sizes, or a convolution's, a formula's, or a mixture of experts'."""
        if not _NAMES_A_SIZE.search(lowered := line.lower()):
            return None
        tags = _TAGS.match(lowered)
        text = lowered[tags.end() if tags else 0 :].lstrip("#")
        for delimiter in delimiters_in(text):
            try:
                cells = split(text, delimiter)
            except InputError:
                continue
            names = tuple(map(column_name, cells))
            wanted = (
                {*sizes},
                {"k", "input", "filter"},
                {"model_dim", "topk"},
                {"expression", "shape"},
            )
            if any(each <= {*names} for each in wanted) and not _is_prose(text, cells, delimiter):
                return cls(names, delimiter, bool(tags and tags[0][-1].isspace()))
        return None

    def check_names(self, unknown: Collection[str], origin: str) -> None:
        for name, times in Counter(self.names).items():
            if times > 1 and name and name not in unknown:
                raise InputError(f"the column {name!r} appears twice.")
        if unknown:
            listed = ", ".join(map(repr, unknown))
            warnings.warn(f"{origin}: ignoring the unknown column(s) {listed}.", stacklevel=1)

    def cells(self, line: str) -> Fields:
        """Those that are filled. A footer or a section's title has no sizes, and is no row."""
        tags = _TAGS.match(line) if self.tagged else None
        cells = split(line[tags.end() :] if tags else line, self.delimiter)
        row = Fields(pair for pair in zip(self.names, cells, strict=False) if pair[1])
        sizes = [row.get(name, "") for name in _SIZES if name in self.names]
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
