"""Record folders: append-only JSON Lines, a file for each writer, a line for each problem."""

import gzip
import json
import os
import secrets
import threading
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from cktune import files
from cktune.errors import InputError
from cktune.model.arch import DeviceModel
from cktune.model.records import METHOD, Record


class RecordWriter:
    """No two writers share a file, so none needs a lock, and a kill can tear only a last line."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}.jsonl"
        self._threads = threading.Lock()
        with files.writing(folder):
            existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
            if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
                raise PermissionError(0, f"{existing} is not a writable folder")

    def append(self, record: Record) -> None:
        with self._threads, files.writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(files.to_json(record.to_json(), indent=None) + "\n")


def records_beside(ranking: Path) -> Path:
    return ranking.with_name(f"{ranking.stem}.records")


def is_record_file(path: Path) -> bool:
    return path.name.lower().endswith((".jsonl", ".jsonl.gz"))


def read_records(source: Path) -> Iterator[Record]:
    """Every finished record of a folder or of one file, plain or gzipped."""
    for path in filter(is_record_file, sorted(source.iterdir())) if source.is_dir() else [source]:
        number = 0
        try:
            for number, line in enumerate(_lines(path), start=1):
                if not (line.isspace() or _is_torn(line)):
                    yield Record.from_json(
                        json.loads(line.decode("utf-8-sig" if number == 1 else "utf-8"))
                    )
        except Exception:
            with files.parsing(f"{path}, line {number}" if number else path, "record"):
                raise


def read_like(folder: Path, device: DeviceModel) -> list[Record]:
    """What a run on this device can build on. The folder need not exist."""
    records = read_records(folder) if folder.is_dir() else ()
    return [r for r in records if r.environment.device == device and r.method == METHOD]


def _is_torn(line: bytes) -> bool:
    try:
        return not (line.endswith(b"\n") or json.loads(line))
    except ValueError:
        return True


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield from file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"it cannot be read: {getattr(error, 'strerror', None) or error}."
        ) from None
