"""A workload as cktune's own CSV."""

import csv
import io
from collections.abc import Callable, Iterable
from typing import Any

from cktune.model.operation_registry import operations
from cktune.workloads.readings import WorkloadCall

_GEMM_SIZES = "m", "n", "k"
_CONVOLUTION_SIZES = "direction", "g", "c", "input", "filter", "stride", "dilation", "pad"


def as_csv(calls: Iterable[WorkloadCall], quote: Callable[[str], str] = str) -> str:
    """With only the columns that some row needs. Every cell of text goes through `quote`."""
    rows = [{"name": call.name, **call.reading.stated(), "count": call.times} for call in calls]
    used = {name for row in rows for name, value in row.items() if value is not None}
    others = (name for operation in operations() for name in operation.columns)
    names = dict.fromkeys(["name", "op", *_GEMM_SIZES, *_CONVOLUTION_SIZES, *others, "count"])
    columns = [name for name in names if name in (used or _GEMM_SIZES)]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row.get(name), quote) for name in columns] for row in rows)
    return text.getvalue()


def _cell(value: Any, quote: Callable[[str], str]) -> Any:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return quote(value) if isinstance(value, str) else value
