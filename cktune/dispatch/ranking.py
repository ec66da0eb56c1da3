"""Ranking files: measured problems' kernels in order of speed, and a heuristic for the others."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from cktune import files
from cktune.dispatch.heuristic import Model
from cktune.dispatch.nearby import NearbyEntries
from cktune.errors import InputError, NotComparableError
from cktune.kernels.user.key import USER_PREFIX
from cktune.model.arch import DeviceModel, architecture
from cktune.model.problems import AnyProblem, read_problem, sort_key
from cktune.model.records import VENDOR, Measurement, Record, Stage, Status

_FORMAT, _VERSION = "cktune-ranking", 1
_MOST_KERNELS = 8


@dataclass(frozen=True)
class RankingEntry:
    name: str
    problem: AnyProblem
    method: str
    times_us: dict[str, float]
    """By kernel id, best first. Zero stands for one that this method has not timed."""
    partial: bool = False
    """From a search that its budget cut short."""

    @classmethod
    def of(cls, record: Record) -> Self | None:
        """The finalists. The vendor goes ahead of the first that did not clearly beat it."""
        finalists = [m for m in record.measurements if m.stage is Stage.FINAL and m.time_us]
        finalists = finalists[:_MOST_KERNELS]
        times = [(m.kernel, m.time_us or 0.0) for m in finalists]
        if not times or not record.method:
            return None
        dispatchable = record.vendor_is_exact and record.problem.is_one_blas_call
        if dispatchable and (vendor := record.default_call_us(Stage.FINAL)):
            ahead = list(takewhile(partial(_beats_the_default_call, record), finalists))
            times.insert(len(ahead), (VENDOR, vendor))
        rounded = {name: round(time, 3) for name, time in times}
        cut_short = bool(record.search and record.search.partial)
        return cls(record.name, record.problem, record.method, rounded, cut_short)


def _beats_the_default_call(record: Record, measurement: Measurement) -> bool:
    """The whole interval of its speed-up must lie above 1, or noise would displace the vendor."""
    record = record.beside_the_default_call()
    if interval := record.speedup_interval(measurement):
        return interval[0] > 1
    return (record.speedup(measurement) or 0) > 1  # It was stored without its samples.


class Ranking:
    """A ranking file. Called with a problem it returns ranked ids, so it is a heuristic."""

    def __init__(
        self, device: DeviceModel, entries: Iterable[RankingEntry] = (), model: Model | None = None
    ) -> None:
        self.device, self.model = device, model
        self.entries = {entry.problem: entry for entry in entries}
        self.faulty: dict[AnyProblem, frozenset[str]] = {}
        """The kernels that were proven faulty on a problem, which no fallback may choose there."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        text = files.read_text(Path(path))
        with files.parsing(path, "ranking"):
            document = json.loads(text)
            files.check_format(document, _FORMAT, _VERSION)
            device = DeviceModel(**document["device"])
            architecture(device.arch)
            fitted = "heuristic" in document
            model = Model.from_json(document["heuristic"], device.arch) if fitted else None
            ranking = cls(device, map(_read_entry, document["entries"]), model)
            for stored in document.get("faulty", ()):
                names = frozenset(map(str, stored["kernels"]))
                ranking.faulty[read_problem(stored["problem"])] = names
            return ranking

    @property
    def problems(self) -> list[AnyProblem]:
        return list(self.entries)

    @property
    def methods(self) -> set[str]:
        """How its kernels were timed, which also says whose kernels they were."""
        fitted = [self.model.method] if self.model and self.model.method else []
        return {*fitted, *(entry.method for entry in self.entries.values())}

    @cached_property
    def nearby(self) -> NearbyEntries:
        return NearbyEntries(self.entries.values(), self.device.arch)

    def measured(self, problem: AnyProblem) -> list[str]:
        entry = self.entries.get(problem)
        return list(entry.times_us) if entry else []

    def incumbent(self, problem: AnyProblem) -> str | None:
        """The first measured kernel that is not the vendor's."""
        return next((name for name in self.measured(problem) if name != VENDOR), None)

    def __call__(self, problem: AnyProblem) -> list[str]:
        predicted = self.model.ranked(problem) if self.model and problem.is_valid() else ()
        names = dict.fromkeys([*self.measured(problem), *(name for name, _ in predicted)])
        return [name for name in names if name not in self.faulty.get(problem, ())]

    def absorb(self, record: Record) -> None:
        """Replaces the entry of the record's problem."""
        vars(self).pop("nearby", None)
        if entry := _updated(self.entries.pop(record.problem, None), record):
            self.entries[record.problem] = entry
        # A later final, with its long run of checks, clears a kernel that has been mended.
        cleared = {m.kernel for m in record.measurements if m.stage is Stage.FINAL}
        if (
            faulty := (self.faulty.pop(record.problem, frozenset()) - cleared)
            | record.proven_faulty
        ):
            self.faulty[record.problem] = faulty

    def text(self) -> str:
        """Sorted, with a line for each problem and each kernel, so that a diff reads well."""
        ordered = sorted(self.entries.values(), key=lambda e: sort_key(e.problem))
        header = json.dumps({"format": _FORMAT, "version": _VERSION, "device": vars(self.device)})
        blocks = ",\n".join(map(_format_entry, ordered))
        model = (
            f',\n "heuristic": {files.to_json(self.model.to_json(), None)}' if self.model else ""
        )
        return f'{header[:-1]},\n "entries": [\n{blocks}\n]{_format_faulty(self.faulty)}{model}}}\n'


