"""Reading many stored runs as one table, with a row for each problem in each run."""

import json
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from cktune import files
from cktune.dispatch.ranking_entry import finalists_of
from cktune.errors import InputError, NewerFormatError
from cktune.gate.stored_runs import read_run
from cktune.model.arch import DeviceModel
from cktune.model.problems import AnyProblem, read_problem
from cktune.model.records import Record, Stage
from cktune.model.statistics import median_interval
from cktune.tuning.merging import holds_records
from cktune.tuning.records import read_records, record_files, records_beside

# How many standard errors lie on each side of a stored interval. A gate's share a risk of 5%.
_RECORD_DEVIATIONS, _GATE_DEVIATIONS = 2.0, 3.3


class Observation(NamedTuple):
    """What one run measured of one problem."""

    device: DeviceModel
    method: str
    problem: AnyProblem
    name: str
    file: str
    timestamp: datetime | None
    commit: str | None
    kernel: str
    time_us: float
    is_gate: bool
    control: str | None
    """What was timed in the same rounds: the baseline's code, or the vendor library."""
    control_us: float | None
    code: str | None = None
    """A gate's kernel, named as `control` names the baseline's."""
    noise: float = 0.0
    """The relative standard error that the run's own samples show, if it kept any."""


class History(NamedTuple):
    table: pd.DataFrame
    """Its columns are an `Observation`'s fields, and its rows are in the order of the files."""
    skipped: list[str]
    """Why each file that is left out could not be used."""


def read_history(paths: Sequence[Path]) -> History:
    """One CI job that failed and left a broken file does not hide the history of the others."""
    observations: list[Observation] = []
    skipped = []
    for path in run_files(paths):
        try:
            observations += _observations(path)
        except NewerFormatError:
            raise
        except InputError as error:
            skipped.append(str(error))
    if not observations:
        raise InputError(skipped[0] if skipped else "These files hold no timings.")
    for reason in skipped:
        warnings.warn(f"{reason} It is skipped.", stacklevel=1)
    table = pd.DataFrame(observations, columns=Observation._fields, dtype=object)
    identity = ["device", "method", "problem", "timestamp", "time_us"]
    is_copy = table.duplicated(identity) & table["timestamp"].notna()
    return History(table[~is_copy], skipped)


def run_files(paths: Iterable[Path]) -> list[Path]:
    """A file for each run. A folder stands for its records, or else for its JSON files."""
    found = []
    for path in paths:
        if not path.exists():
            raise InputError(f"Cannot read {path}: No such file or directory.")
        if not path.is_dir():
            found.append(path)
        elif inside := list(record_files(path)) or sorted(path.glob("[!.]*.json")):
            found += inside
        else:
            raise InputError(f"{path} holds no records, and no JSON files.")
    return list({path.resolve(): path for path in found}.values())


def _observations(path: Path) -> list[Observation]:
    if holds_records(path):
        return _of_records(read_records(path), path)
    text = files.read_text(path)
    with files.parsing(path, "gate output, ranking or run"):
        document = json.loads(text)
        if "verdict" in document:
            return list(_of_gate_output(document, path))
    latest, folder = read_run(path), records_beside(path)
    earlier = [
        observation
        for file in (record_files(folder) if folder.is_dir() else ())
        for observation in _of_records(read_records(file), file)
    ]
    recorded = {(observation.method, observation.problem) for observation in earlier}
    others = (r for r in latest.values() if (r.method, r.problem) not in recorded)
    return earlier + _of_records(others, path)


def _of_gate_output(document: dict[str, Any], path: Path) -> Iterator[Observation]:
    if document["advisory"] or document["threshold"] is None:
        raise InputError("it is from `compare` or a static check, and neither times anything.")
    if "device" not in document:
        raise InputError("it does not say its device, which cktune 0.1 did not write.")
    stored, commit = document["device"], document["commit"]
    device = DeviceModel(str(stored["name"]), str(stored["arch"]), int(stored["compute_units"]))
    timestamp = _moment(document["timestamp"])
    for row in document["results"]:
        if row["time_us"] is not None:
            problem = read_problem(row["problem"])
            yield Observation(
                device=device,
                method=str(document["method"]),
                problem=problem,
                name=str(row["name"] or problem.title),
                file=str(path),
                timestamp=timestamp,
                commit=commit and str(commit),
                kernel=str(row["kernel"]),
                time_us=_time(row["time_us"]),
                is_gate=True,
                control=f"{row['baseline_kernel']} {row['baseline_digest']}",
                control_us=_time(row["baseline_time_us"]),
                code=f"{row['kernel']} {row['digest']}",
                noise=_standard_error(row["interval"], _GATE_DEVIATIONS),
            )


def _of_records(records: Iterable[Record], path: Path) -> list[Observation]:
    """Each problem's winner. A run of `tune` may store a problem twice, and the later counts."""
    latest = {}
    for record in records:
        winner = next(iter(finalists_of(record)), None)
        if winner and winner.time_us and record.method:
            with files.parsing(path, "run"):
                timestamp = _moment(record.timestamp)
            vendor_us = None if winner.is_baseline else record.default_call_us(Stage.FINAL)
            beside = record.beside_the_default_call()
            interval = median_interval(winner.samples_us)
            if vendor_us:
                interval = beside.speedup_interval(winner)
            library = beside.environment.vendor or "vendor"
            latest[record.environment.device, record.method, record.problem] = Observation(
                device=record.environment.device,
                method=record.method,
                problem=record.problem,
                name=record.name,
                file=str(path),
                timestamp=timestamp,
                commit=None,
                kernel=winner.kernel,
                time_us=winner.time_us,
                is_gate=False,
                control=library if vendor_us else None,
                control_us=vendor_us,
                noise=_standard_error(interval, _RECORD_DEVIATIONS),
            )
    return list(latest.values())


def _standard_error(interval: Sequence[float] | None, deviations: float) -> float:
    if not interval:
        return 0.0
    low, high = map(_time, interval)
    return math.log(high / low) / 2 / deviations


def _moment(text: str | None) -> datetime | None:
    if not text:
        return None
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _time(value: float) -> float:
    if not 0 < value < math.inf:
        raise InputError(f"{value} is not a time.")
    return float(value)
