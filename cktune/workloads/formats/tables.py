"""Rows and JSON objects: cktune's own, AITER's, and hipBLASLt's results."""

import difflib
import re
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.model.cells import Fields, UnsupportedError
from cktune.model.operation import Operation
from cktune.model.operation_registry import DEFAULT_OP, operation_named, operation_names, operations
from cktune.ops.gemm import GEMM
from cktune.ops.gemm.operation import read_gemm
from cktune.ops.gemm.reading import Gemm
from cktune.workloads.formats import aiter, aiter_experts, cutlass, rocm
from cktune.workloads.formats.unread import names_work, unread_work
from cktune.workloads.readings import WorkloadCall

_COMMON_COLUMNS = "name", "op", "count", "output", "rank", "file", "lines", "prior", ""
_ALIASES = {
    **dict.fromkeys(("b", "batchcount", "batchsize"), "batch"),
    **dict.fromkeys(("calls", "callcount"), "count"),
    "datatype": "dtype",
    "operationkind": "operation_kind",
    "transposea": "transa",
    "transposeb": "transb",
}
_OFTEN_MISSPELT = (
    "batch",
    "dtype",
    "out_dtype",
    "layout",
    "alpha",
    "beta",
    "bias",
    "activation",
    "scale",
    "epilogue",
    "broadcast",
    "count",
    "direction",
    "stride",
    "dilation",
)


class _KnownColumns(NamedTuple):
    own: frozenset[str]
    by_letters: dict[str, str]
    """Other tools' too, each under its name without underscores."""


@cache
def _known_columns(ops: tuple[str, ...]) -> _KnownColumns:
    own = [*_COMMON_COLUMNS, *(name for op in ops for name in operation_named(op).columns)]
    by_letters = {name.replace("_", ""): name for name in (*rocm.COLUMNS, *aiter.COLUMNS, *own)}
    return _KnownColumns(frozenset(own), by_letters | _ALIASES)


def _is_own(name: str) -> bool:
    return name in _known_columns(operation_names()).own


def column_name(cell: str) -> str:
    """`Trans A`, `trans_a` and `transA` are one column, though `d_type` is not `dtype`."""
    name = re.sub(r"[\s-]+", "_", cell.strip().lower())
    if name in rocm.COLUMNS:
        return name
    return _known_columns(operation_names()).by_letters.get(name.replace("_", ""), name)


def column_names(cells: Sequence[str]) -> tuple[str, ...]:
    """In CUTLASS's table `B` is an operand, and elsewhere the batch."""
    names = tuple(map(column_name, cells))
    if not cutlass.is_table(names):
        return names
    pairs = zip(cells, names, strict=True)
    return tuple("b" if cell.strip().lower() == "b" else name for cell, name in pairs)


def unknown_columns(names: Collection[str]) -> list[str]:
    """Those that are passed over. Another tool's tables gain some with each release."""
    is_aiters = aiter_experts.is_table(names) or not aiter.COLUMNS.isdisjoint(names)
    if is_aiters or is_column_major(names) or cutlass.is_table(names):
        return []
    return [name for name in names if not (_is_own(name) or names_work(name) or _meant(name))]


def is_column_major(columns: Collection[str]) -> bool:
    return any(name in columns for name in ("transa", "transb", "function", "rocblas_function"))


def read(
    cells: Fields, columns: Collection[str], layout: str, file: str = ""
) -> list[WorkloadCall]:
    """`layout` serves where the row has none. `file` is the name of the file."""
    if aiter_experts.is_table(columns):
        return aiter_experts.read_row(cells)
    if cutlass.is_table(columns):
        return cutlass.read_row(cells)
    if is_column_major(columns):
        return rocm.read_row(cells)
    operation = _operation_of(cells)
    if operation.name == GEMM:  # AITER's tables are GEMMs too, with more columns.
        check_unread(cells, {*operation.columns, *aiter.COLUMNS})
        count, name = cells.count("count"), _name(cells)
        prior = None if aiter.COLUMNS.isdisjoint(columns) else aiter.result(cells)
        return [WorkloadCall(_any_gemm(cells, columns, layout, file), count, name, prior)]
    check_unread(cells, operation.columns)
    count, name = cells.count("count"), _name(cells)
    readings = operation.read(cells, layout).items()
    return [WorkloadCall(reading, count, name and name + suffix) for suffix, reading in readings]


def _operation_of(row: Fields) -> Operation[Any]:
    others = (
        each.name for each in operations() if each.name != DEFAULT_OP and each.recognises(row)
    )
    if (op := row.word("op", next(others, DEFAULT_OP))) not in operation_names():
        raise UnsupportedError(f"the operation {op} is not supported.")
    return operation_named(op)


def check_unread(row: Fields, known: Collection[str]) -> None:
    """Refuses a row that fills a column which is not read, unless that cannot matter."""
    if unread := unread_work(row, known):
        raise UnsupportedError(
            f"the column {unread[0]!r} may change the work, and cktune does not read it for this "
            "kind of problem. If it does not matter, remove it."
        )
    for name in row:
        if not _is_own(name) and (meant := _meant(name)) and meant not in row:
            raise InputError(f"the column {name!r} is unknown. Rename it {meant}, or remove it.")


@lru_cache(1024)
def _meant(name: str) -> str | None:
    """The column that an unknown name looks like a misspelling of."""
    if name in aiter.COLUMNS or names_work(name):
        return None
    for column in _OFTEN_MISSPELT:
        is_close = difflib.SequenceMatcher(a=name, b=column).ratio() >= 0.8
        if column[0] == name[0] and (is_close or sorted(name) == sorted(column)):
            return column
    return None


def cells_of(item: Any) -> Fields:
    """A JSON object, as the row that says the same."""
    if not isinstance(item, dict):
        raise InputError("a problem must be a JSON object.")
    cells = {
        column_name(name): "x".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in item.items()
        if value is not None
    }
    return Fields({name: cell.strip() for name, cell in cells.items() if cell.strip()})


def _name(row: Fields) -> str | None:
    if "\ufffd" in row.get("name", ""):
        raise InputError("the name is not UTF-8 or UTF-16 text. Save the file as UTF-8.")
    return row.text("name")


def _any_gemm(row: Fields, columns: Collection[str], layout: str, file: str) -> Gemm:
    """cktune's own, or AITER's, whose tables are `rcr` and may have no columns but M, N and K."""
    names = row.get("kernelname", "")
    if "dtype" not in columns and "b_dtype" not in columns:
        names += f" {file}"
    if not aiter.COLUMNS.isdisjoint(columns) or aiter.scale_shown_by(names):
        gemm = read_gemm(row, "rcr")._replace(split_k=None)  # Its split of K is a result.
        return aiter.with_quantisation(gemm, row, names)
    gemm = read_gemm(row, layout).with_output()
    is_stated = "scale" in row or "b_dtype" in row
    if not is_stated and aiter.scale_shown_by(row.get("kernel", "")):
        return gemm._replace(scale="unspecified")
    return gemm
