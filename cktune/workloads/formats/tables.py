"""Rows and JSON objects: cktune's own, AITER's, and hipBLASLt's results."""

import difflib
import re
from collections.abc import Collection
from functools import lru_cache, partial
from typing import Any

from cktune.errors import InputError
from cktune.model.fusion import ACTIVATIONS, library_epilogue
from cktune.model.problem_base import spelt
from cktune.model.types import DIRECTIONS, Broadcast, Op
from cktune.ops.conv.problem import layout_name
from cktune.workloads.formats import aiter, rocm
from cktune.workloads.formats.unread import names_work, unread_work
from cktune.workloads.readings import Convolution, Elementwise, Gemm, UnsupportedError, WorkloadCall
from cktune.workloads.values import BLOCK_SCALED, GROUPED, Fields, whole

COLUMNS = ("name", "op", *Gemm._fields, "broadcast", "count")
"""Those of a GEMM."""
_READ = {
    Op.GEMM: {*COLUMNS, *aiter.COLUMNS},
    Op.CONV: {*Convolution._fields, "activation"},
    Op.ELEMENTWISE: {*Elementwise._fields},
}
_OWN = {
    *COLUMNS,
    *Convolution._fields,
    *Elementwise._fields,
    "output",
    "rank",
    "file",
    "lines",
    "prior",
    "",
}
_NAMES = {name.replace("_", ""): name for name in (*rocm.COLUMNS, *aiter.COLUMNS, *_OWN)} | {
    **dict.fromkeys(("b", "batchcount", "batchsize"), "batch"),
    **dict.fromkeys(("calls", "callcount"), "count"),
    "datatype": "dtype",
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
_SCALES = {"none": None, "row": "rowwise"} | {n: n for n in ("tensor", "rowwise", "unspecified")}


def column_name(cell: str) -> str:
    """`Trans A`, `trans_a` and `transA` are one column, though `d_type` is not `dtype`."""
    name = re.sub(r"[\s-]+", "_", cell.strip().lower())
    return name if name in rocm.COLUMNS else _NAMES.get(name.replace("_", ""), name)


def unknown_columns(names: Collection[str]) -> list[str]:
    """Those that are passed over. Another tool's tables gain some with each release."""
    if is_column_major(names) or "topk" in names or not aiter.COLUMNS.isdisjoint(names):
        return []
    return [name for name in names if not (name in _OWN or names_work(name) or _meant(name))]


def is_column_major(columns: Collection[str]) -> bool:
    return any(name in columns for name in ("transa", "transb", "function", "rocblas_function"))


def read(
    cells: Fields, columns: Collection[str], layout: str, file: str = ""
) -> list[WorkloadCall]:
    """`layout` serves where the row has none. `file` is the name of the file."""
    if "topk" in columns:
        raise UnsupportedError(GROUPED)
    if is_column_major(columns):
        return rocm.read_row(cells)
    implied = Op.CONV if "input" in cells else Op.ELEMENTWISE if "expression" in cells else Op.GEMM
    if (op := cells.word("op", implied)) not in tuple(Op):
        raise UnsupportedError(f"the operation {op} is not supported.")
    check_unread(cells, _READ[Op(op)])
    count, name = cells.count("count"), _name(cells)
    if op == Op.GEMM:
        prior = None if aiter.COLUMNS.isdisjoint(columns) else aiter.result(cells)
        return [WorkloadCall(_any_gemm(cells, columns, layout, file), count, name, prior)]
    if op == Op.ELEMENTWISE:
        return [WorkloadCall(_elementwise(cells), count, name)]
    if "direction" in cells:
        return [WorkloadCall(_convolution(cells, cells["direction"]), count, name)]
    is_fused = "epilogue" in cells or cells.word("activation", "none") != "none"
    ways = DIRECTIONS[:1] if is_fused else DIRECTIONS
    return [WorkloadCall(_convolution(cells, way), count, name and f"{name}:{way}") for way in ways]


def check_unread(row: Fields, known: Collection[str]) -> None:
    """Refuses a row that fills a column which is not read, unless that cannot matter."""
    if unread := unread_work(row, known):
        raise UnsupportedError(
            f"the column {unread[0]!r} may change the work, and cktune does not read it for this "
            "kind of problem. If it does not matter, remove it."
        )
    for name in row:
        if (meant := _meant(name)) and meant not in row:
            raise InputError(f"the column {name!r} is unknown. Rename it {meant}, or remove it.")


@lru_cache(1024)
def _meant(name: str) -> str | None:
    """The column that an unknown name looks like a misspelling of."""
    if name in _OWN or name in aiter.COLUMNS or names_work(name):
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
    return _text(row, "name")


def _text(row: Fields, column: str) -> str | None:
    """Less the apostrophe that keeps a spreadsheet from running it."""
    return re.sub(r"^'(?=[=+@-])", "", row.get(column, "")) or None


def _any_gemm(row: Fields, columns: Collection[str], layout: str, file: str) -> Gemm:
    """cktune's own, or AITER's, whose tables are `rcr` and may have no columns but M, N and K."""
    names = row.get("kernelname", "")
    if "dtype" not in columns:
        names += f" {file}"
    if not aiter.COLUMNS.isdisjoint(columns) or aiter.is_a8w8(names):
        gemm = _gemm(row, "rcr")._replace(split_k=None)  # Its split of K is a result.
        return aiter.with_quantisation(gemm, row, names)
    gemm = _gemm(row, layout).with_output()
    if "scale" not in row and aiter.is_a8w8(row.get("kernel", "")):
        return gemm._replace(scale="unspecified")
    return gemm


def _gemm(row: Fields, layout: str) -> Gemm:
    if (scale := row.word("scale", "none")) not in _SCALES:
        if "block" in scale:
            raise UnsupportedError(BLOCK_SCALED)
        raise InputError(f"scale is {scale!r}. Choose from: {', '.join(_SCALES)}.")
    if (compute := row.word("compute", "fp32")) not in ("fp32", "tf32"):
        raise InputError(f"compute is {compute!r}. Choose from: fp32, tf32.")
    strides = [name for name in Gemm._fields if name.startswith(("ld", "batch_stride", "split"))]
    numbers: dict[str, Any] = {name: row.optional(name) for name in strides}
    if (shared := Broadcast(row.word("broadcast", "none"))) is not Broadcast.NONE:
        numbers[f"batch_stride_{shared}"] = 0
    gemm = Gemm(
        m=row.whole("m"),
        n=row.whole("n"),
        k=row.whole("k"),
        batch=row.whole("batch", 1),
        dtype=row.type("dtype"),
        b_dtype=row.type("b_dtype"),
        out_dtype=row.type("out_dtype"),
        layout=row.get("layout", layout),
        alpha=row.real("alpha", 1.0),
        beta=row.real("beta", 0.0),
        bias=row.switch("bias"),
        activation=row.word("activation", "none"),
        scale=_SCALES[scale],
        compute="tf32" if compute == "tf32" else None,
        b_preshuffled=row.switch("b_preshuffled") or None,
        epilogue=_text(row, "epilogue"),
        ignored=row.get("ignored"),
        **numbers,
    )
    return gemm.checked()


def _sizes(row: Fields, name: str, default: str = "", axes: int = 1) -> tuple[int, ...]:
    """One number serves every axis."""
    sides = row.get(name, default).lower().split("x")
    return tuple(whole(name, side.strip()) for side in sides) * (axes if len(sides) < 2 else 1)


def _convolution(row: Fields, direction: str) -> Convolution:
    sizes = partial(_sizes, row)
    axes = len(size := sizes("input"))
    bias, epilogue = row.switch("bias"), _text(row, "epilogue")
    if (activation := row.word("activation", "none")) != "none":
        if epilogue or activation not in ACTIVATIONS:
            raise UnsupportedError(f"the activation {activation} must be written in the epilogue.")
        bias, epilogue = False, library_epilogue(bias, activation)
    convolution = Convolution(
        direction=direction,
        n=row.whole("n"),
        g=row.whole("g", 1),
        c=row.whole("c"),
        k=row.whole("k"),
        input=size,
        filter=sizes("filter", "", axes),
        stride=sizes("stride", "1", axes),
        dilation=sizes("dilation", "1", axes),
        pad=sizes("pad", "0", axes),
        dtype=row.type("dtype"),
        layout=row.get("layout", layout_name(axes, channels_last=True)).upper(),
        filter_layout=row.get("filter_layout", "").upper() or None,
        out_layout=row.get("out_layout", "").upper() or None,
        bias=bias,
        pad_right=sizes("pad_right", "", axes) if "pad_right" in row else None,
        epilogue=epilogue,
        ignored=row.get("ignored"),
    ).checked()
    if "output" in row and sizes("output", "", axes) != convolution.output:
        raise InputError(
            f"output is {row['output']}, but the other sizes give {spelt(convolution.output)}."
        )
    return convolution


def _elementwise(row: Fields) -> Elementwise:
    expression = _text(row, "expression") or ""
    return Elementwise(expression, _sizes(row, "shape"), row.type("dtype")).checked()
