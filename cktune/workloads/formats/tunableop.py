"""PyTorch TunableOp's files: `Op_dtype_XY,xy_m_n_k...`, and in results a kernel and its time."""

import re
from typing import Any

from cktune.errors import InputError
from cktune.model.cells import GROUPED, Fields, UnsupportedError, data_type, duration
from cktune.workloads.formats.blas import Operand, activation_name, from_column_major
from cktune.workloads.formats.rows import delimiters_in, split
from cktune.workloads.readings import Prior, WorkloadCall

_OPERATION = re.compile(r"([a-z]+)tunableop_(.+)_([nt]{2})")
_SIGNATURE = re.compile(
    r"(?P<transposes>[nt]{2})_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(_b_(?P<batch>\d+))?"
    r"(_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?(_rw_(?P<rowwise>[01]))?(_bias_(?P<bias>\w+))?"
)
_TYPE_NAME = re.compile(r"float\d_e\dm\d[a-z]*(?:_x2)?|[^_]+")
_BLAS_PARAMS = re.compile("BLAS_PARAMS", re.IGNORECASE)
_BLAS_PARAMETER = re.compile(r"\b(alpha|beta|stride_[abc]|activation_type): *([-+.\w]+)")
_FACTS: dict[str, dict[str, Any]] = {
    "gemm": {},
    "gemmstridedbatched": {},
    "gemmandbias": {"bias": True, "activation": None},
    "scaledgemm": {"bias": None, "scale": "tensor"},
}


def cells_of(line: str) -> list[str]:
    """Without the BLAS parameters that may follow them."""
    row = _BLAS_PARAMS.split(line, maxsplit=1)[0]
    return split(row.replace('"', "") if row.count('"') % 2 else row, next(delimiters_in(row)))


def read(line: str) -> list[WorkloadCall]:
    operation, signature, kernel, time = [*cells_of(line), "", "", "", ""][:4]
    named, sized = _OPERATION.fullmatch(operation.lower()), _SIGNATURE.fullmatch(signature.lower())
    if named and named[1] not in _FACTS:
        raise UnsupportedError(GROUPED if "group" in named[1] else "the operation is not a GEMM.")
    if not (named and sized and named[3] == sized["transposes"]):
        raise InputError("an operation and its signature, such as tn_64_32_16, were expected.")
    fields = Fields({name: value for name, value in sized.groupdict().items() if value})
    tail = Fields(
        _BLAS_PARAMETER.findall("".join(_BLAS_PARAMS.split(line, maxsplit=1)[1:]).lower())
    )
    facts = _FACTS[named[1]] | {
        name: tail.real(name, 0) if name in tail else None for name in ("alpha", "beta")
    }
    if "activation_type" in tail:
        facts["activation"] = activation_name(tail.word("activation_type", "none"))
    if "rowwise" in fields:
        facts["scale"] = "rowwise" if fields.switch("rowwise") else "tensor"
    if "bias" in fields:
        facts["bias"] = fields["bias"] != "none"
    # The sizes are BLAS's, but the types are in PyTorch's order, which is ours.
    b_type, a_type, c_type = _types(named[2], scaled=named[1] == "scaledgemm")
    a = Operand(a_type, named[3][0] == "t", fields.whole("lda", 0), tail.optional("stride_a"))
    b = Operand(b_type, named[3][1] == "t", fields.whole("ldb", 0), tail.optional("stride_b"))
    c = Operand(c_type, False, fields.whole("ldc", 0), tail.optional("stride_c"))
    m, n, k = map(fields.whole, "mnk")
    gemm = from_column_major(m, n, k, a, b, c, fields.whole("batch", 1), **facts)
    return [
        WorkloadCall(
            gemm, prior=Prior(kernel=kernel, us=duration(time, 1000)) if kernel and time else None
        )
    ]


def _types(text: str, scaled: bool) -> list[str]:
    names = _TYPE_NAME.findall(text) if scaled else [text] * 3
    if len(names) != 3:
        raise InputError(f"{text!r} is not the types of A, B and C.")
    return [data_type(name) for name in names]
