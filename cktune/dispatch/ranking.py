"""Ranking files: for each problem, the kernels in order of measured speed."""

import dataclasses
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cktune import files
from cktune.errors import InputError, NotComparableError
from cktune.model.arch import DeviceModel, architecture
from cktune.model.problem import Problem
from cktune.model.records import VENDOR, Record, Stage, Status

_FORMAT, _VERSION = "cktune-ranking", 1


@dataclass(frozen=True)
class Entry:
    name: str
    problem: Problem
    method: str
    times_us: dict[str, float]
    """By kernel id, fastest first."""

    @classmethod
    def of(cls, record: Record) -> Self | None:
        """The finalists. The vendor goes ahead of every one that did not beat it."""
        times = [
            (m.time_us, 1, m.kernel)
            for m in record.measurements
            if m.stage is Stage.FINAL and m.time_us
        ]
        if not times or not record.method:
            return None
        if record.vendor_is_exact and (vendor := record.vendor_time_us(Stage.FINAL)):
            times.append((vendor, 0, VENDOR))
        return cls(
            record.name,
            record.problem,
            record.method,
            {name: round(time, 3) for time, _, name in sorted(times)},
        )


class Ranking:
    """A ranking file. Called with a problem it returns ranked ids, so it is a heuristic."""

    def __init__(self, device: DeviceModel, entries: Iterable[Entry] = ()) -> None:
        self.device = device
        self.entries = {entry.problem: entry for entry in entries}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        text = files.read_text(Path(path))
        with files.parsing(path, "ranking"):
            document = json.loads(text)
            files.check_format(document, _FORMAT, _VERSION)
            device = DeviceModel(**document["device"])
            architecture(device.arch)
            return cls(device, map(_read_entry, document["entries"]))

    @property
    def problems(self) -> list[Problem]:
        return list(self.entries)

    def __call__(self, problem: Problem) -> list[str]:
        entry = self.entries.get(problem)
        return list(entry.times_us) if entry else []


def check_arch(ranking: Ranking, arch: str) -> None:
    if ranking.device.arch != arch:
        raise NotComparableError(
            f"The ranking was measured on {ranking.device}, and cannot serve {arch}. "
            "Run `cktune bench` for this device."
        )


def open_for_merging(path: Path, device: DeviceModel) -> Ranking:
    """The ranking that new results from this device would join."""
    files.check_writable(path)
    if not path.exists() or path.stat().st_size == 0:
        return Ranking(device)
    try:
        ranking = Ranking.load(path)
    except InputError as error:
        raise InputError(f"{error} It is left as it is; name another file with -o.") from None
    if ranking.device != device:
        raise NotComparableError(
            f"{path} holds results from {ranking.device}, and this is {device}. "
            "Name another file with -o."
        )
    return ranking


def merge_into(path: Path, record: Record) -> None:
    """Replaces one problem's entry and keeps every other, whoever else is writing."""
    from filelock import FileLock  # It imports asyncio, which is slow to load.

    if not (record.best or record.failures):
        return
    target = path.resolve()
    with files.writing(path), FileLock(target.with_name(f".{target.name}.lock")):
        ranking = open_for_merging(path, record.environment.device)
        entries = dict(ranking.entries)
        if entry := _updated(entries.pop(record.problem, None), record):
            entries[record.problem] = entry
        if entries != ranking.entries:
            files.replace_file(path, _format(ranking.device, entries.values()).encode())


def _updated(old: Entry | None, record: Record) -> Entry | None:
    if (new := Entry.of(record)) is None:
        # Nothing ran, but a kernel that has just been caught out must not be dispatched again.
        faulty = {m.kernel for m in record.failures if m.status is not Status.COMPILE_ERROR}
        kept = (
            {name: time for name, time in old.times_us.items() if name not in faulty} if old else {}
        )
        return dataclasses.replace(old, times_us=kept) if old and kept else None
    if old and next(iter(old.times_us), None) == VENDOR and not record.vendor:
        # A run that did not time the vendor has not beaten it.
        return dataclasses.replace(new, times_us={VENDOR: old.times_us[VENDOR], **new.times_us})
    return new


def _read_entry(stored: dict[str, Any]) -> Entry:
    times = {str(kernel["id"]): float(kernel["time_us"]) for kernel in stored["kernels"]}
    return Entry(
        stored["name"], Problem.from_json(stored["problem"]).checked(), stored["method"], times
    )


def _format(device: DeviceModel, entries: Iterable[Entry]) -> str:
    """Sorted, with a line for each problem and each kernel, so that a diff reads well."""
    ordered = sorted(entries, key=lambda entry: dataclasses.astuple(entry.problem))
    header = json.dumps({"format": _FORMAT, "version": _VERSION, "device": vars(device)})
    blocks = ",\n".join(map(_format_entry, ordered))
    return f'{header[:-1]},\n "entries": [\n{blocks}\n]}}\n'


def _format_entry(entry: Entry) -> str:
    head = json.dumps({"name": entry.name, "method": entry.method})
    problem = json.dumps(entry.problem.to_json())
    kernels = ",\n".join(
        f"    {json.dumps({'id': name, 'time_us': time})}" for name, time in entry.times_us.items()
    )
    return f'  {head[:-1]},\n   "problem": {problem},\n   "kernels": [\n{kernels}]}}'
