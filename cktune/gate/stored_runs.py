"""Reading a stored run of any kind as records: the latest for each problem."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from cktune import files
from cktune.dispatch.ranking import Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.errors import InputError
from cktune.gate import baseline
from cktune.gate.compare import is_timed
from cktune.model.arch import DeviceModel
from cktune.model.problems import AnyProblem, read_problem
from cktune.model.records import VENDOR, Environment, Measurement, Record, Stage, Status
from cktune.providers.registry import origin_of
from cktune.tuning.merging import holds_records
from cktune.tuning.records import read_records, records_beside


def read_run(path: Path) -> dict[AnyProblem, Record]:
    """A folder or file of records, a ranking, a baseline, or the output of `bench --json`."""
    records = sorted(_records(path), key=lambda record: record.timestamp)
    if not any(record.failures or is_timed(record) for record in records):
        raise InputError(f"{path} holds no timings.")
    if len(devices := {str(record.environment.device) for record in records}) > 1:
        raise InputError(f"{path} mixes {' and '.join(sorted(devices))}. Name one device's file.")
    return {record.problem: record for record in records}


def _records(path: Path) -> Iterable[Record]:
    if holds_records(path):
        return read_records(path, strict=True)  # A skipped line could hide a slowdown or a fault.
    text = files.read_text(path)
    with files.parsing(path, "ranking, baseline or run"):
        document = json.loads(text)
        if "results" in document:
            return list(_of_results(document))
        is_baseline = document.get("format") == baseline.FORMAT
    return _of_baseline(baseline.Baseline.load(path)) if is_baseline else _of_ranking(path)


def _of_baseline(stored: baseline.Baseline) -> Iterator[Record]:
    for entry in stored.entries:
        assert stored.environment
        item, samples = entry.item, entry.samples_us
        timed = Measurement(
            entry.kernel, Status.OK, stage=Stage.FINAL, samples_us=samples, time_us=entry.time_us
        )
        head = item.name, item.count, item.problem, stored.environment, stored.timestamp
        yield _with(Record(*head, (), method=stored.method), [timed])


def _of_ranking(path: Path) -> Iterator[Record]:
    """With the raw samples, where the records that made an entry lie beside it."""
    ranking, folder = Ranking.load(path), records_beside(path)
    sources = {
        record.problem: record
        for record in (read_records(folder) if folder.is_dir() else ())
        if RankingEntry.of(record) == ranking.entries.get(record.problem)
    }
    for problem, entry in ranking.entries.items():
        times = [_timed(kernel, time) for kernel, time in entry.times_us.items() if time]
        bare = _bare(entry.name, problem, ranking.device, None, entry.method, times)
        yield sources.get(problem, bare)


def _of_results(document: dict[str, Any]) -> Iterator[Record]:
    rows: dict[AnyProblem, list[dict[str, Any]]] = {}
    for row in document["results"]:
        fields = {name: value for name, value in row["problem"].items() if name != "count"}
        rows.setdefault(read_problem(fields), []).append(row)
    device = DeviceModel(**document["device"])
    winners = {(row["name"], row["kernel"]) for row in document.get("winners", ())}
    for problem, listed in rows.items():
        first = listed[0]
        measurements = [
            _timed(str(row["kernel"]), row["time_us"])
            if row["time_us"]
            else Measurement(str(row["kernel"] or ""), Status(row["status"]), str(row["reason"]))
            for row in listed
            if not origin_of(str(row["kernel"] or "")).is_library
            or (row["kernel"] != VENDOR and (row["name"], row["kernel"]) in winners)
        ]
        if control_us := first.get("vendor_default_time_us") or first["vendor_time_us"]:
            measurements.append(_timed(VENDOR, control_us))
        vendor, method = document["vendor"], document["method"]
        record = _bare(str(first["name"]), problem, device, vendor, method, measurements)
        # A default call that did not win may have run a stand-in, which cannot be dispatched.
        yield replace(record, vendor_is_exact=(first["name"], VENDOR) in winners)


def _timed(kernel: str, time_us: float) -> Measurement:
    if not 0 < time_us < 1e15:
        raise InputError(f"{time_us} is not a time.")
    return Measurement(kernel, Status.OK, stage=Stage.FINAL, time_us=time_us)


def _bare(
    name: str,
    problem: AnyProblem,
    device: DeviceModel,
    vendor: str | None,
    method: str | None,
    measurements: list[Measurement],
) -> Record:
    environment = Environment(device, "", "", vendor, "")
    return _with(Record(name, 1, problem, environment, "", (), method=method), measurements)


def _with(record: Record, measurements: list[Measurement]) -> Record:
    """Sorts these into the record's own kernels and its libraries', all of which can be run."""
    own, libraries = [], []
    for measurement in measurements:
        if (origin := origin_of(measurement.kernel)).is_library:
            libraries.append(replace(measurement, provider=origin.provider))
        else:
            own.append(measurement)
    return replace(record, measurements=tuple(own), vendor=tuple(libraries), vendor_is_exact=True)
