"""Records as a pandas DataFrame."""

import os
from pathlib import Path
from typing import Any

from pandas import DataFrame

from cktune.model.records import Record
from cktune.report import results
from cktune.tuning.merging import gather_records


def load_records(
    source: str | os.PathLike[str], *others: str | os.PathLike[str], libraries: bool = False
) -> DataFrame:
    """A row for each kernel in each record, oldest first.

    A source is a folder or file of records, or a ranking, which stands for those beside it.
    With `libraries`, the vendor libraries' kernels get rows too.
    """
    records = gather_records([Path(each) for each in (source, *others)])
    return DataFrame([row for record in records for row in _rows(record, libraries)])


def _rows(record: Record, libraries: bool) -> list[dict[str, Any]]:
    device, samples = (
        record.environment.device,
        {m.kernel: m.samples_us for m in (*record.measurements, *record.library_results)},
    )
    head = {
        "name": record.name,
        "op": record.problem.op,
        **vars(record.problem),
        "count": record.count,
    }
    tail = {"device": device.name, "arch": device.arch}
    tail |= {"method": record.method or "", "timestamp": record.timestamp}
    rows = [
        head | row | {"samples_us": samples.get(row["kernel"], ())} | tail
        for row in results.rows(record) + (results.library_rows(record) if libraries else [])
    ]
    return [
        {n: str(v) if isinstance(v, str) else v for n, v in row.items() if n != "problem"}
        for row in rows
    ]
