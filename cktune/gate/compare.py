"""Judging two stored runs. They never shared a round, so the vendor library is the control."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cktune.dispatch.ranking_entry import finalists_of
from cktune.errors import InputError, NotComparableError
from cktune.gate.verdicts import Finding, Outcome, Verdict
from cktune.model.problems import AnyProblem
from cktune.model.records import VENDOR, Measurement, Record, Status
from cktune.model.statistics import median_interval
from cktune.wording import counted

# The least that two runs of one kernel are allowed to differ by, which no one run's samples show.
_CONTROLLED_MARGIN, _UNCONTROLLED_MARGIN = 0.02, 0.15
_RISK = 0.01  # Less than the gate's, since there can be no second look.
_ENOUGH_FOR_SCATTER = 8
_MAD_TO_DEVIATION = 1.4826

Run = Mapping[AnyProblem, Record]


def compare(old: Run, new: Run, threshold: float) -> Outcome:
    _check_comparable(old, new)
    pairs = [(record, new.get(problem)) for problem, record in old.items() if is_timed(record)]
    if not pairs:
        raise InputError("The first run holds no timings.")
    findings = [_measure_worst(a, b, _RISK / len(pairs)) for a, b in pairs]
    drifts = [finding.drift for finding in findings if finding.drift]
    # Real changes scatter the ratios too. The control has none, but has noise that ratios lose.
    spreads = _scatter([f.ratio for f in findings if f.ratio]), math.sqrt(2) * _scatter(drifts)
    scatter = min(spreads) if len(drifts) >= _ENOUGH_FOR_SCATTER else spreads[0]
    findings = [_widened(finding, scatter, threshold) for finding in findings]
    drift = statistics.median(drifts) if drifts else None
    findings += [
        Finding(record.name, Verdict.WRONG, problem, m.reason, kernel=m.kernel)
        for problem, record in new.items()
        if problem not in old or not is_timed(old[problem])
        for m in record.failures[:1]
        if m.status is Status.WRONG
    ]
    notes = ["Advisory only: these runs were not interleaved. The gate's evidence is firm."]
    if bare := sum(bool(f.ratio and not f.drift) for f in findings):
        notes.append(
            f"For {counted(bare, 'problem')} the runs lack times of the same vendor library, so "
            f"there is no control and the margin is {_UNCONTROLLED_MARGIN:.0%}."
        )
    if unmatched := sum(bool(b and _leading_library(a) and not b.vendor) for a, b in pairs):
        notes.append(
            f"A library was the fastest on {counted(unmatched, 'problem')} in the first run, "
            "and the second has no library's time there."
        )
    if drift and abs(drift - 1) > threshold:
        notes.append(f"The vendor library took {drift:.2f} times as long, which is divided out.")
    if added := len(new.keys() - {a.problem for a, _ in pairs}):
        notes.append(
            f"The speed of {counted(added, 'problem')} with no time in the first run is not judged."
        )
    device = pairs[0][0].environment.device
    title = f"Comparison on {device}"
    return Outcome(
        title, device.arch, tuple(findings), threshold, tuple(notes), drift, advisory=True
    )


def _check_comparable(old: Run, new: Run) -> None:
    first, second = (next(iter(run.values())).environment.device for run in (old, new))
    if first != second:
        raise NotComparableError(f"The first run is from {first}, and the second from {second}.")
    for problem in old.keys() & new.keys():
        if len(methods := {old[problem].method, new[problem].method} - {None}) > 1:
            raise NotComparableError(
                f"{old[problem].name} was timed by two methods, {' and '.join(map(str, methods))}."
            )


def _time(record: Record) -> float | None:
    return record.best.time_us if record.best else None


def is_timed(record: Record) -> bool:
    return bool(_time(record) or _leading_library(record))


def _leading_library(record: Record) -> Measurement | None:
    """The kernel that a dispatcher would run, if that is a library's."""
    winner = next(iter(finalists_of(record)), None)
    return winner if winner in record.vendor else None


