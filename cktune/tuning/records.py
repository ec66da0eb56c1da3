"""Record folders: append-only JSON Lines, a file for each writer, a line for each problem."""

import io
import json
import math
import secrets
import threading
import warnings
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from cktune import files
from cktune.errors import InputError, NewerFormatError
from cktune.model.arch import DeviceModel
from cktune.model.records import METHOD, Record
from cktune.wording import counted

LONGEST_LINE = 16 << 20
"""In bytes. A record takes about 200 for each kernel, so this is room for 80,000 of them."""
_MOST_USELESS_LINES = 1000  # In a row. A small gzip file can hold a billion empty lines.
_LINES_NAMED = 5


class RecordWriter:
    """No two writers share a file, so none needs a lock, and a kill can tear only a last line."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}.jsonl"
        self._threads = threading.Lock()
        files.check_writable_folder(folder)

    def append(self, record: Record) -> None:
        line = f"{files.to_json(record.to_json(), indent=None)}\n".encode()
        if len(line) > LONGEST_LINE:
            raise InputError(
                f"The record of {record.name} has {len(record.measurements):,} kernels and "
                f"{len(line):,} bytes, and the limit is {LONGEST_LINE:,}. Use fewer kernels."
            )
        with self._threads, files.writing(self.path):
            self.path.parent.resolve().mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.write(line)


def records_beside(ranking: Path) -> Path:
    return ranking.parent / f"{ranking.stem}.records"


def is_record_file(path: Path) -> bool:
    return path.name.lower().endswith((".jsonl", ".jsonl.gz"))


def record_files(folder: Path) -> Iterator[Path]:
    """macOS keeps the attributes of a file `x` in `._x`, on shared drives and in archives."""
    for path in filter(is_record_file, sorted(folder.iterdir())):
        if path.name.startswith("._"):
            warnings.warn(f"Skipping {path}: it is macOS metadata.", stacklevel=1)
        elif not path.is_file():
            warnings.warn(f"Skipping {path}: it is not a file.", stacklevel=1)
        else:
            yield path


def read_records(source: Path, strict: bool = False) -> Iterator[Record]:
    """Every record of a folder or of one file, plain or gzipped.

    Damage is skipped with a warning that says where, or refused if `strict`. A record from a later
    release is always refused, and so is a file that was named itself and holds only damage.
    """
    is_folder = source.is_dir()
    for path in record_files(source) if is_folder else [source]:
        damage: list[str] = []
        found = False
        for record in _read_file(path, damage):
            found = True
            yield record
        if damage and (strict or not (found or is_folder)):
            raise InputError(damage[0])
        for message in damage[:_LINES_NAMED]:
            warnings.warn(f"{message} It is skipped.", stacklevel=1)
        if more := len(damage[_LINES_NAMED:]):
            warnings.warn(f"{path} is damaged in {counted(more, 'more place')}.", stacklevel=1)


def read_like(folder: Path, device: DeviceModel) -> list[Record]:
    """What a run on this device, by today's timing method, can build on. It need not exist."""
    records = read_records(folder) if folder.is_dir() else ()
    return [r for r in records if r.environment.device == device and r.method == METHOD]


def _read_file(path: Path, damage: list[str]) -> Iterator[Record]:
    """Adds a sentence to `damage` for each part that it cannot read."""
    number = last_good = 0
    try:
        with files.open_bytes(path) as file:
            for number, line in enumerate(_lines(file), start=1):
                place = f"{path}, line {number}"
                if number - last_good > _MOST_USELESS_LINES:
                    damage.insert(0, f"{path} is not a file of records after line {last_good}.")
                    return
                if len(line) > LONGEST_LINE:
                    damage.append(f"{place} has over {LONGEST_LINE:,} bytes, which is the limit.")
                elif not line.isspace() and (record := _read_line(line, place, damage)):
                    last_good = number
                    yield record
    except (OSError, EOFError, zlib.error) as error:
        part = f"{path}, after line {number}," if number else path
        damage.append(f"{part} cannot be read: {getattr(error, 'strerror', None) or error}.")


def _lines(file: io.BufferedIOBase) -> Iterator[bytes]:
    """An overlong line comes cut off just past the limit, and its rest is never held in memory."""
    while line := file.readline(LONGEST_LINE + 1):
        yield line
        while line and not line.endswith(b"\n"):
            line = file.readline(1 << 20)


def _read_line(line: bytes, place: str, damage: list[str]) -> Record | None:
    try:
        with files.parsing(place, "record"):
            record = Record.from_json(json.loads(line))
            _check_values(record)
            return record
    except NewerFormatError:
        raise
    except InputError as error:
        is_torn = line.startswith(b"{") and not line.endswith(b"\n")
        if is_torn:  # Its writer was killed, or is still writing.
            warnings.warn(f"{place} is unfinished. It is skipped.", stacklevel=1)
        else:
            damage.append(str(error))
        return None


def _check_values(record: Record) -> None:
    """A line can be valid JSON, and still hold what would stop the code that uses it."""
    if not isinstance(record.count, int) or not isinstance(record.method, str | None):
        raise InputError("its count is not a whole number, or its method is not a name.")
    for measurement in (*record.measurements, *record.vendor):
        samples = measurement.samples_us
        if samples and not (min(samples) > 0 and math.isfinite(sum(samples))):
            raise InputError(f"{measurement.kernel} has a sample that is not positive and finite.")
