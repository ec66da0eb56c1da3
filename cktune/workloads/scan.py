"""Going through a workload file, so that every line ends up a problem or is skipped for a reason.

Each line says by itself which tool wrote it, so a file may mix them. A log repeats a few lines
very often: each is parsed once, and a repeat costs a look-up and four bytes.
"""

import json
import re
from array import array
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from cktune.errors import InputError
from cktune.model.cells import Fields, data_type
from cktune.model.fusion import canonical_epilogue
from cktune.model.reading import Reading
from cktune.model.types import Layout
from cktune.workloads.formats import ckprofiler, ckprofiler_output, inductor, logs, tables, trace
from cktune.workloads.formats.rows import Header
from cktune.workloads.models import reader as models
from cktune.workloads.models.layers import Parallelism
from cktune.workloads.readings import (
    MOST_DISTINCT,
    Kind,
    Outcome,
    Prior,
    Skip,
    WorkloadCall,
    check_room,
)
from cktune.workloads.sizes import read_sizes
from cktune.workloads.source import Source, is_comment, statements

_LONGEST_KEPT = 2000
_JSON = re.compile(r'\s*(\[\s*\{\s*"|\{.*?"problems"\s*:)', re.DOTALL | re.IGNORECASE)
_BLANK = Skip(Kind.NOISE, "it is blank.")
_COMMENT = Skip(Kind.NOISE, "it is a comment.")
DISABLED_ROW = Skip(Kind.NOISE, "it starts with #, and so is a comment rather than a row.")
_OTHER = Skip(Kind.NOISE, "it records no call.")
_HEADER = Skip(Kind.HEADER, "it names the columns.")


@dataclass(frozen=True)
class Defaults:
    """What the command line adds to a workload."""

    dtype: str | None = None
    layout: str = "rcr"
    m: tuple[int, ...] = ()
    epilogue: str | None = None
    parallelism: Parallelism = field(default_factory=Parallelism)

    @classmethod
    def of(
        cls,
        dtype: str | None,
        layout: str | None,
        m: str | None = None,
        epilogue: str | None = None,
        tp: int | None = None,
        ep: int | None = None,
    ) -> Self:
        parallelism = Parallelism(1 if tp is None else tp, 1 if ep is None else ep)
        if min(parallelism) < 1:
            raise InputError("--tp and --ep must be at least 1.")
        return cls(
            None if dtype is None else data_type(dtype.strip()),
            Layout.of_gemm("rcr" if layout is None else layout).value,
            () if m is None else read_sizes(m),
            canonical_epilogue(epilogue) or None,
            parallelism,
        )

    def typed(self, call: WorkloadCall) -> WorkloadCall:
        """With the type and the epilogue, where it states none."""
        reading = call.reading
        if self.dtype and not reading.dtype:
            reading = reading.with_dtype(self.dtype)
        if self.epilogue:
            reading = reading.with_epilogue(self.epilogue)
        return call._replace(reading=reading)

    def completed(self, outcome: Outcome) -> Outcome:
        try:
            return outcome if isinstance(outcome, Skip) else [self.typed(call) for call in outcome]
        except InputError as error:
            return Skip.of(error)


@dataclass
class Lines:
    """Lines that read alike."""

    source: str
    """The first of them."""
    numbers: "array[int]" = field(default_factory=lambda: array("I"))


@dataclass(kw_only=True)
class ScanEntry(Lines):
    reading: Reading
    name: str | None = None
    prior: Prior | None = None
    calls: int = 0

    @property
    def count(self) -> int:
        """A problem that a library only searched for is still the user's."""
        return max(1, self.calls)


