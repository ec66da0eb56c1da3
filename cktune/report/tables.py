"""The tables of `bench`, `tune` and `verify`, and the cells that other tables share with them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Group
from rich.text import Text

from cktune.dispatch.ranking import Ranking
from cktune.errors import InputError
from cktune.kernels.families import space_of
from cktune.kernels.key import KernelKey
from cktune.model.problems import AnyProblem
from cktune.model.records import VENDOR, Record, Status
from cktune.report import results
from cktune.report.speedups import Result
from cktune.report.terminal import Cell, Paragraphs, Table
from cktune.wording import counted

_MOST_NAMED = 5
_FIGURES = ">Time µs", ">±%", ">TFLOP/s", ">GB/s", ">Roof", ">Vendor"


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


def varying_types(names: Sequence[str], problems: Sequence[AnyProblem | None]) -> list[str]:
    """For each row, the type, layout, batch, epilogue and so on that not every row has.

    What the row's name already says is left out.
    """
    described = [_type_words(problem) if problem else [] for problem in problems]
    sets = [set(words) for words in described if words]
    shared = set.intersection(*sets) if sets else set()
    return [
        " ".join(word for word in words if word not in shared and f" {word} " not in f"{name} ")
        for name, words in zip(names, described, strict=True)
    ]


def _type_words(problem: AnyProblem) -> list[str]:
    """Such as ["bf16", "rcr", "batch=4", "epilogue=gelu(acc + bias)"]."""
    plain, *settings = re.split(r" (?=\w+=[^=])", str(problem).removeprefix(problem.title))
    return [*plain.split(), *settings]


def bench_table(records: Sequence[Record], top: int, ranking: Ranking | None = None) -> Group:
    """Each problem's winner and best `top` kernels, and a summary.

    `ranking` is the one that these records were merged into.
    """
    types = varying_types([r.name for r in records], [r.problem for r in records])
    lines: list[list[Cell]] = []
    for record, kind in zip(records, types, strict=True):
        rows = _kernel_rows(record, top, ranking)
        for place, (figures, kernel) in enumerate(rows):
            lines.append(["" if place else record.name, *figures, "" if place else kind, kernel])
    table = Table("Problem", *_FIGURES, "Type", "Kernel", rows=lines, optional="GB/s")
    return Group(table, Paragraphs(_summary(records)))


def _kernel_rows(
    record: Record, top: int, ranking: Ranking | None
) -> list[tuple[Sequence[Cell], Cell]]:
    """The figures and the name of each kernel that is shown. The ranking's pick is first."""
    arch, blank = record.environment.device.arch, [""] * len(_FIGURES)
    own = [row for row in results.rows(record) if row["status"] is Status.OK]
    libraries = [row for row in results.library_rows(record) if row["status"] is Status.OK]
    if not (shown := (own or libraries)[:top]):
        outcome = "no kernel ran it" if results.was_started(record) else "not started"
        return [(blank, Text(outcome, "red"))]
    winner = results.winner(record)
    ranked = ranking.measured(record.problem) if ranking else []
    pick = ranked[0] if ranked else winner and winner.kernel
    first = [row for row in own + libraries if row["kernel"] == pick]
    rows: list[tuple[Sequence[Cell], Cell]] = []
    if pick and not first:
        rows.append((blank, f"{short_name(pick, arch)} (ranked earlier)"))
    for row in first + [row for row in shown if row["kernel"] != pick]:
        kernel = short_name(row["kernel"], arch)
        if row["kernel"] == VENDOR:
            kernel += f" ({row['provider']})"
        rows.append((_figures(row), f"{kernel} (partial)" if row["partial"] else kernel))
    return rows


def _figures(row: dict[str, Any]) -> list[Cell]:
    time, interval = row["time_us"], row["interval_us"]
    return [
        microseconds(time) + ("*" if row["throttled"] else ""),
        f"{50 * (interval[1] - interval[0]) / time:.1f}" if interval else "",
        f"{row['tflops']:.{3 if row['tflops'] < 1 else 1}f}",
        f"{row['gb_per_s']:,.{1 if row['gb_per_s'] < 100 else 0}f}",
        f"{row['roofline_share']:.0%}" if row["roofline_share"] else "",
        _against_the_vendor(row),
    ]


def _against_the_vendor(row: dict[str, Any]) -> Cell:
    ratio, result = row["vendor_ratio"], row["vendor_result"]
    if not ratio:
        return ""
    if result is Result.TIE:
        return "tie"
    colours = {Result.WIN: "green", Result.LOSS: "yellow"}
    return Text(f"{ratio:.2f}x", colours.get(result, ""))


def _summary(records: Sequence[Record]) -> list[str]:
    lines = ["", _tally([record for record in records if results.was_started(record)])]
    if names := [record.name for record in records if not results.was_started(record)]:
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
        lines.append(f"The vendor library is {results.vendor_label(records)}.")
        lines.append(f"Vendor is its time over ours: {mean}.")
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
    lines: list[list[Cell]] = [
        [
            record.name,
            Text(
                _counts([record]) or "no kernel",
                "red" if record.failures else "green" if record.is_served else declined,
            ),
            str(record.problem),
        ]
        for record in records
    ]
    table = Table("Problem", "Kernels", "Sizes and types", rows=lines)
    return Group(table, Paragraphs(["", _tally(records)]))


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
