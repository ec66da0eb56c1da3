"""What ckProfiler prints: a `Perf:` line for each instance, and then a summary of the best.

Only the summary or the command line says which problem that was.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from cktune.errors import InputError
from cktune.model.cells import UnsupportedError, data_type
from cktune.model.records import IMPORTED
from cktune.ops.gemm.reading import Gemm, plain_type
from cktune.workloads.formats import ckprofiler, logs
from cktune.workloads.problems import named_problem
from cktune.workloads.readings import Prior, WorkloadCall
from cktune.workloads.source import is_comment
from cktune.workloads.timings import Reading, Timing, positive_time

_TIME = re.compile(
    r"(?P<time>[^\s:]+)\s+ms,\s+(?P<tflops>\S+)\s+TFlops,\s+(?P<rate>\S+)\s+GB/s,\s*(?P<name>.*)",
    re.IGNORECASE,
)
_PERF = re.compile(r"\b(?P<best>Best\s+)?Perf\b(?=:|\s+for\b)", re.IGNORECASE)
_SIGNS = re.compile(r"\bPerf\b.{0,300}?\sTFlops,|does not support this problem", re.IGNORECASE)
# gemm_universal prints no space between B's layout and M.
_SETTING = re.compile(r"(\w+?)\s*=\s*(RowMajor|ColumnMajor|-?\w+)", re.IGNORECASE)
_WRONG = re.compile(r"incorrect results|\bmax err:", re.IGNORECASE)
_FUSED = re.compile(r"multi(ple)?_?(ab)?d", re.IGNORECASE)
_TOLERANCE = 1e-3  # It prints six digits.
_ASK_FOR_COMMAND = "Put the ckProfiler command on a line above its output."


@dataclass
class _Run:
    command: str | None = None
    times: dict[int, str] = field(default_factory=dict)
    """Its `Perf:` lines, by number."""
    summary: str | None = None
    has_wrong_result: bool = False


def is_output(head: str) -> bool:
    return bool(_SIGNS.search(head))


def is_summary(line: str) -> bool:
    return "best perf for datatype" in line.lower() and not is_comment(line)


def read_summary(line: str) -> list[WorkloadCall]:
    """The problem of a run whose command is not in the file."""
    summary = _PERF.split(line, maxsplit=1)[-1]
    kernel, milliseconds, _, moved_bytes = _result(summary)
    prior = Prior(kernel=kernel, us=round(milliseconds * 1000, 6))
    return [WorkloadCall(_summarised(summary, kernel, moved_bytes), prior=prior)]


def _command_in(line: str) -> str | None:
    found = None if is_comment(line) else logs.recognise(line)
    return found[1] if found and found[0].read is ckprofiler.read else None


def read(lines: Iterable[str]) -> Reading:
    reading, run = Reading(), _Run()
    for number, line in enumerate(lines, start=1):
        if command := _command_in(line):
            _add(run, reading)
            run = _Run(command)
        elif (perf := _PERF.search(line)) and not is_comment(line):
            text = line[perf.end() :]
            if not (perf["best"] and run.times):  # The summary repeats one of the other times.
                run.times[number] = text
            if perf["best"]:
                run.summary = text
                _add(run, reading)
                run = _Run()
        elif _WRONG.search(line):
            run.has_wrong_result = True
    _add(run, reading)
    return reading


def _add(run: _Run, reading: Reading) -> None:
    for number, text in run.times.items():
        try:
            reading.timings.append(_timing(run, number, text))
        except InputError as error:
            reading.skip(number, error)


def _timing(run: _Run, number: int, text: str) -> Timing:
    if run.has_wrong_result:  # Some operations report that before the time, and others after.
        raise UnsupportedError("an instance of this run gave wrong results, and may be this one.")
    kernel, milliseconds, flops, moved_bytes = _result(text)
    if run.command:
        (call,) = ckprofiler.read(run.command)
    else:
        call = WorkloadCall(_summarised(run.summary or "", kernel, moved_bytes))
    item = named_problem(call)
    if not math.isclose(flops, item.problem.flops, rel_tol=_TOLERANCE):
        raise InputError(f"its time and TFlops are not those of {item.problem}. {_ASK_FOR_COMMAND}")
    if text == run.summary and (split := _settings(text).get("kbatch")):
        kernel += f", KBatch {split}"  # As its own line names it.
    return Timing(number, item, kernel, round(milliseconds * 1000, 6), IMPORTED, None)


def _result(text: str) -> tuple[str, float, float, float]:
    """The instance, its milliseconds, and the operations and bytes that its rates stand for."""
    if not (timed := _TIME.search(text)) or not timed["name"].isprintable() or not timed["name"]:
        raise InputError("a time in ms, TFlops, GB/s and an instance's name were expected.")
    milliseconds = positive_time(timed["time"])
    flops = _rate(timed["tflops"]) * 1e9 * milliseconds
    return timed["name"], milliseconds, flops, _rate(timed["rate"]) * 1e6 * milliseconds


def _rate(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"the rate {text!r} is not a number.") from None


def _settings(summary: str) -> dict[str, str]:
    return {name.lower(): value.lower() for name, value in _SETTING.findall(summary)}


def _summarised(summary: str, kernel: str, moved_bytes: float) -> Gemm:
    """The summary gives only C's type. The bytes moved show whether A and B have it too."""
    settings = _settings(summary)
    sizes = [settings.get(name, "") for name in ("m", "n", "k", "stridea", "strideb", "stridec")]
    is_gemm = {"datatype", "alayout", "blayout"} <= settings.keys() and not _FUSED.search(kernel)
    if not (is_gemm and all(size.isdecimal() and len(size) < 19 for size in sizes)):
        raise InputError(f"nothing says which problem it is. {_ASK_FOR_COMMAND}")
    m, n, k, lda, ldb, ldc = map(int, sizes)
    dtype = data_type(settings["datatype"])
    expected_bytes = (m * k + k * n + m * n) * plain_type(dtype).size
    if not math.isclose(moved_bytes, expected_bytes, rel_tol=_TOLERANCE):
        raise InputError(f"its GB/s are not those of three {dtype} matrices. {_ASK_FOR_COMMAND}")
    layout = f"{settings['alayout'][0]}{settings['blayout'][0]}r"
    return Gemm(m, n, k, 1, dtype, dtype, layout, lda, ldb, ldc).checked()
