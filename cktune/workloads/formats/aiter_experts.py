"""AITER's `fmoe` tables, and the line that it logs for each expert layer that it meets.

The layer takes and gives 16-bit activations. `q_dtype_a` is only how AITER's kernels round them
inside, so a problem keeps the weights' format alone.
"""

import re
from collections.abc import Collection
from typing import Any

from cktune.errors import InputError
from cktune.model.cells import Fields, UnsupportedError, data_type, duration
from cktune.model.reading import ProblemReading
from cktune.ops.gemm.reading import plain_type
from cktune.ops.moe.problem import Gate, MoeProblem
from cktune.workloads.formats.unread import unread_work
from cktune.workloads.readings import Prior, WorkloadCall

SIGNS = "model_dim", "top_k"
"""The columns that show a table to be one of these."""
LOG_START = re.compile(r"\[fused_moe\] using ", re.IGNORECASE)

_SIZES = "token", "model_dim", "inter_dim", "expert", "top_k"
_SETTINGS = "act_type", "dtype", "q_dtype_a", "q_dtype_w", "q_type", "use_g1u1", "doweight_stage1"
# Its Swiglu is gpt-oss's layer, and its Silu what others call SwiGLU.
_GATES = {"silu": Gate.SWIGLU, "gelu": Gate.GEGLU, "swiglu": Gate.CLAMPED}
_LOGGED_KEY = re.compile(r" for \(([^()]*)\)")
_MEMBER = re.compile(r"<?(?:\w+\.)?(\w+)(: -?\d+>)?")
_FP4 = re.compile(r"(torch\.)?(float4_e2m1fn_x2|fp4x2|uint8)")


def is_table(columns: Collection[str]) -> bool:
    return SIGNS[0] in columns


def read_row(row: Fields) -> list[WorkloadCall]:
    if unread := unread_work(row, (*_SIZES, *_SETTINGS)):
        raise UnsupportedError(f"the column {unread[0]!r} may change the work, and is not read.")
    if "use_g1u1" in row and not row.switch("use_g1u1"):
        raise UnsupportedError("experts without a gate (use_g1u1 = 0) are not supported.")
    if row.switch("doweight_stage1"):
        raise UnsupportedError(
            "routing weights before the gate (doweight_stage1) are not supported."
        )
    if (gate := _GATES.get(activation := _member(row, "act_type", "silu"))) is None:
        raise UnsupportedError(f"the act_type {activation} is not supported.")
    tokens, hidden, intermediate, experts, top_k = map(row.whole, _SIZES)
    is_gpt_oss = gate is Gate.CLAMPED
    problem = MoeProblem(
        *(tokens, experts, top_k, hidden, intermediate),
        gate=gate,
        interleaved=is_gpt_oss,
        bias=is_gpt_oss,
        **_weight_format(row),
    )
    reading = ProblemReading(problem, None).checked()
    if dtype := row.type("dtype"):
        reading = reading.with_dtype(dtype)
    return [WorkloadCall(reading, prior=_result(row))]


def read_log_line(line: str) -> list[WorkloadCall]:
    """It ends in a row's first cells, after the device's. It is logged once, so is no count."""
    columns = *_SIZES, *_SETTINGS
    if not (key := _LOGGED_KEY.search(line.lower())):
        raise InputError("the line is cut short.")
    cells = [cell.strip(" '\"") for cell in key[1].split(",")]
    named = (place for place, cell in enumerate(cells) if "activationtype" in cell)
    start = next(named, 0) - len(_SIZES)
    if start < 0 or len(cells) != start + len(columns):
        raise UnsupportedError("its key is not the one that cktune knows, of twelve settings.")
    row = Fields(zip(columns, cells[start:], strict=True))
    return [call._replace(times=0) for call in read_row(row)]


def _member(row: Fields, column: str, default: str) -> str:
    """Of an enum, from `QuantType.No` or `<QuantType.No: 0>`."""
    if not (member := _MEMBER.fullmatch(row.get(column, default).lower())):
        raise InputError(f"{column} is {row[column]!r}, which is not a name.")
    return member[1]


def _weight_format(row: Fields) -> dict[str, Any]:
    blocks, weights = _member(row, "q_type", "no"), row.get("q_dtype_w", "").lower()
    if blocks == "no" and (not weights or data_type(weights) == row.type("dtype")):
        return {}
    if blocks == "per_1x32" and _FP4.fullmatch(weights):
        return {"b_dtype": "mxfp4"}
    if blocks in ("per_1x128", "per_128x128") and plain_type(data_type(weights)) == "fp8":
        return {"b_dtype": "fp8"}
    raise UnsupportedError(f"experts of {weights} with the q_type {blocks} are not supported.")


def _result(row: Fields) -> Prior | None:
    if (time := row.get("total_us", row.get("us"))) is None:
        return None
    kernels = "+".join(row[name] for name in ("kernelname1", "kernelname2") if name in row)
    return Prior(row.get("gfx"), row.optional("cu_num"), kernels or None, us=duration(time))
