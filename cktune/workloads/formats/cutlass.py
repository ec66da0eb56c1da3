"""The CSV that CUTLASS's profiler writes for `--output`: a row for each kernel and problem."""

from collections.abc import Collection

from cktune.errors import InputError
from cktune.model.cells import Fields, UnsupportedError, duration
from cktune.ops.gemm.reading import Gemm
from cktune.workloads.readings import Prior, WorkloadCall

SIGNS = "operation_kind", "disposition"
"""The columns that show a table to be one of these."""

_TYPES = {
    "f16": "fp16",
    "bf16": "bf16",
    "f32": "fp32",
    "tf32": "tf32",
    "s8": "int8",
    "s32": "int32",
    **dict.fromkeys(("e4m3", "fe4m3"), "fp8_ocp"),
    **dict.fromkeys(("e5m2", "fe5m2"), "bf8_ocp"),
}
_ORDERS = {"row": "r", "t": "r", "column": "c", "col": "c", "n": "c"}
_TRANSPOSED = {"r": "c", "c": "r"}


def is_table(columns: Collection[str]) -> bool:
    return SIGNS[0] in columns


def read_row(row: Fields) -> list[WorkloadCall]:
    for column in ("operation_kind", "gemm_kind"):
        if (kind := row.word(column, "gemm")) not in ("gemm", "universal"):
            raise UnsupportedError(f"CUTLASS's {kind} is not supported.")
    m, n, k = map(row.whole, "mnk")
    (a_type, a_order), (b_type, b_order) = _operand(row, "a"), _operand(row, "b")
    out_type, out_order = _operand(row, "d" if "d" in row else "c")
    if out_order == "c":  # The same memory holds the row-major product of B' and A'.
        m, n, a_type, b_type = n, m, b_type, a_type
        a_order, b_order = _TRANSPOSED[b_order], _TRANSPOSED[a_order]
    beta, other_work = row.real("beta", 0.0), []
    if (accumulator := row.word("accum", "f32")) not in ("f32", "s32"):
        other_work.append(f"sums in {accumulator}")
    if beta and _operand(row, "c") != (out_type, out_order):
        other_work.append("C's own type or layout")
    gemm = Gemm(
        m=m,
        n=n,
        k=k,
        batch=row.whole("batch", 1),
        dtype=a_type,
        b_dtype=b_type,
        out_dtype=out_type,
        layout=f"{a_order}{b_order}r",
        alpha=row.real("alpha", 1.0),
        beta=beta,
        compute="tf32" if row.get("op_class") == "tensorop" else None,
        ignored=" and ".join(other_work) or None,
    )
    microseconds = duration(row.get("runtime", ""), 1000)
    prior = Prior(kernel=row.get("operation"), split_k=row.optional("split_k_slices"))
    return [WorkloadCall(gemm.checked(), prior=prior._replace(us=microseconds))]


def _operand(row: Fields, name: str) -> tuple[str, str]:
    """From a cell such as `f16:column`."""
    dtype, _, order = row.get(name, "").lower().partition(":")
    if not order:
        raise InputError(f"{name.upper()} must be a type and a layout, such as f16:column.")
    if dtype not in _TYPES or order not in _ORDERS:
        raise UnsupportedError(f"CUTLASS's {dtype}:{order} is not supported.")
    return _TYPES[dtype], _ORDERS[order]
