"""Times measured elsewhere: tile_engine's result CSV, or a table of problem, kernel and time."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.files import read_text
from cktune.model.records import IMPORTED, TILE_ENGINE
from cktune.model.workload import NamedProblem
from cktune.workloads import table
from cktune.workloads.reader import named_problem

_MICROSECONDS = {
    f"{quantity}{opening}{unit}{closing}": scale
    for quantity in ("time", "latency")
    for opening, closing in (("_", ""), ("(", ")"), ("_(", ")"), ("_[", "]"))
    for unit, scale in (("ns", 1e-3), ("us", 1.0), ("µs", 1.0), ("ms", 1e3), ("s", 1e6))
}
_TILE_ENGINE_FIELDS = {
    **{"dtype_a": "dtype", "dtype_b": "b_dtype", "dtype_c": "out_dtype"},
    **{"stride_a": "lda", "stride_b": "ldb", "stride_c": "ldc", "m": "m", "n": "n", "k": "k"},
}
_TILE_ENGINE_OTHERS = (
    *("rocm_version", "device_name", "split_k", "dtype_acc", "layout_a", "layout_b", "layout_c"),
    *("structured_sparsity", "tflops(tflops)", "bandwidth(gb/s)", "metric"),
)
_COLUMNS = (*table.COLUMNS, "kernel", *_MICROSECONDS, *_TILE_ENGINE_FIELDS, *_TILE_ENGINE_OTHERS)


class Timing(NamedTuple):
    line: int
    item: NamedProblem
    kernel: str
    time_us: float
    method: str
    device: str | None


class Skipped(NamedTuple):
    line: int
    kind: str
    """`unsupported` or `error`."""
    reason: str


@dataclass
class Reading:
    timings: list[Timing] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


class _UnsupportedError(InputError):
    """A sound line, about something that cktune does not model."""


def read_measurements(path: Path, defaults: Mapping[str, Any]) -> Reading:
    """Every row is a timing, or is skipped with its reason."""
    text, reading = read_text(path), Reading()
    try:
        header = table.header_of(text)
        units = [name for name in header if name in _MICROSECONDS]
        is_tile_engine = {"dtype_a", "layout_a", "name"} <= set(header)
        if len(units) != 1 or not (is_tile_engine or "kernel" in header):
            raise InputError(
                "it needs a kernel column, and one of times that names its unit, such as time_us."
            )
        if not (is_tile_engine or "dtype" in header or "dtype" in defaults):
            raise InputError("it states no data type. Add a dtype column, or pass --dtype.")
        rows = list(table.read_rows(text, str(path), _COLUMNS))
        _check_commas([cells.get(units[0], "") for _, cells in rows])
        for line, cells in rows:
            try:
                time_us = _time(cells.pop(units[0], "")) * _MICROSECONDS[units[0]]
                item, kernel = (_tile_engine if is_tile_engine else _plain)(cells, defaults)
            except InputError as error:
                kind = "unsupported" if isinstance(error, _UnsupportedError) else "error"
                reading.skipped.append(Skipped(line, kind, str(error)))
            else:
                method, device = (
                    TILE_ENGINE if is_tile_engine else IMPORTED,
                    cells.get("device_name"),
                )
                reading.timings.append(Timing(line, item, kernel, time_us, method, device))
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    return reading


def _check_commas(times: list[str]) -> None:
    """1,250 has a decimal comma only if another time's comma can be nothing else."""
    commas = [cell for cell in times if re.fullmatch(r"\d+,\d+", cell)]
    if commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise InputError(f"the time {commas[0]} is ambiguous. Write it with a point, or no comma.")


def _time(cell: str) -> float:
    number = cell.replace(",", ".")
    if (
        not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", number)
        or not 0 < float(number) < 1e12
    ):
        raise InputError(f"the time is {cell!r}, and must be a number above zero.")
    return float(number)


def _plain(cells: dict[str, str], defaults: Mapping[str, Any]) -> tuple[NamedProblem, str]:
    if not (cells.get("kernel") and cells["kernel"].isprintable()):
        raise InputError("kernel is empty, or holds a control character.")
    fields = {name: cell for name, cell in cells.items() if name in table.COLUMNS}
    return named_problem(fields, defaults), cells["kernel"]


def _tile_engine(cells: dict[str, str], _: Mapping[str, Any]) -> tuple[NamedProblem, str]:
    """Its names are ids behind a prefix, and it gives split-K and tight strides apart from them."""
    orders = [cells.get(f"layout_{operand}", "").lower()[:3] for operand in "abc"]
    if not set(orders) <= {"row", "col"} or "name" not in cells:
        raise InputError("name and the three layouts, RowMajor or ColumnMajor, must be given.")
    if orders[2] == "col" or cells.get("structured_sparsity", "0").lower() not in ("0", "false"):
        raise _UnsupportedError("a column-major C and structured sparsity are not supported.")
    fields = {
        ours: cells[theirs] for theirs, ours in _TILE_ENGINE_FIELDS.items() if theirs in cells
    }
    stated = {n: c for n, c in fields.items() if not n.startswith("ld") or table.typed(n, c) > 0}
    item = named_problem(stated | {"layout": "".join(order[0] for order in orders)}, {})
    slices = table.whole("split_k", cells.get("split_k", "1"))
    kernel = re.sub(r"^gemm_(universal_)?", "", cells["name"])
    return item, f"{kernel}_splitk{slices}" if slices > 1 and "_splitk" not in kernel else kernel