@cache
def shipped_ranking(arch: str) -> Ranking | None:
    return next(map(Ranking.load, sorted(files.RESULTS.glob(f"*/shipped-{arch}.json"))), None)


def check_arch(ranking: Ranking, arch: str) -> None:
    if ranking.device.arch != arch:
        raise NotComparableError(
            f"The ranking was measured on {ranking.device}, and cannot serve {arch}. "
            "Run `cktune tune` for this device."
        )


def ranked_device(path: Path) -> DeviceModel | None:
    """The device that results must come from, to join this file."""
    existing = _existing(path)
    return existing.device if existing else None


def open_for_merging(path: Path, device: DeviceModel) -> Ranking:
    """The ranking that new results from this device would join."""
    ranking = _existing(path) or Ranking(device)
    if ranking.device != device:
        raise NotComparableError(
            f"{path} holds results from {ranking.device}, and this is {device}. "
            "Name another file with -o."
        )
    return ranking


@contextmanager
def editing(path: Path, device: DeviceModel, create: bool = False) -> Iterator[Ranking]:
    """Whatever is not changed is kept, whoever else is writing."""
    from filelock import FileLock  # It imports asyncio, which is slow to load.

    target = path.resolve()
    with files.writing(path), FileLock(target.with_name(f".{target.name}.lock")):
        ranking = open_for_merging(path, device)
        before = dict(ranking.entries), dict(ranking.faulty), ranking.model
        yield ranking
        after = ranking.entries, ranking.faulty, ranking.model
        if after != before or (create and not path.exists()):
            files.replace_file(path, ranking.text().encode())


def merge_into(path: Path, record: Record) -> None:
    if record.best or record.failures:
        with editing(path, record.environment.device) as ranking:
            ranking.absorb(record)


def _existing(path: Path) -> Ranking | None:
    files.check_writable(path)
    if not path.exists() or path.stat().st_size == 0:
        return None
    try:
        return Ranking.load(path)
    except InputError as error:
        raise InputError(f"{error} It is left as it is; name another file with -o.") from None


def _updated(old: RankingEntry | None, record: Record) -> RankingEntry | None:
    """A kernel leaves the top of a ranking only when it is beaten, or proven faulty.

    The top is the leader and, behind a leading vendor, the kernel that serves in its absence.
    """
    new = RankingEntry.of(record)
    if old is None:
        return new
    faulty = record.proven_faulty
    sound = {name: time for name, time in old.times_us.items() if name not in faulty}
    if new is None:
        return dataclasses.replace(old, times_us=sound) if sound else None
    names = list(sound)
    top = names[:2] if names[:1] == [VENDOR] else names[:1]
    times, place = list(new.times_us.items()), 0
    for name in top:
        if _did_not_race(name, record):
            times.insert(place, (name, sound[name] if old.method == new.method else 0.0))
            place += 1
        elif name in new.times_us:
            place = list(new.times_us).index(name) + 1
    return dataclasses.replace(new, times_us=dict(times))


def _did_not_race(name: str, record: Record) -> bool:
    """Whether the run could not time a kernel, through no fault of the kernel's."""
    if name == VENDOR:
        return record.default_call_us(Stage.FINAL) is None
    is_users = name.startswith(USER_PREFIX)
    measurement = next((m for m in record.measurements if m.kernel == name), None)
    if measurement is None:  # Any other can be made from its id, so the run chose to leave it out.
        return is_users
    # A user can mend their own source. One of cktune's that stayed would fail every dispatch.
    return measurement.excused or (is_users and measurement.status is Status.COMPILE_ERROR)


def _read_entry(stored: dict[str, Any]) -> RankingEntry:
    times = {str(kernel["id"]): float(kernel["time_us"]) for kernel in stored["kernels"]}
    if not all(0 <= time < 1e15 for time in times.values()):
        raise InputError(f"{stored['name']!r} has a time that is negative or not finite.")
    problem = read_problem(stored["problem"])
    return RankingEntry(
        str(stored["name"]), problem, str(stored["method"]), times, bool(stored.get("partial"))
    )


def _format_faulty(faulty: Mapping[AnyProblem, frozenset[str]]) -> str:
    lines = [
        "  " + json.dumps({"problem": problem.to_json(), "kernels": sorted(faulty[problem])})
        for problem in sorted(faulty, key=sort_key)
    ]
    return ',\n "faulty": [\n' + ",\n".join(lines) + "\n]" if lines else ""


def _format_entry(entry: RankingEntry) -> str:
    marks = {"partial": True} if entry.partial else {}
    head = json.dumps({"name": entry.name, "method": entry.method, **marks})
    problem = json.dumps(entry.problem.to_json())
    kernels = ",\n".join(
        f"    {json.dumps({'id': name, 'time_us': time})}" for name, time in entry.times_us.items()
    )
    return f'  {head[:-1]},\n   "problem": {problem},\n   "kernels": [\n{kernels}]}}'