def _as_dispatched(record: Record) -> Record:
    """With the winner as its best kernel, whoever wrote that."""
    winner = _leading_library(record)
    return replace(record, measurements=(winner, *record.measurements)) if winner else record


def _measure_worst(old: Record, new: Record | None, risk: float) -> Finding:
    """Judges our best kernel, and the winner too if both runs had libraries."""
    only_libraries_ran = new and not new.measurements
    if only_libraries_ran or not _time(old):
        return _measure(_as_dispatched(old), new and _as_dispatched(new), risk)
    own = _measure(old, new, risk)
    if not (own.ratio and new and old.vendor and new.vendor):
        return own
    winner = _measure(_as_dispatched(old), _as_dispatched(new), risk)
    # Where the default call wins both, its ratio is 1 by construction, and says nothing.
    is_control = winner.kernel == winner.baseline_kernel == VENDOR
    return winner if not is_control and (winner.ratio or 0) > own.ratio else own


def _measure(old: Record, new: Record | None, risk: float) -> Finding:
    """The interval is only that of the samples, so far."""
    assert old.best
    blank = Finding(old.name, Verdict.MISSING, old.problem, baseline_kernel=old.best.kernel)
    if new is None:
        return replace(blank, reason="the second run lacks it")
    known = {m.kernel for m in old.failures}
    for failure in new.failures:
        fresh = failure.status is Status.WRONG and failure.kernel not in known
        if fresh or failure.kernel == old.best.kernel or not new.best:
            verdict = Verdict.of_failure(failure.status)
            return replace(blank, verdict=verdict, reason=failure.reason, kernel=failure.kernel)
    if not (new.best and (after := _time(new)) and (before := _time(old))):
        return replace(blank, reason="no kernel was timed on it in the second run")
    controls = old.default_call_us(old.best.stage), new.default_call_us(new.best.stage)
    # The vendor's best may be another kernel in each run, so it would be no control.
    runs = old.beside_the_default_call(), new.beside_the_default_call()
    libraries = {run.environment.vendor for run in runs} - {None}
    drift = (
        controls[1] / controls[0] if controls[0] and controls[1] and len(libraries) < 2 else None
    )
    ratio = after / before / (drift or 1)
    width = math.hypot(*(_half_width(record, bool(drift), risk) for record in runs))
    return replace(
        blank,
        kernel=new.best.kernel,
        ratio=ratio,
        interval=(ratio / math.exp(width), ratio * math.exp(width)),
        time_us=after,
        baseline_time_us=before,
        drift=drift,
    )


def _half_width(record: Record, controlled: bool, risk: float) -> float:
    assert record.best
    values: Sequence[float] = record.best.samples_us
    if controlled and (vendor := record.vendor_at(record.best.stage)):
        values = [ours / theirs for ours, theirs in zip(values, vendor.samples_us, strict=False)]
    if not values:
        return 0.0
    low, high = median_interval(values, risk) or (min(values), max(values))
    return math.log(high / low) / 2


def _scatter(ratios: Sequence[float]) -> float:
    """How far the most extreme log ratio may lie from the others by chance alone."""
    log_ratios = list(map(math.log, ratios))
    if len(log_ratios) < _ENOUGH_FOR_SCATTER:
        return 0.0
    middle = statistics.median(log_ratios)
    deviation = _MAD_TO_DEVIATION * statistics.median(abs(x - middle) for x in log_ratios)
    return deviation * statistics.NormalDist().inv_cdf(1 - _RISK / 2 / len(log_ratios))


def _widened(finding: Finding, scatter: float, threshold: float) -> Finding:
    if not (finding.ratio and finding.interval):
        return finding
    margin = math.log1p(_CONTROLLED_MARGIN if finding.drift else _UNCONTROLLED_MARGIN)
    own = math.log(finding.interval[1] / finding.ratio)
    factor = math.exp(max(scatter, math.hypot(own, margin)))
    interval = finding.ratio / factor, finding.ratio * factor
    return replace(finding, interval=interval, verdict=Verdict.of_interval(interval, threshold))
