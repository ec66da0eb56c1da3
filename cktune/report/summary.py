"""The report's sentences and tables, which the page, the Markdown and the terminal share."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cktune.model.records import BACK_TO_BACK, IMPORTED, METHOD, TILE_ENGINE, Status
from cktune.report.escaping import markdown_code, markdown_table
from cktune.report.savings import UNFINISHED, Line, Savings, Total
from cktune.report.speedups import Result, SpeedupSummary
from cktune.report.tables import first_few, microseconds, short_name, tally_of_winners
from cktune.wording import counted

Quote = Callable[[str], str]

_CHECKED_AND_PAIRED = (
    "Each kernel was checked against an fp64 reference, then timed in the same shuffled rounds as "
    "the vendor library, with cold caches. A time is the median over the rounds."
)
_TIMED_ELSEWHERE = "Imported times were measured elsewhere, and cktune has not verified them."
_METHODS = {
    METHOD: (
        f"{_CHECKED_AND_PAIRED} On a GPU a small unrelated kernel ran between launches, as other "
        "work does in a model, and its own time was subtracted."
    ),
    BACK_TO_BACK: (
        f"{_CHECKED_AND_PAIRED} Launches ran back to back, where a kernel marked pdl overlaps the "
        "one before it and so gains more than it does in a model. Tune again for today's method."
    ),
    TILE_ENGINE: _TIMED_ELSEWHERE,
    IMPORTED: _TIMED_ELSEWHERE,
}
_HOW_RESULTS_COUNT = (
    "A kernel wins or loses only where the 95% interval of its speed-up is clear of 1, and a tie "
    "saves nothing. A range has every problem at one end of its interval, and then at the other. "
    "Only these problems are counted, and not the rest of a program."
)
_NO_RANGE = "no range, for want of samples"


class Table(NamedTuple):
    columns: tuple[str, ...]
    """A title that starts with `>` is numeric, and one with `=` holds users' text."""
    rows: list[list[str]]


def headline(savings: Savings) -> str:
    if savings.total:
        claim = _time_saved(savings, savings.total)
    elif savings.compared:
        claim = _mean_speedup(savings.speedups)
    elif any(line.vendor_serves and not line.kernel for line in savings.lines):
        return "No kernel of cktune's was timed beside a library, so there is no saving to show"
    else:
        return "The vendor library was not timed, so there is no saving to show"
    timed = sum(bool(line.vendor_us) for line in savings.lines)
    if timed < len(savings.lines):
        claim += f", on {timed:,} of {len(savings.lines):,} problems"
    if _with_a_stand_in(savings):
        claim += ", with the vendor library in another data type"
    return claim


def _time_saved(savings: Savings, total: Total) -> str:
    kind = "GEMM" if savings.only_gemms else "kernel"
    share = total.saved_us / total.vendor_us
    saves = f"Tuning saves {share:.1%} of your {kind} time"
    costs = f"These kernels take {-share:.1%} more {kind} time than the vendor library"
    if total.saved_range_us is None:
        return f"{costs if share < 0 else saves} ({_NO_RANGE})"
    low, high = (saved / total.vendor_us for saved in total.saved_range_us)
    if low > 0:
        return f"{saves} (range {low:.1%} to {high:.1%})"
    if high < 0:
        return f"{costs} (range {-high:.1%} to {-low:.1%})"
    if low == high:
        return f"Tuning saves none of your {kind} time"
    return f"No clear saving in {kind} time (range {low:,.1%} to {high:.1%})"


def _mean_speedup(speedups: SpeedupSummary) -> str:
    claim = f"Unweighted: {speedups.geomean:.2f}x the vendor library's speed"
    if speedups.geomean_range is None:
        return f"{claim} ({_NO_RANGE})"
    low, high = speedups.geomean_range
    if low <= 1 <= high:
        claim = "Unweighted: no clear difference from the vendor library's speed"
    return f"{claim} (range {low:.2f}x to {high:.2f}x)"


def _with_a_stand_in(savings: Savings) -> int:
    """How many problems the vendor library ran in another type, such as fp32 for fp16."""
    return sum(bool(line.record and not line.record.vendor_is_exact) for line in savings.compared)


