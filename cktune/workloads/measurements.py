"""Times measured elsewhere: by tile_engine, TunableOp, AITER or ckProfiler, or in a plain table."""

import re
from collections.abc import Iterator
from pathlib import Path

from cktune.errors import InputError
from cktune.model.cells import Fields, UnsupportedError
from cktune.model.records import IMPORTED, TILE_ENGINE
from cktune.model.workload import NamedProblem
from cktune.ops.gemm.reading import Gemm
from cktune.workloads.formats import aiter, ckprofiler_output, logs, tables, tunableop_results
from cktune.workloads.formats.rows import Header
from cktune.workloads.problems import named_problem
from cktune.workloads.readings import NoiseError
from cktune.workloads.scan import Defaults
from cktune.workloads.source import Source, is_comment
from cktune.workloads.timings import Reading, Timing, positive_time

_MICROSECONDS = {
    f"{quantity}{opening}{unit}{closing}": scale
    for quantity in ("time", "latency")
    for opening, closing in (("_", ""), ("(", ")"), ("_(", ")"), ("_[", "]"))
    for unit, scale in (("ns", 1e-3), ("us", 1.0), ("µs", 1.0), ("ms", 1e3), ("s", 1e6))
}
_TILE_ENGINE_FIELDS = {
    "dtype_a": "dtype",
    "dtype_b": "b_dtype",
    "dtype_c": "out_dtype",
    "stride_a": "lda",
    "stride_b": "ldb",
    "stride_c": "ldc",
    "m": "m",
    "n": "n",
    "k": "k",
}
_TILE_ENGINE_OTHERS = (
    "rocm_version",
    "device_name",
    "split_k",
    "dtype_acc",
    "layout_a",
    "layout_b",
    "layout_c",
    "structured_sparsity",
    "tflops(tflops)",
    "bandwidth(gb/s)",
    "metric",
)
_COLUMNS = ("kernel", *_MICROSECONDS, *_TILE_ENGINE_FIELDS, *_TILE_ENGINE_OTHERS)
_OTHER_OPERATION = re.compile(r"multi_(ab)?d|grouped|batched|quant|(^|_)mx_")


def holds_measurements(source: Source) -> bool:
    """Whether it is of use only for its times. Any other file is a workload, unless the command
    asks for times."""
    if header := _first_header(source):
        return _names_kernels(header)
    has_calls = any(map(logs.recognise, source.head.splitlines()))
    return ckprofiler_output.is_output(source.head) and not has_calls


def _first_header(source: Source) -> Header | None:
    return next(filter(None, map(Header.find, source.head.splitlines())), None)


def _names_kernels(header: Header | None) -> bool:
    return header is not None and ("kernel" in header.names or _is_tile_engine(header))


def read_measurements(source: Source, defaults: Defaults) -> Reading:
    """Every row is a timing, or is skipped with its reason."""
    if not _names_kernels(_first_header(source)):
        if tunableop_results.is_results(source.head):
            return tunableop_results.read(source.lines())
        if ckprofiler_output.is_output(source.head):
            return ckprofiler_output.read(source.lines())
    return _read_table(source, defaults)


def _read_table(source: Source, defaults: Defaults) -> Reading:
    lines, reading = enumerate(source.lines(), start=1), Reading()
    header = next(filter(None, (Header.find(line) for _, line in lines)), Header((), "", False))
    is_aiter = _is_aiter(header)
    units = ["us"] if is_aiter else [name for name in header.names if name in _MICROSECONDS]
    is_tile_engine = _is_tile_engine(header)
    if len(units) != 1 or not (is_aiter or is_tile_engine or "kernel" in header.names):
        raise InputError(
            "it needs a kernel column, and one of times that names its unit, such as time_us. "
            "To import it as a workload, name a .csv file with -o."
        )
    if not (is_aiter or is_tile_engine or "dtype" in header.names or defaults.dtype):
        raise InputError("it states no data type. Add a dtype column, or pass --dtype.")
    unknown = [name for name in tables.unknown_columns(header.names) if name not in _COLUMNS]
    header.check_names(unknown, source.name)
    rows = list(_rows(header, lines, reading))
    _check_commas([cells.get(units[0], "") for _, cells in rows])
    for line, cells in rows:
        try:
            if is_aiter:
                timing = _aiter(line, cells, header, defaults, Path(source.name).name)
            else:
                time_us = positive_time(cells.pop(units[0], "")) * _MICROSECONDS[units[0]]
                item, kernel = (_tile_engine if is_tile_engine else _plain)(cells, defaults)
                method = TILE_ENGINE if is_tile_engine else IMPORTED
                timing = Timing(line, item, kernel, time_us, method, cells.get("device_name"))
        except InputError as error:
            reading.skip(line, error)
        else:
            reading.timings.append(timing)
    reading.skipped.sort()
    return reading


