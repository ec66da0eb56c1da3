"""Which tool wrote a line. Whatever stands before the tool's own words is a log's prefix."""

import re
from collections.abc import Callable
from typing import NamedTuple

from cktune.model.cells import UnsupportedError
from cktune.workloads.formats import (
    aiter_experts,
    aiter_log,
    ckprofiler,
    cublaslt,
    inductor,
    miopen,
    profiles,
    rocm,
    triton,
    tunableop,
)
from cktune.workloads.readings import HeaderError, WorkloadCall

_COUNTED = re.compile(r" *([1-9]\d*) ")
_AFTER_PROGRAM = r"""(\.exe)?["']?\s+"""
_FLAG = "[-\u2013\u2014]"


class Format(NamedTuple):
    marker: str
    """In lower case. Looking for it is many times quicker than trying the pattern."""
    start: re.Pattern[str]
    read: Callable[..., list[WorkloadCall]]
    condense: Callable[[str], tuple[str, int]] | None = None
    """Takes out what differs between lines for one problem, and gives the count that it held."""
    takes_layout: bool = False
    """Whether `read` also gets the layout from the command line."""


def _validator(_: str) -> list[WorkloadCall]:
    raise HeaderError("TunableOp's versions.")


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


def _not_read(marker: str, start: str, log: str, advice: str) -> Format:
    """A log that is known, but says too little or has no stable grammar."""

    def refuse(_: str) -> list[WorkloadCall]:
        raise UnsupportedError(f"cktune does not read {log}. {advice}")

    return Format(marker, _pattern(start), refuse, lambda _: ("", 1))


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
        "[rocblaslt_",
        _pattern(r"\[[a-z]+\] ?\[rocblaslt_\w+\]"),
        cublaslt.read,
        cublaslt.without_addresses,
    ),
    Format("shape is ", aiter_log.GEMM_START, aiter_log.read_gemm_line),
    Format("[fused_moe]", aiter_experts.LOG_START, aiter_experts.read_log_line),
    Format("autotune ", inductor.START, inductor.read, takes_layout=True),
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
    Format("-", triton.START, triton.read, takes_layout=True),
    _not_read(
        "rocblas_",
        r'\brocblas_\w*gemm\w*"?\s*[,;\t]',
        "rocBLAS's trace",
        "Log with ROCBLAS_LAYER=2 instead.",
    ),
    _not_read(
        "cudnn (v",
        r"CuDNN \(v[^()]*\) function cudnn(Convolution|BackendExecute)",
        "cuDNN's API log",
        "Use a PyTorch profiler trace with record_shapes=True, or cktune.capture().",
    ),
    _not_read(
        "cublas (v",
        r"cuBLAS \(v[^()]*\) function .{0,40}gemm",
        "cuBLAS's API log",
        "Log with CUBLASLT_LOG_LEVEL=2 instead.",
    ),
)


def recognise(line: str) -> tuple[Format, str, int] | None:
    """The line's format, the part of it to read, and how many such lines it stands for."""
    lowered = line.lower()
    for log in _FORMATS:
        if log.marker in lowered and (found := log.start.search(line)):
            text, times = line[found.start() :], 1
            if log.condense:
                text, times = log.condense(text)
            # `uniq -c` writes a count in seven columns.
            if line[7:8] == " " and (counted := _COUNTED.fullmatch(line, 0, 8)):
                times *= int(counted[1])
            return log, text, times
    return None
