"""A workload as cktune's own CSV."""

import csv
import io
from collections.abc import Callable, Iterable
from typing import Any

from cktune.workloads.readings import Convolution, Elementwise, Gemm, WorkloadCall, stated

_ORDER = ("name", "m", "n", "k", *Convolution._fields[:10], *Gemm._fields)


def as_csv(calls: Iterable[WorkloadCall], quote: Callable[[str], str] = str) -> str:
    """With only the columns that some row needs. Every cell of text goes through `quote`."""
    rows = [{"name": call.name, **stated(call.reading), "count": call.times} for call in calls]
    used = {name for row in rows for name, value in row.items() if value is not None}
    names = dict.fromkeys([*_ORDER, *Convolution._fields, *Elementwise._fields, "count"])
    columns = [name for name in names if name in (used or Gemm._fields[:3])]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row.get(name), quote) for name in columns] for row in rows)
    return text.getvalue()


def _cell(value: Any, quote: Callable[[str], str]) -> Any:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return quote(value) if isinstance(value, str) else value
