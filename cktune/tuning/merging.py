"""Joining records and rankings from several runs."""

import gc
import hashlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from cktune import files
from cktune.dispatch.ranking import Ranking
from cktune.errors import InputError, NotComparableError
from cktune.model.arch import DeviceModel
from cktune.model.problems import AnyProblem
from cktune.model.records import METHOD, OWN_METHODS, Record
from cktune.tuning.records import is_record_file, read_records, record_files, records_beside
from cktune.tuning.saved_workloads import is_saved_workload
from cktune.wording import counted


def holds_records(path: Path) -> bool:
    return path.is_dir() or is_record_file(path)


def gather_records(paths: Sequence[Path]) -> list[Record]:
    """Oldest first. A ranking stands for the records beside it."""
    found: list[Record] = []
    for path in paths:
        source = path if holds_records(path) else records_beside(path)
        if not source.exists():
            raise InputError(f"{path} is not a folder or file of records, and has none beside it.")
        found += read_records(source)
    if not found:
        raise InputError(f"There are no records in {', '.join(map(str, paths))}.")
    return sorted(found, key=lambda record: record.timestamp)


def one_device(devices: Iterable[DeviceModel]) -> DeviceModel:
    first, *others = dict.fromkeys(devices)
    if others:
        raise NotComparableError(f"These results mix {first} and {others[0]}. Keep them apart.")
    return first


def one_method(records: Sequence[Record]) -> tuple[str | None, list[Record]]:
    """A timing method, and the records with only that method's times.

    A folder that has outlived a release holds several of cktune's methods. The one that has timed
    the most problems is taken. A fault holds whatever the method, so every record keeps those.
    """
    problems: dict[str, set[AnyProblem]] = {}
    for record in records:
        if record.method:
            problems.setdefault(record.method, set()).add(record.problem)
    if len(problems) > 1 and not problems.keys() <= OWN_METHODS:
        raise NotComparableError(f"These records were timed by {' and '.join(sorted(problems))}.")
    chosen = max(problems, key=lambda name: (len(problems[name]), name == METHOD), default=None)
    for other in sorted(problems.keys() - {chosen}):
        warnings.warn(
            f"Using the times by {chosen}, and not those of "
            f"{counted(len(problems[other]), 'problem')} by {other}: "
            "two methods' times are never compared.",
            stacklevel=1,
        )
    return chosen, [record if record.method == chosen else _faults_of(record) for record in records]


def _faults_of(record: Record) -> Record:
    return replace(record, measurements=tuple(record.failures), vendor=(), method=None)


def supersedes(record: Record, ranking: Ranking) -> bool:
    """An entry gives way only to a record in which its winner ran too.

    One that was timed by today's method does not give way to the times of another.
    """
    entry = ranking.entries.get(record.problem)
    if entry and entry.method == METHOD and record.method not in (METHOD, None):
        return False
    return ranking.incumbent(record.problem) in (None, *(m.kernel for m in record.measurements))


def ranking_of(path: Path) -> Ranking:
    """A ranking file, or what follows from records."""
    if not holds_records(path):
        return Ranking.load(path)
    with _no_collections():
        records = gather_records([path])
        ranking = Ranking(one_device(record.environment.device for record in records))
        for record in records:
            ranking.absorb(record)
    return ranking


@contextmanager
def _no_collections() -> Iterator[None]:
    """Records hold no cycles, and looking for some would take a third of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def copy_records(path: Path, folder: Path) -> None:
    """A record file only grows, so a copy that is a part of its source is brought up to date."""
    source = path if holds_records(path) else records_beside(path)
    found = list(filter(is_record_file, [source]))
    if source.is_dir():
        found = [*record_files(source), *filter(is_saved_workload, source.iterdir())]
    for file in found:
        with files.writing(folder):
            data, copy = file.read_bytes(), folder / file.name
            old = copy.read_bytes() if copy.exists() else b""
            if not old.startswith(data):
                other = folder / f"{hashlib.sha256(data).hexdigest()[:8]}-{file.name}"
                files.replace_file(copy if data.startswith(old) else other, data)


def restrict(ranking: Ranking, library: set[str], problems: Iterable[AnyProblem]) -> None:
    """These entries keep only the library's kernels. One that has none is left to the model."""
    for problem in ranking.entries.keys() & problems:
        entry = ranking.entries.pop(problem)
        dropped = entry.without_libraries.keys() - library
        kept = {name: time for name, time in entry.times_us.items() if name not in dropped}
        if entry.without_libraries.keys() & library or entry.leading_library:
            ranking.entries[problem] = replace(entry, times_us=kept)
