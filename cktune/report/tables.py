"""Terminal tables. Users' names go in as Text, so that none is ever read as markup."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from cktune.errors import InputError
from cktune.kernels.families import space_of
from cktune.kernels.key import KernelKey
from cktune.model.records import Record, Status
from cktune.report import results
from cktune.report.escaping import printable
from cktune.report.speedups import Result
from cktune.wording import counted

_MOST_NAMED = 5


def table(*columns: str, rows: Iterable[Sequence[str | Text]] = ()) -> Table:
    """A column whose title starts with `>` is numeric: right-aligned, and never wrapped."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for title in columns:
        numeric = title.startswith(">")
        made.add_column(
            title.lstrip(">"),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return made


def microseconds(time: float) -> str:
    return f"{time:,.{2 if time < 100 else 1 if time < 1000 else 0}f}"


def first_few(names: Sequence[str]) -> str:
    """Such as "a, b and c", or "a, b, c, d, e and 7 more"."""
    shown = list(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        shown.append(f"{len(names) - _MOST_NAMED:,} more")
    *others, last = shown
    return f"{', '.join(others)} and {last}" if others else last


def short_name(identifier: str, arch: str) -> str:
    """What tells a problem's candidates apart, in a width that a table can hold."""
    try:
        key = KernelKey.parse(identifier, arch)
    except InputError:  # Not one of cktune's own.
        return identifier
    space, fields = space_of(key), key.fields
    words = [str(key.algorithm.tile), str(key.algorithm.pipeline)]
    for name in ("warp", "wave", "scheduler", "epilogue", "persistent", "pad_m", "pad_n", "pad_k"):
        if name in space.knobs and (value := fields[name]) != space.choices(name, fields)[0]:
            words.append(
                name if value is True else f"no-{name}" if value is False else f"{name}={value}"
            )
    return " ".join([*words, *(x for x in key.suffixes if not x.startswith(("conv-", "op-")))])


def bench_table(records: Sequence[Record], top: int) -> Group:
    """The best `top` kernels of each problem, and a summary."""
    lines = []
    for record in records:
        first = results.winner(record)
        sound = [row for row in results.rows(record) if row["status"] is Status.OK][:top]
        libraries = [row for row in results.library_rows(record) if row["status"] is Status.OK]
        if not sound:
            sound = libraries[:top]
        for place, row in enumerate(sound):
            kernel = short_name(row["kernel"], record.environment.device.arch)
            if row["partial"]:
                kernel += " (partial)"
            name = "" if place else record.name
            winner = results.provider_name(first) if first and not place else ""
            lines.append([name, *_figures(row), winner, kernel])
        if not sound:
            outcome = "no kernel ran it" if results.was_started(record) else "not started"
            lines.append([record.name, *[""] * 7, Text(outcome, "red")])
    figures = ">Time µs", ">±%", ">TFLOP/s", ">GB/s", ">Roof", ">Vendor"
    columns = "Problem", *figures, "Winner", "Kernel"
    return Group(table(*columns, rows=lines), *map(Text, _summary(records)))


def _figures(row: dict[str, Any]) -> list[str | Text]:
    time, interval = row["time_us"], row["interval_us"]
    return [
        microseconds(time) + ("*" if row["throttled"] else ""),
        f"{50 * (interval[1] - interval[0]) / time:.1f}" if interval else "",
        f"{row['tflops']:.{3 if row['tflops'] < 1 else 1}f}",
        f"{row['gb_per_s']:,.{1 if row['gb_per_s'] < 100 else 0}f}",
        f"{row['roofline_share']:.0%}" if row["roofline_share"] else "",
        _against_the_vendor(row),
    ]


def _against_the_vendor(row: dict[str, Any]) -> str | Text:
    ratio, result = row["vendor_ratio"], row["vendor_result"]
    if not ratio:
        return ""
    if result is Result.TIE:
        return "tie"
    colours = {Result.WIN: "green", Result.LOSS: "yellow"}
    return Text(f"{ratio:.2f}x", colours.get(result, ""))


def _summary(records: Sequence[Record]) -> list[str]:
    lines = ["", _tally([record for record in records if results.was_started(record)])]
    if names := [printable(record.name) for record in records if not results.was_started(record)]:
        problems = counted(len(names), "problem was", "problems were")
        lines.append(f"The budget ran out, and {problems} not started: {first_few(names)}.")
    summary = results.speedups(records)
    if summary.geomean:
        mean = f"geometric mean {summary.geomean:.3f}x"
        if summary.geomean_range:
            low, high = summary.geomean_range
            if low <= 1 <= high:
                mean = "no clear difference overall"
            mean += f" (range {low:.3f}x to {high:.3f}x)"
        lines.append(f"Vendor is the time of {results.vendor_label(records)} over ours: {mean}.")
        lines.append(f"Our best kernel is {summary.tally()}.")
    winners = filter(None, map(results.winner, records))
    if any(record.vendor for record in records) and (
        wins := [*map(results.provider_name, winners)]
    ):
        lines.append(f"Ranked first: {tally_of_winners(wins)}.")
    if any(record.clocks and record.clocks.throttled for record in records):
        lines.append("* The device was throttling, for the vendor as for us.")
    return lines


def tally_of_winners(providers: Iterable[str]) -> str:
    """Such as "cktune on 12, cublaslt on 3 and torch on 1"."""
    return first_few([f"{name} on {count:,}" for name, count in Counter(providers).most_common()])


def verify_table(records: Sequence[Record], declining_is_fine: bool) -> Group:
    declined = "dim" if declining_is_fine else "red"
    lines: list[list[str | Text]] = [
        [
            record.name,
            str(record.problem),
            Text(
                _counts([record]) or "no kernel",
                "red" if record.failures else "green" if record.is_served else declined,
            ),
        ]
        for record in records
    ]
    return Group(
        table("Problem", "Sizes and types", "Kernels", rows=lines), Text(f"\n{_tally(records)}")
    )


def self_test_lines(records: Sequence[Record]) -> list[str]:
    """Markdown, to paste into a bug report. The records are named after their families."""
    lines = []
    for family in dict.fromkeys(record.name for record in records):
        own = [record for record in records if record.name == family]
        kernels = {m.kernel for record in own for m in record.measurements}
        lines.append(
            f"- {family} family, {len(kernels)} kernels on {len(own)} problems: {_counts(own)}"
        )
        lines += [
            f"  - `{m.kernel}` on {r.problem}: {m.status}: {m.reason}"
            for r in own
            for m in r.failures
        ]
    return lines


def _counts(records: Sequence[Record]) -> str:
    counts = Counter(m.status for r in records for m in (*r.measurements, *r.library_results))
    return ", ".join(f"{counts[status]:,} {status}" for status in Status if counts[status])


def _tally(records: Sequence[Record]) -> str:
    return f"Kernels over {counted(len(records), 'problem')}: {_counts(records) or 'none'}."


def faults(record: Record) -> list[str]:
    """What went wrong with a problem, for the user to see at once."""
    lines = [
        f"{m.status.upper()}: {m.kernel} on {record.name}: {m.reason}" for m in record.failures
    ]
    lines += [
        f"{m.status.upper()}: {m.kernel} ({results.provider_name(m)}) on {record.name}: {m.reason}"
        for m in record.library_results
        if m.reason
    ]
    if not (record.is_served or record.failures):
        reason = results.rows(record)[0]["reason"]
        lines.append(f"No kernel can run {record.name} ({record.problem}): {reason}.")
    return lines
