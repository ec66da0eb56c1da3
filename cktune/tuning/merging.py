"""Joining records and rankings from several runs."""

import gc
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from cktune import files
from cktune.dispatch.ranking import Ranking
from cktune.errors import InputError, NotComparableError
from cktune.model.arch import DeviceModel
from cktune.model.problems import AnyProblem
from cktune.model.records import VENDOR, Record
from cktune.tuning.records import is_record_file, read_records, records_beside
from cktune.tuning.saved_workloads import is_saved_workload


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
    found = source.iterdir() if source.is_dir() else [source]
    for file in [each for each in found if is_record_file(each) or is_saved_workload(each)]:
        with files.writing(folder):
            data, copy = file.read_bytes(), folder / file.name
            old = copy.read_bytes() if copy.exists() else b""
            if not old.startswith(data):
                folder.mkdir(exist_ok=True)
                other = folder / f"{hashlib.sha256(data).hexdigest()[:8]}-{file.name}"
                files.replace_file(copy if data.startswith(old) else other, data)


def restrict(ranking: Ranking, library: set[str], problems: Iterable[AnyProblem]) -> None:
    """These entries keep only the library's kernels. One that has none is left to the model."""
    for problem in ranking.entries.keys() & problems:
        entry = ranking.entries.pop(problem)
        kept = {name: t for name, t in entry.times_us.items() if name in library or name == VENDOR}
        if kept.keys() - {VENDOR} or next(iter(entry.times_us)) == VENDOR:
            ranking.entries[problem] = replace(entry, times_us=kept)
