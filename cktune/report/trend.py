"""Problems' histories as sentences, tables and a JSON document."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from cktune.gate.history import Observation
from cktune.gate.trend import Step, Trend
from cktune.gate.verdicts import Verdict
from cktune.report.tables import microseconds, varying_types
from cktune.report.terminal import Cell, Paragraphs, Table
from cktune.tuning.records import is_record_file
from cktune.wording import counted

COLUMNS = "Problem", ">Runs", ">Was µs", ">Now µs", ">Change", "Verdict", "Type", "Steps"
_STEPS_NAMED = 3
_SHORT_HASH = 8
_VERDICTS = {
    Verdict.SLOWER: "bold red",
    Verdict.UNSURE: "yellow",
    Verdict.FASTER: "green",
    Verdict.SAME: "",
    Verdict.NEW: "",
}
"""In the order in which they are listed, with their styles."""


def sections(trends: Sequence[Trend]) -> dict[str, list[Trend]]:
    """Under a heading for each device and timing method, with the worst change first."""
    found: dict[str, list[Trend]] = {}
    for trend in trends:
        heading = f"{trend.latest.device}, timed by {trend.latest.method}"
        found.setdefault(heading, []).append(trend)
    return {heading: sorted(own, key=_worst_first) for heading, own in found.items()}


def _worst_first(trend: Trend) -> tuple[int, float]:
    is_same = trend.verdict is Verdict.SAME
    return list(_VERDICTS).index(trend.verdict), -len(trend.steps) if is_same else -abs(
        trend.change
    )


def headline(trends: Sequence[Trend]) -> str:
    counts = Counter(trend.verdict for trend in trends)
    tally = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in _VERDICTS if counts[verdict])
    distinct = len({trend.latest.problem for trend in trends})
    problems = counted(distinct, "problem")
    if distinct < len(trends):
        problems = f"{len(trends):,} histories of {problems}"
    runs = counted(len({run.file for trend in trends for run in trend.runs}), "run")
    return f"{problems} over {runs}: {tally}"


def remarks(trends: Sequence[Trend]) -> list[str]:
    sentences = ["Change is from the first run to the last, so small slowdowns add up."]
    if any(run.timestamp is None for trend in trends for run in trend.runs):
        sentences.append("Some runs have no date, so they are in the order that you named them.")
    if plain := sum(not trend.is_controlled and len(trend.runs) > 1 for trend in trends):
        sentences.append(
            f"For {counted(plain, 'problem')}, no other kernel links all the runs, so a change "
            "may be the machine's."
        )
    return sentences


def label(run: Observation) -> str:
    """What a person finds the run by."""
    if run.commit:
        is_hash = re.fullmatch(r"[0-9a-f]{40,64}", run.commit)
        return run.commit[:_SHORT_HASH] if is_hash else run.commit
    if run.timestamp and is_record_file(Path(run.file)):
        return f"{run.timestamp:%Y-%m-%dT%H:%M}"
    return Path(run.file).name


def percent(change: float) -> str:
    return f"{change:+.1%}" if round(change, 3) else "0.0%"


def rows(trends: Sequence[Trend]) -> list[list[str]]:
    names = [trend.latest.name for trend in trends]
    types = varying_types(names, [trend.latest.problem for trend in trends])
    return [
        [
            trend.latest.name,
            f"{len(trend.runs):,}",
            microseconds(trend.first_us),
            microseconds(trend.fitted_us[-1]),
            "" if trend.verdict is Verdict.NEW else percent(trend.change),
            trend.verdict,
            kind,
            _steps_text(trend),
        ]
        for trend, kind in zip(trends, types, strict=True)
    ]


def largest_steps(trend: Trend) -> list[Step]:
    """In the order of their runs."""
    return sorted(sorted(trend.steps, key=lambda step: -abs(step.change))[:_STEPS_NAMED])


def _steps_text(trend: Trend) -> str:
    if not trend.steps:
        return "gradual" if trend.verdict in (Verdict.SLOWER, Verdict.FASTER) else ""
    largest = largest_steps(trend)
    words = [f"{percent(change)} at {label(trend.runs[run])}" for run, change in largest]
    if others := len(trend.steps) - len(largest):
        words.append(f"and {others:,} more")
    return ", ".join(words)


def terminal(trends: Sequence[Trend]) -> Group:
    parts: list[RenderableType] = []
    for heading, own in sections(trends).items():
        cells: list[list[Cell]] = [
            [*figures, Text(verdict, _VERDICTS[Verdict(verdict)]), kind, steps]
            for *figures, verdict, kind, steps in rows(own)
        ]
        parts += [Paragraphs([heading, ""]), Table(*COLUMNS, rows=cells), Text()]
    return Group(*parts, Paragraphs([*remarks(trends), f"{headline(trends)}."]))


def document(trends: Sequence[Trend]) -> dict[str, Any]:
    ordered = (trend for own in sections(trends).values() for trend in own)
    return {"results": list(map(_trend_json, ordered))}


def _trend_json(trend: Trend) -> dict[str, Any]:
    runs, latest = trend.runs, trend.latest
    return {
        "name": latest.name,
        "problem": latest.problem.to_json(),
        "device": vars(latest.device),
        "method": latest.method,
        "verdict": trend.verdict,
        "change": trend.change,
        "first_time_us": trend.first_us,
        "time_us": trend.fitted_us[-1],
        "controlled": trend.is_controlled,
        "steps": [
            {"run": index, "change": change, **_origin(runs[index])}
            | {"previous": _origin(runs[index - 1]) if index else None}
            for index, change in trend.steps
        ],
        "runs": [
            _origin(run) | {"time_us": run.time_us, "corrected_us": corrected, "fitted_us": fitted}
            for run, corrected, fitted in zip(
                runs, trend.corrected_us, trend.fitted_us, strict=True
            )
        ],
    }


def _origin(run: Observation) -> dict[str, Any]:
    timestamp = run.timestamp and run.timestamp.isoformat()
    return {"file": run.file, "timestamp": timestamp, "commit": run.commit, "kernel": run.kernel}