def findings(savings: Savings, quote: Quote = str) -> list[str]:
    sentences = []
    if total := savings.total:
        sentences.append(
            f"Weighted by count, the vendor library takes {duration(total.vendor_us)} and this "
            f"ranking {duration(total.vendor_us - total.saved_us)}.{_leaders(savings, quote)}"
        )
    elif not savings.weighted:
        sentences.append(
            "The workload has no counts, so the figures are unweighted and there is no total. "
            "A log or a count column gives one."
        )
    if savings.compared:
        sentences.append(_wins(savings))
    if any(line.vendor_serves for line in savings.lines):
        providers = (line.provider for line in savings.lines if line.provider)
        sentences.append(f"Ranked first: {tally_of_winners(providers)}.")
    return sentences + _left_out(savings, quote) + _cautions(savings)


def _left_out(savings: Savings, quote: Quote) -> list[str]:
    """Which problems are in none of the figures, and why."""
    sentences = []
    for status, words in ((Status.NOT_STARTED, "not started"), (UNFINISHED, "not finished")):
        if names := [quote(each.name) for each in savings.failures if each.status == status]:
            problems = counted(len(names), "problem was", "problems were")
            sentences.append(f"{problems} {words}: {first_few(names)}.")
    if others := savings.by_other_methods:
        methods = " or ".join(sorted({quote(str(line.method)) for line in others}))
        sentences.append(
            f"The figures are by the timing method {quote(str(savings.method))}. They leave out "
            f"{counted(len(others), 'problem')} timed by {methods}, whose times do not compare."
        )
    explained = len(savings.not_reached) + len(others)
    no_vendor = sum(not line.vendor_us for line in savings.lines) - explained
    if no_vendor and savings.compared:
        sentences.append(
            f"The figures leave out {counted(no_vendor, 'problem')} with no vendor time."
        )
    return sentences


def _cautions(savings: Savings) -> list[str]:
    records = [line.record for line in savings.compared if line.record]
    intervals = [line.interval for line in savings.compared if line.interval]
    counts = {
        "Only partly tuned": sum(line.partial for line in savings.lines),
        "With a speed-up that is uncertain by over 10%, as on a busy device": sum(
            high > 1.1**2 * low for low, high in intervals
        ),
        "Timed while the device throttled, for both sides": sum(
            bool(record.clocks and record.clocks.throttled) for record in records
        ),
        "Compared with the vendor library in another data type": _with_a_stand_in(savings),
    }
    return [f"{what}: {counted(count, 'problem')}." for what, count in counts.items() if count]


def _leaders(savings: Savings, quote: Quote) -> str:
    gains = sorted((line for line in savings.lines if line.saved_us > 0), key=lambda g: -g.saved_us)
    if not gains:
        return ""
    share = sum(line.saved_us for line in gains[:3]) / sum(line.saved_us for line in gains)
    return f" {share:.0%} of the gain is in {first_few([quote(g.name) for g in gains[:3]])}."


def _wins(savings: Savings) -> str:
    text = f"cktune's kernels are {savings.speedups.tally()}."
    if served := sum(line.vendor_serves for line in savings.compared):
        text += f" On {served:,} the ranking calls the vendor library instead"
        if total := savings.total:
            text += f"; without that the saving is {total.own_saved_us / total.vendor_us:.1%}"
        text += "."
    return text


def duration(time_us: float) -> str:
    unit, scale = ("s", 1e6) if time_us >= 1e6 else ("ms", 1e3) if time_us >= 1e3 else ("µs", 1)
    return f"{time_us / scale:,.2f} {unit}"


def winner(line: Line, arch: str) -> str:
    return short_name(line.winner, arch) if line.winner else ""


def speedup_text(line: Line) -> str:
    if line.speedup is None:
        return ""
    return "tie" if line.result is Result.TIE else f"{line.speedup.ratio:.2f}x"


def problems(savings: Savings) -> Table:
    times = ">Vendor µs", ">cktune µs", ">Speed-up", ">Interval", ">Saved µs", ">Roof"
    columns = "=Problem", "=Sizes and types", ">Count", *times, "=Winner"
    return Table(columns, [_problem_row(savings, line) for line in savings.lines])


