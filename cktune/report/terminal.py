"""Tables and sentences for a terminal of any width.

No word is ever broken, so that an id or a name can be copied whole. Users' text is never read as
markup.
"""

import statistics
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from cktune.report.escaping import printable

Cell = str | Text

_GAP = "  "
_NARROWEST_NAME, _NARROWEST_PROSE = 12, 36


@dataclass
class _Column:
    cells: list[Text]
    """The title, and then a cell for each row."""
    is_numeric: bool
    width: int

    @property
    def room_to_wrap(self) -> int:
        """The least width in which most cells stay whole, or else wrap as readable prose."""
        needs = [
            max(min(cell.cell_len, _NARROWEST_PROSE), *map(cell_len, cell.plain.split()))
            for cell in self.cells
            if cell.plain.strip()
        ]
        return statistics.median_high(needs)


class Table:
    """A column whose title starts with `>` is numeric. One that is empty throughout is left out.

    The first column names the row. Where the terminal is too narrow, the last columns go on an
    indented line below their row, and a very long name gets a line above it. The `optional`
    column is left out if that is enough to keep each row on one line.
    """

    def __init__(
        self, *titles: str, rows: Iterable[Sequence[Cell]], optional: str | None = None
    ) -> None:
        self._titles, self._optional = titles, optional
        self._rows = [list(map(_as_text, row)) for row in rows]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = self._columns()
        needed = [column for column in columns if column.cells[0].plain != self._optional]
        if _width_of(needed) <= options.max_width < _width_of(columns):
            columns = needed
        bands = _bands(columns, options.max_width)
        heading, *rows = (
            [line for band in bands for line in _lines(band, place, band is not bands[0])]
            for place in range(len(self._rows) + 1)
        )
        widest = max(line.cell_len for row in (heading, *rows) for line in row)
        rule = ("-" if options.ascii_only else "─") * min(widest, options.max_width)
        for row in (heading, [Text(rule)], *rows):
            yield from map(_unwrapped, row)

    def _columns(self) -> list[_Column]:
        columns = []
        for place, title in enumerate(self._titles):
            cells = [row[place] for row in self._rows]
            if any(cells) or not cells:
                cells.insert(0, Text(title.lstrip(">"), "bold"))
                width = max(cell.cell_len for cell in cells)
                columns.append(_Column(cells, title.startswith(">"), width))
        return columns


class Paragraphs:
    def __init__(self, paragraphs: Iterable[str]) -> None:
        self._paragraphs = list(map(_as_text, paragraphs))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for paragraph in self._paragraphs:
            yield from map(_unwrapped, _wrapped(paragraph, options.max_width))


def _bands(columns: list[_Column], width: int) -> list[list[_Column]]:
    """Divides the columns among the lines that a row takes, and narrows those that must wrap."""
    if _width_of(columns) <= width:
        return [columns]
    name = columns[0]
    beside_name = 1 + max((at for at, c in enumerate(columns) if c.is_numeric), default=0)
    room = width - _width_of(columns[:beside_name]) + name.width
    lengths = (cell.cell_len for cell in name.cells)
    name.width = max((n for n in lengths if n <= max(room, _NARROWEST_NAME)), default=0)
    bands = [columns[:beside_name]]
    for column in columns[beside_name:]:
        room = width - _width_of(bands[-1]) - len(_GAP)
        can_wrap = column is columns[-1] and room >= column.room_to_wrap
        if column.width > room and not can_wrap:
            indent = _Column([Text()] * len(column.cells), False, 0)
            bands.append([indent])
            room = width - len(_GAP)
        column.width = min(column.width, room)
        bands[-1].append(column)
    return bands


def _width_of(columns: Sequence[_Column]) -> int:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1)


def _lines(band: Sequence[_Column], place: int, is_below: bool) -> Iterator[Text]:
    first, *others = (column.cells[place] for column in band)
    if first.cell_len > band[0].width:
        yield first
        first = Text()
    stacks = [[first]]
    stacks += [_wrapped(cell, column.width) for cell, column in zip(others, band[1:], strict=True)]
    for parts in zip_longest(*stacks, fillvalue=Text()):
        line = Text(_GAP).join(map(_padded, parts, band))
        line.rstrip()
        if is_below:
            line.stylize("dim")
        if line:
            yield line


def _padded(cell: Text, column: _Column) -> Text:
    padding = " " * (column.width - cell.cell_len)
    return Text.assemble(padding, cell) if column.is_numeric else Text.assemble(cell, padding)


def _wrapped(text: Text, width: int) -> list[Text]:
    if text.cell_len <= width:
        return [text]
    lines = textwrap.wrap(text.plain, max(width, 1), break_long_words=False, break_on_hyphens=False)
    return [Text(line, text.style) for line in lines]


def _unwrapped(line: Text) -> Text:
    """A line that is still too long is left to the terminal, which rejoins it when it is copied."""
    return Text.assemble(line, overflow="ignore", no_wrap=True)


def _as_text(cell: Cell) -> Text:
    return cell if isinstance(cell, Text) else Text(printable(cell))
