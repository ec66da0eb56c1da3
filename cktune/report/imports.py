"""What `import` made of a workload, a line at a time, since there may be a million of them."""

import heapq
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat, zip_longest
from textwrap import wrap
from typing import Any, NamedTuple

from cktune.model.reading import Reading
from cktune.report.escaping import printable
from cktune.wording import counted
from cktune.workloads.readings import Kind
from cktune.workloads.scan import Lines, Scan, ScanEntry

_NARROWEST = 20


class Row(NamedTuple):
    text: str
    source: str
    kind: Kind | None = None
    """Why its lines are skipped, if they are."""


def json_lines(scans: Sequence[Scan]) -> Iterator[str]:
    """One document, with a line for each problem and for each line that was skipped."""
    yield '{"problems": ['
    yield from _listed(
        json.dumps(_problem(scan, entry), allow_nan=False)
        for scan in scans
        for entry in scan.entries
    )
    yield '], "skipped": ['
    yield from _listed(line for scan in scans for line in _skipped(scan))
    yield '], "not_runnable": ['
    yield from _listed(
        json.dumps({"reason": reason, "file": scan.origin, "lines": numbers})
        for scan in scans
        for reason, numbers in scan.not_runnable().items()
    )
    yield "]}"


def rows(scan: Scan, width: int | None = None) -> Iterator[Row]:
    """A heading, then each reading beside the first line that gave it, in the file's order.

    Given a terminal's width, readings are wrapped and sources are cut to two lines.
    """
    groups: list[tuple[Lines, str, str, Kind | None]] = [
        *((entry, f"{entry.count:,}", *_verdict(entry.reading)) for entry in scan.entries),
        *((lines, "", f"{kind}: {why}", kind) for (kind, why), lines in scan.skipped.items()),
    ]
    cells = [(scan.unit.title(), "Count", "Reading", printable(scan.origin), None)] + [
        (_numbers(lines), count, printable(text), printable(" ".join(lines.source.split())), kind)
        for lines, count, text, kind in sorted(groups, key=lambda group: group[0].numbers[0])
    ]
    first, second, third = (max(len(str(row[column])) for row in cells) for column in (0, 1, 2))
    third = min(third, max(_NARROWEST, width * 2 // 5) if width else third)
    room = width and max(_NARROWEST, width - first - second - third - 6)
    for numbers, count, text, source, kind in cells:
        texts, sources = [text], [source]
        if room:
            texts = wrap(text, third, break_on_hyphens=False)
            sources = wrap(source, room, max_lines=2, placeholder="…", break_on_hyphens=False)
        for part, beside in zip_longest(texts, sources, fillvalue=""):
            yield Row(f"{numbers:<{first}}  {count:>{second}}  {part:<{third}}  ", beside, kind)
            numbers = count = ""


def tally(scans: Sequence[Scan]) -> str:
    skipped: Counter[Kind] = Counter()
    for skip, lines in (pair for scan in scans for pair in scan.skipped.items()):
        skipped[skip.kind] += len(lines.numbers)
    entries = [entry for scan in scans for entry in scan.entries]
    kinds = ", ".join(f"{skipped[kind]:,} {kind}" for kind in Kind if skipped[kind])
    calls = sum(entry.count for entry in entries)
    units = {scan.unit for scan in scans}
    unit = units.pop() if len(units) == 1 else "line"
    text = f"Read {counted(len(entries), 'problem')} in {counted(calls, 'call')}"
    text += f", and skipped {counted(skipped.total(), unit)}: {kinds}." if kinds else "."
    if number := sum(entry.reading.why_not_runnable() is not None for entry in entries):
        text += f" Other commands skip {number:,} of the problems, which cannot run as stated."
    return text


def _verdict(reading: Reading) -> tuple[str, Kind | None]:
    if reason := reading.why_not_runnable():
        return f"{reading.described()} (unsupported: {reason})", Kind.UNSUPPORTED
    return reading.described(), None


def _numbers(lines: Lines) -> str:
    first, others = lines.numbers[0], len(lines.numbers) - 1
    return f"{first} +{others:,}" if others > 1 else ",".join(map(str, lines.numbers))


def _problem(scan: Scan, entry: ScanEntry) -> dict[str, Any]:
    document = {"name": entry.name} if entry.name else {}
    prior = {"prior": entry.prior.to_json()} if entry.prior else {}
    source = {"file": scan.origin, "lines": entry.numbers.tolist()}
    return {**document, **entry.reading.to_json(), "count": entry.count, **prior, **source}


def _skipped(scan: Scan) -> Iterator[str]:
    groups = (
        zip(lines.numbers, repeat(json.dumps(skip._asdict() | {"file": scan.origin})[1:]))
        for skip, lines in scan.skipped.items()
    )
    return (f'{{"line": {number}, {rest}' for number, rest in heapq.merge(*groups))


def _listed(items: Iterable[str]) -> Iterator[str]:
    previous = None
    for item in items:
        if previous:
            yield f"  {previous},"
        previous = item
    if previous:
        yield f"  {previous}"
