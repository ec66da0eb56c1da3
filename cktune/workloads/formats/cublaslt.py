"""The traces of cuBLASLt and hipBLASLt, which share a grammar.

Sizes are as stored, before any transpose, and defaults are left out.
"""

import re
from typing import Any

from cktune.errors import InputError
from cktune.model.cells import GROUPED, Fields, UnsupportedError, real
from cktune.workloads.formats.blas import (
    OTHER_BLOCKS,
    Operand,
    activation_name,
    from_column_major,
    has_output_scale,
    is_float8,
    is_same_storage,
    is_transposed,
    scale_of,
)
from cktune.workloads.formats.unread import unread_work
from cktune.workloads.readings import NoiseError, WorkloadCall

_CALL = re.compile(r"\[trace\] ?\[(cublaslt\w*|rocblaslt_)matmul\]")
_ADDRESS = re.compile(r"=0[xX]0*[1-9a-fA-F]\w*")
_DESCRIPTOR = re.compile(r"\b([abcd]|compute)desc=\[([^\[\]]*)\]")
_SETTING = re.compile(r"\b(\w+)=([^\s\[\]]+)")
_EPILOGUE = re.compile(
    r"epilogue_(?:default|bias|(relu|gelu|swish|clamp)(?:_aux)?(?:_bias)?(?:_ext)?)"
)
_PLAIN_COMPUTE = ("32f", "32f_pedantic", "32f_fast_tf32", "32xf", "32i", "32i_pedantic")
# What is read below, and what matters only together with something that is.
_KNOWN = {
    "computetype",
    "scaletype",
    "transa",
    "transb",
    "epilogue",
    "amaxdpointer",
    *(f"{operand}scale{part}" for operand in "abcd" for part in ("pointer", "mode")),
    "biaspointer",
    "biastype",
    "biasdatatype",
    *(f"epilogueaux{part}" for part in ("pointer", "ld", "batchstride", "datatype")),
}


def without_addresses(line: str) -> tuple[str, int]:
    """They differ from call to call, and all that matters is whether one is null."""
    return _ADDRESS.sub("=0x1", line), 1


def read(line: str) -> list[WorkloadCall]:
    if not (call := _CALL.match(text := line.lower())):
        raise NoiseError("the library's message is not a call.")
    found = {name: Fields(_SETTING.findall(body)) for name, body in _DESCRIPTOR.findall(text)}
    if not found.keys() >= {"a", "b", "d", "compute"}:
        raise InputError("the line is cut short: it lacks a descriptor.")
    if text.count("adesc=") > 1:
        raise InputError("two calls are run together.")
    settings, out = found["compute"], found["d"]
    facts = {"scale": _scale(settings)} | _epilogue(settings)
    other_work = _other_work(settings)
    (a, m, k), (b, depth, n) = (_operand(name, found[name], settings) for name in "ab")
    d, *shape = _operand("d", out, settings)
    if _is_set(settings, "dScale"):
        if has_output_scale(a, b, d):
            facts["scale"] = facts["scale"] or "tensor"
        else:
            other_work.append("dScale")
    if call[1] == "rocblaslt_" and any(map(is_float8, (a, b))):
        facts["scale"] = "unspecified"  # hipBLASLt's trace leaves the scales out.
    if depth != k or shape != [m, n]:
        raise InputError("the sizes of A, B and D do not agree.")
    if d.transposed:  # A row-major D is its column-major transpose, which is B' A'.
        m, n = n, m
        a, b = (each._replace(transposed=not each.transposed) for each in (b, a))
        if facts["bias"]:  # It has a value for each row of D, and ours one for each column.
            other_work.append("a bias on a row-major D")
        if facts["scale"] == "block":  # The blocks of 128x128 would be A's.
            raise UnsupportedError(OTHER_BLOCKS)
    for name in ("alpha", "beta"):
        scalar = re.search(rf"\b{name}=([-+.\d]\S*)", text)
        facts[name] = scalar and real(name, scalar[1])
    batch = out.whole("batchcount", out.whole("batch_count", 1))
    if facts["beta"] and "c" in found:
        c, *_ = _operand("c", found["c"], settings)
        if not is_same_storage(c, d, m, n, batch):
            other_work.append("C's own type or strides")
    facts["ignored"] = " ".join(other_work) or None
    return [WorkloadCall(from_column_major(m, n, k, a, b, d, batch, **facts))]


def _operand(name: str, descriptor: Fields, settings: Fields) -> tuple[Operand, int, int]:
    """As a column-major operand, with its rows and columns after the transpose."""
    if (order := descriptor.word("order", "order_col")) not in ("order_col", "order_row"):
        raise UnsupportedError(f"the tiled layout {order.upper()} is not supported.")
    if descriptor.get("batchmode") == "grouped":
        raise UnsupportedError(GROUPED)
    transposed = is_transposed(f"trans{name}", settings.get(f"trans{name}", "N"))
    rows, columns = descriptor.whole("rows"), descriptor.whole("cols")
    batch_stride = descriptor.whole("stridedbatchoffset", descriptor.whole("batch_stride", 0))
    operand = Operand(
        descriptor.type("type"),
        transposed != (order == "order_row"),
        descriptor.whole("ld"),
        None if "batchmode" in descriptor else batch_stride,
    )
    return (operand, columns, rows) if transposed else (operand, rows, columns)


def _scale(settings: Fields) -> str | None:
    modes = [settings.get(f"{operand}scalemode", "scalar_32f") for operand in "ab"]
    if modes == ["blk128x128_32f", "vec128_32f"]:  # Its A is the weights.
        return "block"
    kinds: list[str | None] = []
    for operand, mode in zip("ab", modes, strict=True):
        if mode == "outer_vec_32f":
            kinds.append("rowwise")
        elif mode == "scalar_32f":
            kinds.append("tensor" if _is_set(settings, f"{operand}Scale") else None)
        else:
            raise UnsupportedError(f"it has {mode.upper()}, and {OTHER_BLOCKS}")
    return scale_of(*kinds)


def _epilogue(settings: Fields) -> dict[str, Any]:
    name = settings.word("epilogue", "epilogue_default")
    if not (parts := _EPILOGUE.fullmatch(name)):
        raise UnsupportedError(f"{name.upper()} is not supported.")
    return {
        "bias": "_bias" in name,
        "activation": activation_name(parts[1] or "none"),
        "compute": "tf32" if settings.get("computetype", "").endswith(("tf32", "32xf")) else None,
    }


def _other_work(settings: Fields) -> list[str]:
    """The names of the settings that change the work, and that a reading has no field for."""
    names = [name for name in ("cScale", "amaxD") if _is_set(settings, name)]
    if "_aux" in settings.get("epilogue", ""):
        names.append("AUX")
    if settings.get("computetype", "32f").removeprefix("compute_") not in _PLAIN_COMPUTE:
        names.append("computeType")
    if "vector" in settings.get("pointermode", ""):
        names.append("pointerMode")
    if not settings.get("fillmode", "full").endswith("full"):
        names.append("fillMode")
    return names + unread_work(settings, _KNOWN)


def _is_set(settings: Fields, pointer: str) -> bool:
    return bool(settings.get(f"{pointer.lower()}pointer", "").strip("0x"))