def _problem_row(savings: Savings, line: Line) -> list[str]:
    kernel = winner(line, savings.device.arch)
    if line.partial:
        kernel += " (partial)"
    if line.method not in (None, savings.method):
        kernel += f" (timed by {line.method})"
    return [
        line.name,
        str(line.problem),
        f"{line.count:,}",
        microseconds(line.vendor_us) if line.vendor_us else "",
        microseconds(line.time_us) if line.time_us else "",
        speedup_text(line),
        f"{line.interval[0]:.3f} to {line.interval[1]:.3f}" if line.interval else "",
        f"{line.saved_us:,.1f}" if line.speedup or line.library_speedup else "",
        _roof(line),
        kernel,
    ]


def _roof(line: Line) -> str:
    if not (line.record and line.record.roofline and line.time_us):
        return ""
    floor = line.record.roofline.floor_us(line.problem.flops, line.problem.bytes_moved)
    return f"{floor / line.time_us:.0%}"


def failures(savings: Savings) -> Table:
    rows = [[str(cell) for cell in failure] for failure in savings.failures]
    return Table(("=Problem", "=Kernel", "Status", "=Reason"), rows)


def environment(savings: Savings) -> Table:
    def listed(values: Iterable[Any]) -> str:
        return "; ".join(sorted({str(value) for value in values if value})) or "not recorded"

    records = [line.record for line in savings.lines if line.record]
    versions = {"Vendor library": "vendor", "Driver": "driver", "Compiler": "compiler"}
    rows = [
        ["Device", str(savings.device)],
        *(
            [title, listed(getattr(record.environment, name) for record in records)]
            for title, name in (versions | {"cktune": "cktune"}).items()
        ),
        ["Timing method", listed([savings.method])],
        ["Measured on", listed(record.timestamp[:10] for record in records)],
    ]
    return Table(("Item", "=Value"), rows)


def method(savings: Savings) -> list[str]:
    sentences = []
    if savings.method:
        unknown = "This version of cktune does not know the method that these times were taken by."
        sentences += [_METHODS.get(savings.method, unknown), _HOW_RESULTS_COUNT]
        if not any(line.record for line in savings.lines):
            sentences.append(
                "No records were found, so counts, intervals and failures are not known."
            )
    return sentences


def no_failures(savings: Savings) -> str:
    """What stands in place of an empty table of failures."""
    has_records = any(line.record for line in savings.lines)
    return "None were recorded." if has_records else "Not known, since there are no records."


def document(savings: Savings) -> dict[str, Any]:
    total = savings.total
    return {
        "device": vars(savings.device),
        "method": savings.method,
        "weighted": savings.weighted,
        "vendor_time_us": total and total.vendor_us,
        "saved_us": total and total.saved_us,
        "saved_range_us": total and total.saved_range_us,
        "vendor_ratio_geomean": savings.speedups.geomean,
        "vendor_ratio_geomean_range": savings.speedups.geomean_range,
        "not_reached": savings.not_reached,
        "results": [
            {
                "name": line.name,
                "problem": line.problem.to_json() | {"count": line.count},
                "kernel": line.kernel,
                "winner": line.winner,
                "provider": line.provider,
                "method": line.method,
                "time_us": line.time_us,
                "vendor_time_us": line.vendor_us,
                "vendor_ratio_interval": line.interval,
                "vendor_result": line.result,
                "saved_us": line.saved_us if line.vendor_us else None,
            }
            for line in savings.lines
        ],
    }


def as_markdown(savings: Savings) -> str:
    faults = failures(savings)
    parts = [f"# {headline(savings)}", *findings(savings, markdown_code)]
    parts += ["## Problems", _markdown_table(problems(savings))]
    parts += ["## Failures", _markdown_table(faults) if faults.rows else no_failures(savings)]
    parts += ["## Environment and method", _markdown_table(environment(savings)), *method(savings)]
    return "\n\n".join(parts) + "\n"


def _markdown_table(table: Table) -> str:
    rows = [
        [
            markdown_code(cell) if cell and title[0] == "=" else cell
            for title, cell in zip(table.columns, row, strict=True)
        ]
        for row in table.rows
    ]
    return markdown_table([title.lstrip("=") for title in table.columns], rows)