def _is_aiter(header: Header) -> bool:
    names = {*header.names}
    return "us" in names and not names.isdisjoint(("kernelname", "solidx"))


def _aiter(line: int, cells: Fields, header: Header, defaults: Defaults, file: str) -> Timing:
    time_us = positive_time(cells.get("us", ""))
    call, *_ = tables.read(cells, header.names, defaults.layout, file)
    if isinstance(call.reading, Gemm) and call.reading.b_preshuffled:
        raise UnsupportedError("its time is that of a preshuffled B.")
    item, kernel = named_problem(defaults.typed(call)), aiter.kernel_of(cells)
    return Timing(line, item, kernel, time_us, IMPORTED, cells.get("gfx"), cells.optional("cu_num"))


def _is_tile_engine(header: Header) -> bool:
    return {"dtype_a", "layout_a", "name"} <= {*header.names}


def _rows(
    header: Header, lines: Iterator[tuple[int, str]], reading: Reading
) -> Iterator[tuple[int, Fields]]:
    for number, line in lines:
        try:
            if line and not is_comment(line) and Header.find(line) != header:
                yield number, header.cells(line)
        except NoiseError:
            continue
        except InputError as error:
            reading.skip(number, error)


def _item(cells: Fields, defaults: Defaults) -> NamedProblem:
    call, *others = tables.read(cells, cells, defaults.layout)
    if others:
        raise InputError("a convolution's time needs its direction. Add a direction column.")
    return named_problem(defaults.typed(call))


def _check_commas(times: list[str]) -> None:
    """1,250 has a decimal comma only if another time's comma can be nothing else."""
    commas = [cell for cell in times if re.fullmatch(r"\d+,\d+", cell)]
    if commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise InputError(f"the time {commas[0]} is ambiguous. Write it with a point, or no comma.")


def _plain(cells: Fields, defaults: Defaults) -> tuple[NamedProblem, str]:
    if not (cells.get("kernel") and cells["kernel"].isprintable()):
        raise InputError("kernel is empty, or holds a control character.")
    return _item(cells, defaults), cells["kernel"]


def _check_plain_gemm(cells: Fields) -> None:
    """tile_engine's other operations write much the same columns, and differ in their names."""
    tables.check_unread(cells, _COLUMNS)
    if aiter.scale_shown_by(cells["name"]) or _OTHER_OPERATION.search(cells["name"].lower()):
        raise UnsupportedError("the kernel's name shows that it is not a plain GEMM.")
    if cells.type("dtype_acc") not in (None, "fp32", "int32"):
        raise UnsupportedError(f"sums in {cells['dtype_acc']} are not supported.")


def _tile_engine(cells: Fields, _: Defaults) -> tuple[NamedProblem, str]:
    """Its names are ids behind a prefix, and it gives split-K and tight strides apart from them."""
    orders = [cells.get(f"layout_{operand}", "").lower()[:3] for operand in "abc"]
    if not set(orders) <= {"row", "col"} or "name" not in cells:
        raise InputError("name and the three layouts, RowMajor or ColumnMajor, must be given.")
    if orders[2] == "col" or cells.get("structured_sparsity", "0").lower() not in ("0", "false"):
        raise UnsupportedError("a column-major C and structured sparsity are not supported.")
    _check_plain_gemm(cells)
    stated = {
        ours: cells[theirs]
        for theirs, ours in _TILE_ENGINE_FIELDS.items()
        if theirs in cells and not (ours.startswith("ld") and cells.whole(theirs) <= 0)
    }
    item = _item(Fields(stated, layout="".join(order[0] for order in orders)), Defaults())
    slices = cells.whole("split_k", 1)
    kernel = re.sub(r"^gemm_(universal_)?", "", cells["name"])
    return item, f"{kernel}_splitk{slices}" if slices > 1 and "_splitk" not in kernel else kernel
