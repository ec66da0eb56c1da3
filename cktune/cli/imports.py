"""`import`, of workloads or of times that were measured elsewhere."""

from __future__ import annotations

import shutil
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, style

from cktune.cli import options
from cktune.cli.console import note, show, show_json
from cktune.cli.paths import check_ranking_outputs, workload_files
from cktune.errors import InputError
from cktune.files import replace_file
from cktune.outputs import FileKind, check_outputs
from cktune.wording import counted

if TYPE_CHECKING:
    from cktune.workloads.scan import Scan
    from cktune.workloads.timings import Reading, Timing

_SKIPPED_SHOWN = 20
_TIMES = "The device of imported times"
_COLOURS = {"error": "red", "unsupported": "yellow"}


def import_files(
    paths: Annotated[
        list[str],
        Argument(
            metavar="FILE...",
            help="A model's config.json or folder, or a trace, log or table, plain or gzipped. "
            "- is standard input.",
        ),
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A .csv file for the workload, or a .json ranking to merge measured times into.",
        ),
    ] = None,
    dtype: options.Dtype = None,
    layout: options.LayoutName = None,
    m: options.Sizes = None,
    tp: options.TensorParallel = None,
    ep: options.ExpertParallel = None,
    epilogue: options.Epilogue = None,
    records: options.RecordFolder = None,
    arch: Annotated[
        str | None,
        Option(
            "--arch",
            metavar="ARCH",
            help="What was measured, where the files do not say.",
            rich_help_panel=_TIMES,
        ),
    ] = None,
    device_name: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Its model; by default the architecture's name.",
            rich_help_panel=_TIMES,
        ),
    ] = None,
    compute_units: Annotated[
        int | None,
        Option(
            min=1,
            max=65536,
            metavar="N",
            help="By default a typical count.",
            rich_help_panel=_TIMES,
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show the problems in a log, a table, a trace or a config.

    It can save them as CSV. It also takes in times that were measured elsewhere.
    """
    from cktune.workloads.measurements import holds_measurements, read_measurements
    from cktune.workloads.reader import located, warn_of_unused_parallelism
    from cktune.workloads.scan import Defaults, Scan
    from cktune.workloads.source import opened

    ending = output.suffix.lower() if output else None
    if ending not in (None, ".csv", ".json"):
        raise InputError(f"{output} must end in .csv, for a workload, or .json, for a ranking.")
    wants_workload = ending == ".csv" or m is not None
    wants_times = ending == ".json" or any((records, arch, device_name, compute_units))
    if wants_workload and wants_times:
        raise InputError("--m and -o FILE.csv are for workloads, and the other options for times.")
    if wants_times:
        check_ranking_outputs(output, records, workload_files(paths))
    else:
        check_outputs([(output, FileKind.WORKLOAD)], workload_files(paths))
    defaults, scans, readings = Defaults.of(dtype, layout, m, epilogue, tp, ep), [], {}
    for path in paths:
        with opened(located(path)) as source:
            if wants_times or (holds_measurements(source) and not wants_workload):
                readings[source.name] = read_measurements(source, defaults)
            else:
                scans.append(Scan.of(source, defaults))
    if scans and readings:
        raise InputError(
            f"{next(iter(readings))} holds times, and {scans[0].origin} none. Import them apart."
        )
    warn_of_unused_parallelism(scans, defaults)
    if scans:
        return _import_workloads(scans, output, as_json)
    from cktune.tuning.imports import keep_one_device

    keep_one_device(readings.values(), arch, compute_units)
    timings = [timing for reading in readings.values() for timing in reading.timings]
    folder = _store(timings, output, records, arch, device_name, compute_units) if timings else None
    _show_times(readings, timings, folder, as_json)
    raise Exit(0 if timings else 2)


def _import_workloads(scans: list[Scan], output: Path | None, as_json: bool) -> None:
    from cktune.report import imports
    from cktune.workloads import reader

    if as_json:
        sys.stdout.writelines(f"{line}\n" for line in imports.json_lines(scans))
    else:
        for scan in scans:
            _show_readings(scan)
    sys.stdout.flush()
    note(imports.tally(scans))
    is_empty = not any(scan.entries for scan in scans)
    for scan in scans:
        try:
            reader.check_usable(scan)
        except InputError as error:
            if is_empty or (output and (scan.entries or scan.bad_row)):
                raise
            warnings.warn(str(error), stacklevel=1)
    if output:
        _save(scans, output)


def _show_readings(scan: Scan) -> None:
    from cktune.report.imports import rows

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    for place, (text, source, kind) in enumerate(rows(scan, width)):
        if width:
            colour = _COLOURS.get(kind or "")
            text = style(
                text, fg=colour, bold=not place or None, dim=bool(kind and not colour) or None
            )
            source = style(source, bold=not place or None, dim=bool(place) or None)
        print(f"{text}{source}".rstrip())


def _save(scans: list[Scan], output: Path) -> None:
    from cktune.report.escaping import spreadsheet_text
    from cktune.workloads.reader import distinct_calls
    from cktune.workloads.saving import as_csv

    replace_file(output, as_csv(calls := distinct_calls(scans), spreadsheet_text).encode())
    note(f"Wrote {counted(len(calls), 'problem')} to {output}.")


def _store(
    timings: list[Timing],
    output: Path | None,
    records: Path | None,
    arch: str | None,
    device_name: str | None,
    compute_units: int | None,
) -> Path | None:
    """The folder that the records went to, if any was named."""
    from cktune.dispatch.ranking import editing
    from cktune.tuning.imports import device_of, records_of
    from cktune.tuning.records import RecordWriter, read_records, records_beside

    if not (folder := records or (output and records_beside(output))):
        return None
    device, writer = device_of(timings, arch, device_name, compute_units), RecordWriter(folder)
    made = records_of(timings, device, read_records(folder) if folder.is_dir() else ())
    if output:
        with editing(output, device) as ranking:
            for record in made:
                ranking.absorb(record)
    for record in made:
        writer.append(record)
    return folder


def _show_times(
    readings: dict[str, Reading], timings: list[Timing], folder: Path | None, as_json: bool
) -> None:
    from cktune.report.escaping import printable
    from cktune.report.tables import microseconds
    from cktune.report.terminal import Table

    skipped = [(path, one) for path, reading in readings.items() for one in reading.skipped]
    for path, (line, _, reason) in skipped[:_SKIPPED_SHOWN]:
        note(printable(f"Skipping {path}, line {line}: {reason}"))
    problems: dict[Any, list[Timing]] = {}
    for timing in timings:
        problems.setdefault(timing.item.problem, []).append(timing)
    best = {problem: min(own, key=lambda t: t.time_us) for problem, own in problems.items()}
    if as_json:
        show_json(
            {
                "problems": [
                    problem.to_json()
                    | {"count": own[0].item.count, "lines": [timing.line for timing in own]}
                    | {"kernel": best[problem].kernel, "time_us": best[problem].time_us}
                    for problem, own in problems.items()
                ],
                "skipped": [{"file": path, **one._asdict()} for path, one in skipped],
            }
        )
    else:
        rows = [
            (str(p), f"{len(problems[p]):,}", microseconds(t.time_us), t.kernel)
            for p, t in best.items()
        ]
        show(Table("Problem", ">Rows", ">Best µs", "Kernel", rows=rows))
    where = f"The records are in {folder}." if folder else "Nothing was stored."
    note(
        f"Read {counted(len(timings), 'time')}, and skipped {counted(len(skipped), 'line')}. "
        f"{where}"
    )
