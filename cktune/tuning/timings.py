"""Records reduced to what a search or a fit needs: for each problem, times on one scale."""

import math
import statistics
from collections.abc import Iterable

from cktune.model.problems import AnyProblem
from cktune.model.records import Record, Stage

Timings = dict[AnyProblem, dict[str, float]]
"""Microseconds, by kernel id."""


def timings_of(records: Iterable[Record]) -> Timings:
    """Of a kernel's measurements the latest counts, so one since proven faulty has no time."""
    found: Timings = {}
    for record in sorted(records, key=lambda record: record.timestamp):
        earlier, times = found.get(record.problem, {}), _on_one_scale(record)
        # Two runs differ as a whole. The kernels that were in both show by how much.
        shared = [times[name] / earlier[name] for name in earlier.keys() & times.keys()]
        scale, faulty = statistics.median(shared or [1]), record.proven_faulty
        kept = {name: scale * time for name, time in earlier.items() if name not in faulty}
        found[record.problem] = kept | times
    return {problem: times for problem, times in found.items() if times}


def _on_one_scale(record: Record) -> dict[str, float]:
    """The final's. A screening is too short to reach the power limit, so its times are lower."""
    timed = [m for m in record.measurements if m.time_us]
    slowness = {stage: _slowness(record, stage) for stage in {m.stage for m in timed}}
    final = slowness.get(Stage.FINAL, 1.0)
    return {m.kernel: (m.time_us or math.nan) * final / slowness[m.stage] for m in timed}


def _slowness(record: Record, stage: Stage | None) -> float:
    """A stage's times over the screening's, by the kernels in both, or else by the vendor's."""
    pairs = [(m.time_us, m.screen_us) for m in record.measurements if m.stage is stage]
    if not any(late and early for late, early in pairs):
        pairs = [(record.default_call_us(stage), record.default_call_us(Stage.SCREEN))]
    return statistics.median([late / early for late, early in pairs if late and early] or [1.0])
