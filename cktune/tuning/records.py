"""Record folders: append-only JSON Lines, a file for each writer, a line for each problem."""

import gzip
import json
import os
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from cktune import files
from cktune.model.records import Record


class RecordWriter:
    """No two writers share a file, so none needs a lock, and a kill can tear only a last line."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}.jsonl"
        with files.writing(folder):
            existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
            if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
                raise PermissionError(0, f"{existing} is not a writable folder")

    def append(self, record: Record) -> None:
        with files.writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(files.to_json(record.to_json(), indent=None) + "\n")


def read_records(folder: Path) -> Iterator[Record]:
    """Every finished record, from plain or gzipped files."""
    for path in sorted([*folder.glob("*.jsonl"), *folder.glob("*.jsonl.gz")]):
        opener = gzip.open if path.suffix == ".gz" else open
        with opener(path, "rt", encoding="utf-8") as file:
            for number, line in enumerate(file, start=1):
                if line.endswith("\n"):
                    with files.parsing(f"{path}, line {number}", "record"):
                        record = Record.from_json(json.loads(line))
                    yield record
