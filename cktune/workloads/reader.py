"""From WORKLOAD arguments to a list of distinct problems."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cktune.errors import InputError, unknown_name
from cktune.files import shipped
from cktune.model.operation_registry import operation_named, operation_names
from cktune.model.reading import Reading
from cktune.model.workload import NamedProblem
from cktune.ops.gemm import GEMM
from cktune.wording import counted
from cktune.workloads.problems import NO_TYPE, workload_of
from cktune.workloads.readings import Kind, WorkloadCall
from cktune.workloads.scan import DISABLED_ROW, Defaults, Scan
from cktune.workloads.source import STANDARD_INPUT, file_of, opened

_SIZES = re.compile(r"(-?\d{1,18})x(-?\d{1,18})x(-?\d{1,18})(,.*)?", re.IGNORECASE)
_NEXT_SETTING = re.compile(r",(?![^()]*\))")  # A formula's commas are within brackets.
_REASONS_SHOWN = 5


def read_workloads(
    arguments: Iterable[str],
    dtype: str | None = None,
    layout: str | None = None,
    m: str | None = None,
    epilogue: str | None = None,
    tp: int | None = None,
    ep: int | None = None,
) -> list[NamedProblem]:
    """The options fill in what is left unsaid, but `m` lists sizes to replace each M.

    `tp` and `ep` are the tensor and expert parallelism of a model's config.json.
    A line that cannot run exactly as it is stated is skipped, and named in a warning.
    """
    defaults = Defaults.of(dtype, layout, m, epilogue, tp, ep)
    scans = [_scan(argument, defaults) for argument in arguments]
    warn_of_unused_parallelism(scans, defaults)
    for scan in scans:
        check_usable(scan)
        _warn_of_skips(scan)
    workload = workload_of(distinct_calls(scans))
    if scans and not workload:
        raise InputError(f"Nothing can run. {scans[0].origin}: {next(_skips(scans[0]))}")
    return workload


def located(argument: str, *other_forms: str) -> str | Path:
    """The file that a WORKLOAD argument names. The caller takes the `other_forms` itself."""
    known = shipped("workloads")
    is_file = Path(argument).suffix or os.path.exists(argument)  # noqa: PTH110 (Path raises on an overlong name)
    if not (argument in known or argument == STANDARD_INPUT or is_file):
        raise unknown_name("workload", argument, [*known, *other_forms, "a file"])
    if argument in known:
        return known[argument]
    if (file := file_of(argument)) != argument and not os.path.exists(file):  # noqa: PTH110 (as above)
        raise InputError(f"{argument} is a folder with no config.json. Name the files in it.")
    return file


def distinct_calls(scans: Iterable[Scan]) -> list[WorkloadCall]:
    """With their counts added. Results for one problem on several devices are not several calls."""
    found: dict[Reading, WorkloadCall] = {}
    for entry in (entry for scan in scans for entry in scan.entries):
        first = found.get(entry.reading) or WorkloadCall(entry.reading, 0, entry.name)
        calls = 0 if entry.prior else entry.calls
        found[entry.reading] = first._replace(times=first.times + calls)
    return [call._replace(times=max(1, call.times)) for call in found.values()]


def warn_of_unused_parallelism(scans: Sequence[Scan], defaults: Defaults) -> None:
    if max(defaults.parallelism) > 1 and not any(scan.unit == "layer" for scan in scans):
        message = "--tp and --ep shard only a model's config.json, and no workload here is one."
        warnings.warn(message, stacklevel=1)


def check_usable(scan: Scan) -> None:
    if scan.bad_row:
        raise InputError(f"{scan.origin}: {scan.bad_row}")
    if untyped := next((entry for entry in scan.entries if not entry.reading.dtype), None):
        raise InputError(f"{scan.origin}: line {untyped.numbers[0]}: {NO_TYPE}")
    if scan.entries:
        return
    if reason := next(_skips(scan), None):
        raise InputError(f"{scan.origin} has no problems that can be used. {reason}")
    if any(skip.kind is Kind.HEADER for skip in scan.skipped):
        raise InputError(f"{scan.origin} has a header but no problems.")
    if scan.unit == "event":
        raise InputError(
            f"{scan.origin} has no GEMM or convolution. Profile with ProfilerActivity.CPU too, "
            "and without CUDA graphs, whose replays hide their operators."
        )
    raise InputError(
        f"{scan.origin} has no problems: no line is a library's call, and no header row names the "
        "columns m, n and k. It must be UTF-8 or UTF-16 text, plain or gzipped. To log a "
        "program's calls, set CUBLASLT_LOG_LEVEL=2 on NVIDIA, or HIPBLASLT_LOG_MASK=32, "
        "ROCBLAS_LAYER=2 and MIOPEN_ENABLE_LOGGING_CMD=1 on AMD. A model's config.json will do "
        "too, or a PyTorch profiler trace with record_shapes=True."
    )


def _warn_of_skips(scan: Scan) -> None:
    reasons = list(_skips(scan))
    for reason in reasons[:_REASONS_SHOWN]:
        warnings.warn(f"{scan.origin}: {reason}", stacklevel=1)
    if more := len(reasons[_REASONS_SHOWN:]):
        message = f"{scan.origin}: {counted(more, 'more reason')}, which `cktune import` lists."
        warnings.warn(message, stacklevel=1)


def _skips(scan: Scan) -> Iterator[str]:
    """Those that may have been calls."""
    for reason, numbers in scan.not_runnable().items():
        yield _skipping(scan, numbers, reason)
    for skip, lines in scan.skipped.items():
        if skip.kind in (Kind.ERROR, Kind.UNSUPPORTED) or skip == DISABLED_ROW:
            yield _skipping(scan, lines.numbers, skip.reason)


def _skipping(scan: Scan, numbers: Sequence[int], reason: str) -> str:
    others = f" and {len(numbers) - 1:,} more" if len(numbers) > 1 else ""
    return f"Skipping {scan.unit} {numbers[0]}{others}: {reason}"


def _scan(argument: str, defaults: Defaults) -> Scan:
    head, *settings = _NEXT_SETTING.split(argument)
    if parts := _SIZES.fullmatch(argument):
        head, cells = "MxNxK", dict(zip("mnk", parts.groups()[:3], strict=True))
        columns = "name", "op", *operation_named(GEMM).columns, "count"
        known = [name for name in columns if name not in cells]
    elif head in operation_names() and settings:
        cells, known = {"op": head}, ["name", *operation_named(head).columns, "count"]
    else:
        with opened(located(argument, "MxNxK")) as source:
            return Scan.of(source, defaults)
    for setting in settings:
        name, _, value = setting.partition("=")
        if name in cells or name not in known or not value:
            raise InputError(
                f"{argument}: after {head} come NAME=VALUE pairs, from {', '.join(known)}."
            )
        cells[name] = value
    named = cells.get("op", GEMM).lower()
    usual = operation_named(named if named in operation_names() else GEMM).default_dtype
    return Scan.of_cells(argument, cells, replace(defaults, dtype=defaults.dtype or usual.value))
