"""The line that AITER logs, in a server such as vLLM or SGLang, when it first meets a shape.

It says what a row of the table that AITER looked in would. It has no counts.
"""

import re

from cktune.errors import InputError
from cktune.model.cells import Fields, UnsupportedError
from cktune.ops.gemm.operation import read_gemm
from cktune.workloads.formats import aiter
from cktune.workloads.readings import WorkloadCall

GEMM_START = re.compile(r"\bshape is (B: ?\d+, ?)?M:", re.IGNORECASE)

_SIZES = re.compile(r"shape is (?:b: ?(\S+), ?)?m: ?(\S+), ?n: ?(\S+), ?k: ?([^\s]*[^\s,])")
_SETTING = re.compile(r"""\b(dtype|otype|bias|scaleab|bpreshuffle|q_dtype_w)[=:] ?['"]?([\w.]+)""")
_ENDING = re.compile(r"not found tuned config|found padded_m|is tuned on")
_TABLE = re.compile(r"(?<![\w.+-])([\w.+-]+)\.csv\b")
_KERNEL = re.compile(r"kernel name is (\w+)")


def read_gemm_line(line: str) -> list[WorkloadCall]:
    text = line.lower()
    if text.count("shape is ") > 1:
        raise InputError("two lines are run together.")
    if not ((sizes := _SIZES.match(text)) and _ENDING.search(text)):
        raise InputError("the line is cut short.")
    row = Fields(zip(("batch", "m", "n", "k"), sizes.groups("1"), strict=True))
    row.update(_SETTING.findall(text))
    if "otype" in row:
        row["out_dtype"] = row.pop("otype")
    names = "" if "dtype" in row else " ".join(_TABLE.findall(text) + _KERNEL.findall(text))
    if not (names or "dtype" in row or "q_dtype_w" in row):
        raise UnsupportedError(
            "it names no type, table or kernel, so it may be any of AITER's kinds of GEMM."
        )
    return [WorkloadCall(aiter.with_quantisation(read_gemm(row, "rcr"), row, names), times=0)]
