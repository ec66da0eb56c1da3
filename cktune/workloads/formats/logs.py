"""Which tool wrote a line. Whatever stands before the tool's own words is a log's prefix."""

import re
from collections.abc import Callable
from typing import NamedTuple

from cktune.workloads.formats import ckprofiler, cublaslt, miopen, profiles, rocm, tunableop
from cktune.workloads.readings import HeaderError, WorkloadCall

_COUNTED = re.compile(r" *([1-9]\d*) ")
_AFTER_PROGRAM = r"""(\.exe)?["']?\s+"""
_FLAG = "[-\u2013\u2014]"


class Format(NamedTuple):
    marker: str
    """In lower case. Looking for it is many times quicker than trying the pattern."""
    start: re.Pattern[str]
    read: Callable[[str], list[WorkloadCall]]
    condense: Callable[[str], tuple[str, int]] | None = None
    """Takes out what differs between lines for one problem, and gives the count that it held."""


def _validator(_: str) -> list[WorkloadCall]:
    raise HeaderError("TunableOp's versions.")


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_FORMATS = (
    Format(
        "hipblaslt-bench",
        _pattern(f"hipblaslt-bench{_AFTER_PROGRAM}{_FLAG}"),
        rocm.read_hipblaslt_command,
    ),
    Format(
        "rocblas-bench",
        _pattern(f"rocblas-bench{_AFTER_PROGRAM}{_FLAG}"),
        rocm.read_rocblas_command,
    ),
    Format(
        "[cublaslt]",
        _pattern(r"\[[a-z]+\] ?\[cublaslt\w+\]"),
        cublaslt.read,
        cublaslt.without_addresses,
    ),
    Format(
        "miopendriver",
        _pattern(rf"\[LogCmd|MIOpenDriver{_AFTER_PROGRAM}(conv\w*$|\w+\s+{_FLAG})"),
        miopen.read,
    ),
    Format("tunableop_", _pattern(r'"?\b[a-z]*Gemm[a-z]{0,20}TunableOp_'), tunableop.read),
    Format("ckprofiler", _pattern(rf"ckProfiler{_AFTER_PROGRAM}\w+\s+\d"), ckprofiler.read),
    Format(
        "function",
        _pattern(
            r"""(\{|^\s*-\s)[^{}]*?(rocblas_function["']?\s*:|function["']?\s*:\s*["']?(matmul|gemm))"""
        ),
        profiles.read,
        profiles.without_count,
    ),
    Format("*", _pattern(r"^\s*-\s+(\*\w+$|(\{\s*)?<<\s*:)"), profiles.read),
    Format("validator", _pattern(r'\bValidator"?\s*[,;|\t]\s*"?[A-Z_]+(VERSION|NAME)'), _validator),
)


def recognise(line: str) -> tuple[Callable[[str], list[WorkloadCall]], str, int] | None:
    """The line's reader, the part of it to read, and how many such lines it stands for."""
    lowered = line.lower()
    for marker, start, read, condense in _FORMATS:
        if marker in lowered and (found := start.search(line)):
            text, times = line[found.start() :], 1
            if condense:
                text, times = condense(text)
            # `uniq -c` writes a count in seven columns.
            if line[7:8] == " " and (counted := _COUNTED.fullmatch(line, 0, 8)):
                times *= int(counted[1])
            return read, text, times
    return None