class Scan:
    def __init__(self, origin: str, defaults: Defaults) -> None:
        self.origin, self._defaults = origin, defaults
        self._entries: dict[tuple[Reading, Prior | None], ScanEntry] = {}
        self.skipped: dict[Skip, Lines] = {}
        self.unit = "line"
        """What its numbers count: a file's lines, a trace's events or a model's layers."""
        self._file_name = ""
        self._has_ckprofiler_command = False
        self._first_bad_row: str | None = None
        self._has_rows = False
        self._header: Header | None = None
        self._headers: set[tuple[str, ...]] = set()
        self._remembered = lru_cache(2 * MOST_DISTINCT)(self._parse)

    @classmethod
    def of(cls, source: Source, defaults: Defaults) -> Self:
        scan = cls(source.name, defaults)
        scan._file_name = Path(source.name).name
        sizes = defaults.m
        if trace.is_trace(source.head):
            scan._add_numbered("event", trace.read(source))
        elif _is_model(source.head):
            document = _document(source.text())
            folder = Path(source.name).parent if scan._file_name == "config.json" else None
            layers = models.read(document, defaults.dtype, defaults.parallelism, folder)
            scan._add_numbered("layer", layers)
            sizes = sizes or models.USUAL_TOKENS
        elif _JSON.match(source.head):
            for place, item in enumerate(_objects(source.text()), start=1):
                scan._add_row([place], json.dumps(item), scan._parse(scan._read_object, item))
        else:
            for numbers, line in inductor.joined(statements(source.lines())):
                scan._add_line(numbers, line)
        scan._remembered.cache_clear()
        scan._cross(sizes)
        return scan

    @classmethod
    def of_cells(cls, origin: str, cells: Mapping[str, str], defaults: Defaults) -> Self:
        """One row, which must be a problem."""
        scan = cls(origin, defaults)
        if isinstance(outcome := scan._parse(scan._read_cells, Fields(cells), cells), Skip):
            raise InputError(f"{origin}: {outcome.reason}")
        for call in outcome:
            if reason := call.reading.why_not_runnable():
                raise InputError(f"{origin}: {reason}")
        scan._add([1], origin, outcome)
        scan._cross(defaults.m)
        return scan

    @property
    def entries(self) -> list[ScanEntry]:
        """In the order in which they first appear."""
        return list(self._entries.values())

    def not_runnable(self) -> dict[str, list[int]]:
        """The lines that were read but cannot run as they are stated, by the reason."""
        found: dict[str, set[int]] = {}
        for entry in self._entries.values():
            if reason := entry.reading.why_not_runnable():
                found.setdefault(reason, set()).update(entry.numbers)
        return {reason: sorted(numbers) for reason, numbers in found.items()}

    @property
    def bad_row(self) -> str | None:
        """The first fault in a table. Unlike a log's, that is the user's to mend.

        A header among a library's calls, with no good row under it, is only the program's output.
        """
        is_log = bool(self._entries) and not self._has_rows
        return None if is_log else self._first_bad_row

    def _add(self, numbers: Iterable[int], source: str, outcome: Outcome, times: int = 1) -> None:
        if isinstance(outcome, Skip):
            if (lines := self.skipped.get(outcome)) is None:
                check_room(self.skipped, "reasons for skipping a line")
                lines = self.skipped[outcome] = Lines(source[:_LONGEST_KEPT])
            lines.numbers.extend(numbers)
            return
        for reading, calls, name, prior in outcome:
            if (entry := self._entries.get((reading, prior))) is None:
                check_room(self._entries, "problems")
                entry = ScanEntry(source[:_LONGEST_KEPT], reading=reading, name=name, prior=prior)
                self._entries[reading, prior] = entry
            entry.numbers.extend(numbers)
            entry.calls += calls * times

    def _add_numbered(self, unit: str, outcomes: Iterable[tuple[int, str, Outcome]]) -> None:
        self.unit = unit
        for number, text, outcome in outcomes:
            self._add([number], text, self._defaults.completed(outcome))

    def _cross(self, sizes: Sequence[int]) -> None:
        """Each new M takes the whole count of its (N, K). A list with no counts gains none."""
        if not sizes:
            return
        old, self._entries = self.entries, {}
        for entry in old:
            calls = [
                WorkloadCall(resized, entry.count, entry.name and f"{entry.name}_m{m}")
                for m in sizes
                if (resized := entry.reading.with_m(m))
            ]
            unchanged = [WorkloadCall(entry.reading, entry.count, entry.name)]
            self._add(entry.numbers, entry.source, calls or unchanged)
        has_counts = any(entry.count > 1 for entry in old)
        for entry in self.entries:
            entry.numbers = array("I", sorted(entry.numbers))
            entry.calls = entry.calls if has_counts else 1

    def _add_line(self, numbers: range, line: str) -> None:
        if not line:
            self._add(numbers, line, _BLANK)
        elif not is_comment(line) and (found := logs.recognise(line)):
            log, text, times = found
            context = [self._defaults.layout] if log.takes_layout else []
            self._has_ckprofiler_command |= log.read is ckprofiler.read
            self._add(numbers, line, self._outcome(log.read, text, *context), times)
        elif not self._has_ckprofiler_command and ckprofiler_output.is_summary(line):
            self._add(numbers, line, self._outcome(ckprofiler_output.read_summary, line))
        elif self._header and is_comment(line):
            is_row = line.count(self._header.delimiter) + 1 == len(self._header.names)
            self._add(numbers, line, DISABLED_ROW if is_row else _COMMENT)
        elif header := Header.find(line, "nk" if self._defaults.m else "mnk"):
            self._check_columns(header)
            self._header = header
            self._add(numbers, line, _HEADER)
        elif self._header:
            self._add_row(numbers, line, self._outcome(self._read_row, line, self._header))
        else:
            self._add(numbers, line, _COMMENT if is_comment(line) else _OTHER)

    def _add_row(self, numbers: Sequence[int], source: str, outcome: Outcome) -> None:
        if not isinstance(outcome, Skip):
            self._has_rows = True
        elif outcome.kind is Kind.ERROR and not self._first_bad_row:
            self._first_bad_row = f"line {numbers[0]}: {outcome.reason}"
        self._add(numbers, source, outcome)

    def _check_columns(self, header: Header) -> None:
        if header.names not in self._headers:
            header.check_names(tables.unknown_columns(header.names), self.origin)
            self._headers.add(header.names)

    def _outcome(
        self, read: Callable[..., list[WorkloadCall]], text: str, *context: Hashable
    ) -> Outcome:
        parse = self._remembered if len(text) <= _LONGEST_KEPT else self._parse
        return parse(read, text, *context)

    def _parse(self, read: Callable[..., list[WorkloadCall]], *arguments: Any) -> Outcome:
        try:
            return self._defaults.completed(read(*arguments))
        except InputError as error:
            return Skip.of(error)

    def _read_row(self, line: str, header: Header) -> list[WorkloadCall]:
        return self._read_cells(header.cells(line), header.names)

    def _read_object(self, item: Any) -> list[WorkloadCall]:
        cells = tables.cells_of(item)
        self._check_columns(Header(tuple(cells), "", tagged=False))
        return self._read_cells(cells, cells)

    def _read_cells(self, cells: Fields, columns: Collection[str]) -> list[WorkloadCall]:
        if self._defaults.m and not tables.is_column_major(columns):
            cells.setdefault("m", "1")
        return tables.read(cells, columns, self._defaults.layout, self._file_name)


def _is_model(head: str) -> bool:
    """A program may print its model's configuration at the top of its log."""
    if not models.is_config(head) or _JSON.match(head):
        return False
    return not any(map(logs.recognise, head.splitlines()))


def _document(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"it is not valid JSON: {error}.") from None


def _objects(text: str) -> list[Any]:
    document = _document(text)
    if isinstance(document, dict):
        document = {name.lower(): value for name, value in document.items()}.get("problems")
    if not isinstance(document, list):
        raise InputError('a JSON workload is a list of problems, or has one under "problems".')
    return document
