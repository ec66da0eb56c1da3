"""Ranking files: measured problems' kernels in order of speed, and a heuristic for the others."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from cktune import files
from cktune.dispatch.heuristic import Model
from cktune.dispatch.nearby import NearbyEntries
from cktune.dispatch.ranking_entry import RankingEntry, updated
from cktune.errors import InputError, NotComparableError
from cktune.model.arch import DeviceModel, architecture
from cktune.model.origin import provider_prefix
from cktune.model.problems import AnyProblem, read_problem, sort_key
from cktune.model.records import Record, Stage, read_versions

_FORMAT, _VERSION = "cktune-ranking", 2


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
        """The first measured kernel that is no library's."""
        entry = self.entries.get(problem)
        return next(iter(entry.without_libraries), None) if entry else None

    def __call__(self, problem: AnyProblem) -> list[str]:
        predicted = self.model.ranked(problem) if self.model and problem.is_valid() else ()
        names = dict.fromkeys([*self.measured(problem), *(name for name, _ in predicted)])
        return [name for name in names if name not in self.faulty.get(problem, ())]

    def absorb(self, record: Record) -> None:
        """Replaces the entry of the record's problem."""
        vars(self).pop("nearby", None)
        if entry := updated(self.entries.pop(record.problem, None), record):
            self.entries[record.problem] = entry
        # A later final, with its long run of checks, clears a kernel that has been mended.
        everyone = *record.measurements, *record.vendor
        cleared = {m.kernel for m in everyone if m.stage is Stage.FINAL}
        if (
            faulty := (self.faulty.pop(record.problem, frozenset()) - cleared)
            | record.proven_faulty
        ):
            self.faulty[record.problem] = faulty

    def text(self) -> str:
        """Sorted, with a line for each problem and each kernel, so that a diff reads well."""
        ordered = sorted(self.entries.values(), key=lambda e: sort_key(e.problem))
        ids = (name for entry in ordered for name in entry.times_us)
        version = 2 if any(map(provider_prefix, ids)) else 1  # Version 1 has no `NAME:choice`.
        version = max([version, *(p.format_version for p in (*self.entries, *self.faulty))])
        header = json.dumps({"format": _FORMAT, "version": version, "device": vars(self.device)})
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
    with files.writing(path), files.locked(path):
        ranking = open_for_merging(path, device)
        before = dict(ranking.entries), dict(ranking.faulty), ranking.model
        yield ranking
        after = ranking.entries, ranking.faulty, ranking.model
        if after != before or (create and not path.exists()):
            files.replace_file(path, ranking.text().encode())


def merge_into(path: Path, record: Record) -> None:
    if record.is_served or record.failures or record.proven_faulty:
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


def _read_entry(stored: dict[str, Any]) -> RankingEntry:
    times = {str(kernel["id"]): float(kernel["time_us"]) for kernel in stored["kernels"]}
    if not all(0 <= time < 1e15 for time in times.values()):
        raise InputError(f"{stored['name']!r} has a time that is negative or not finite.")
    problem = read_problem(stored["problem"])
    is_partial, versions = bool(stored.get("partial")), read_versions(stored.get("versions", {}))
    return RankingEntry(
        str(stored["name"]), problem, str(stored["method"]), times, is_partial, versions
    )


def _format_faulty(faulty: Mapping[AnyProblem, frozenset[str]]) -> str:
    lines = [
        "  " + json.dumps({"problem": problem.to_json(), "kernels": sorted(faulty[problem])})
        for problem in sorted(faulty, key=sort_key)
    ]
    return ',\n "faulty": [\n' + ",\n".join(lines) + "\n]" if lines else ""


def _format_entry(entry: RankingEntry) -> str:
    optional = {"partial": entry.partial, "versions": entry.versions}
    marks = {name: value for name, value in optional.items() if value}
    head = json.dumps({"name": entry.name, "method": entry.method, **marks})
    problem = json.dumps(entry.problem.to_json())
    kernels = ",\n".join(
        f"    {json.dumps({'id': name, 'time_us': time})}" for name, time in entry.times_us.items()
    )
    return f'  {head[:-1]},\n   "problem": {problem},\n   "kernels": [\n{kernels}]}}'
