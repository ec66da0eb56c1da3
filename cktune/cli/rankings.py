"""`fit`, `merge`, `export` and `import`: the commands that work on stored results."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from cktune.cli import options
from cktune.cli.console import console, note, show, show_json
from cktune.errors import InputError, NotComparableError, unknown_name
from cktune.files import replace_file

Output = Annotated[
    Path, Option("--output", "-o", metavar="RANKING", help="Its other entries are kept.")
]
_ENDINGS = {".csv": "csv", ".h": "header", ".hpp": "header"}
_SKIPPED_SHOWN = 20


def fit(
    sources: Annotated[
        list[Path], Argument(metavar="RECORDS...", help="Folders or files, or their rankings.")
    ],
    output: Output,
    max_kernels: Annotated[
        int | None, Option(min=1, metavar="N", help="Keep only the best library of this size.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Fit a heuristic that ranks kernels for any problem, and store it in a ranking."""
    from cktune.dispatch.ranking import editing, open_for_merging
    from cktune.report.progress import ProgressDisplay
    from cktune.tuning import fitting, merging
    from cktune.tuning.timings import timings_of

    records = merging.gather_records(sources)
    device = merging.one_device(record.environment.device for record in records)
    if len(methods := sorted({record.method for record in records if record.method})) > 1:
        raise NotComparableError(f"These records were timed by {' and '.join(methods)}.")
    if not (timings := timings_of(records)):
        raise InputError("These records hold no timings.")
    open_for_merging(output, device)
    with ProgressDisplay(console(stderr=True)) as progress:
        model = replace(
            fitting.fit(timings, device, max_kernels, progress.fitting), method=methods[0]
        )
    library = {name for each in model.libraries.values() for name in each.ids}
    with editing(output, device) as ranking:
        for problem, record in {record.problem: record for record in records}.items():
            # An entry gives way only to a record in which its winner ran too.
            if ranking.incumbent(problem) in (None, *(m.kernel for m in record.measurements)):
                ranking.absorb(record)
        if max_kernels:
            merging.restrict(ranking, library, timings.keys())
        ranking.model = model
    if unserved := sum(not library & times.keys() for times in timings.values()):
        warnings.warn(f"No kernel of the library was timed on {unserved} problem(s).", stacklevel=1)
    if as_json:
        facts = {"path": str(output), "device": vars(device), "problems": len(timings)}
        quality = model.quality and model.quality._asdict()
        return show_json(facts | {"kernels": sorted(library), "held_out": quality})
    print(f"Fitted {len(library):,} kernels on {len(timings):,} problems for {device}: {output}")
    if not (held := model.quality):
        return print("It takes several (N, K) to judge it on held-out shapes.")
    if held.unmeasured:
        note(
            f"The top pick has no time on {held.unmeasured} held-out shape(s), which count by a "
            "later pick or not at all."
        )
    return print(
        f"Efficiency on {held.shapes} held-out shapes: mean {held.mean:.3f}, "
        f"10th percentile {held.tenth_percentile:.3f}, worst {held.worst:.3f}"
    )


def merge(
    sources: Annotated[
        list[Path],
        Argument(metavar="RANKING...", help="Or records. Of two entries the later wins."),
    ],
    output: Output,
    as_json: options.Json = False,
) -> None:
    """Join the rankings of like devices, and the records beside them."""
    from cktune.dispatch.ranking import editing
    from cktune.tuning import merging
    from cktune.tuning.records import records_beside

    parts = [merging.ranking_of(source) for source in sources]
    device, replaced = merging.one_device(part.device for part in parts), 0
    with editing(output, device, create=True) as ranking:
        for source, part in zip(sources, parts, strict=True):
            merging.copy_records(source, records_beside(output))
            for problem, entry in part.entries.items():
                old = ranking.entries.get(problem, entry)
                if old.partial or not entry.partial:
                    replaced += old != entry
                    ranking.entries[problem] = entry
            ranking.model = part.model or ranking.model
    if as_json:
        return show_json(
            {"path": str(output), "problems": len(ranking.entries), "replaced": replaced}
        )
    return print(f"{output} ranks {len(ranking.entries):,} problem(s); {replaced} were replaced.")


def export(
    path: Annotated[Path, Argument(metavar="RANKING")],
    output: Annotated[Path, Option("--output", "-o", metavar="PATH", help="The file to write.")],
    form: Annotated[
        str | None, Option("--format", metavar="F", help="csv or header; by default by its ending.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a ranking as CSV, or as a C++ header for Composable Kernel's dispatcher."""
    from cktune.dispatch.ranking import Ranking
    from cktune.model.records import TILE_ENGINE
    from cktune.report.cpp_header import as_header
    from cktune.report.csv_table import as_csv

    writers = {"csv": as_csv, "header": as_header}
    if not (chosen := (form or _ENDINGS.get(output.suffix.lower(), "")).lower()):
        raise InputError(f"The ending of {output} does not say the format. Pass --format.")
    if chosen not in writers:
        raise unknown_name("--format", chosen, writers)
    ranking = Ranking.load(path)
    if output.exists() and (output.samefile(path) or output.suffix.lower() == ".json"):
        raise InputError(f"{output} is not an export, and would be written over.")
    replace_file(output, data := writers[chosen](ranking).encode())
    if chosen == "header" and ranking.methods != {TILE_ENGINE}:
        warnings.warn(
            "These times are not from CK's own kernels. cktune's are other code under the same "
            "names, so this order may not hold for CK's. Import tile_engine's times for that.",
            stacklevel=1,
        )
    if as_json:
        return show_json({"path": str(output), "format": chosen, "bytes": len(data)})
    return print(f"Wrote {output} ({len(data):,} bytes).")


def import_files(
    paths: Annotated[list[Path], Argument(metavar="FILE...")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="RANKING", help="Merge the winners into this."),
    ] = None,
    records: options.RecordFolder = None,
    arch: Annotated[
        str | None, Option(metavar="ARCH", help="What was measured, where the files do not say.")
    ] = None,
    device_name: Annotated[
        str | None, Option(metavar="NAME", help="Its model; by default the architecture's name.")
    ] = None,
    compute_units: Annotated[
        int | None, Option(min=1, max=65536, metavar="N", help="By default a typical count.")
    ] = None,
    dtype: options.Dtype = None,
    layout: options.LayoutName = None,
    as_json: options.Json = False,
) -> None:
    """Read times measured elsewhere: tile_engine's CSV, or a table of problem, kernel and time."""
    from cktune.dispatch.ranking import editing
    from cktune.report.escaping import printable
    from cktune.report.tables import microseconds, table
    from cktune.tuning.imports import device_of, records_of
    from cktune.tuning.records import RecordWriter, read_records, records_beside
    from cktune.workloads.measurements import read_measurements
    from cktune.workloads.reader import defaults_of

    if output and output.suffix.lower() != ".json":
        raise InputError(f"-o names a ranking, so {output} must end in .json.")
    readings = {path: read_measurements(path, defaults_of(dtype, layout)) for path in paths}
    timings = [timing for reading in readings.values() for timing in reading.timings]
    skipped = [(path, one) for path, reading in readings.items() for one in reading.skipped]
    for path, (line, _, reason) in skipped[:_SKIPPED_SHOWN]:
        note(printable(f"Skipping {path}, line {line}: {reason}"))
    folder = records or (output and records_beside(output))
    if folder and timings:
        device, writer = device_of(timings, arch, device_name, compute_units), RecordWriter(folder)
        made = records_of(timings, device, read_records(folder) if folder.is_dir() else ())
        if output:
            with editing(output, device) as ranking:
                for record in made:
                    ranking.absorb(record)
        for record in made:
            writer.append(record)
    problems: dict[Any, list[Any]] = {}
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
                "skipped": [{"file": str(path), **one._asdict()} for path, one in skipped],
            }
        )
    else:
        rows = [
            (str(p), f"{len(problems[p]):,}", microseconds(t.time_us), t.kernel)
            for p, t in best.items()
        ]
        show(table("Problem", ">Rows", ">Best µs", "Kernel", rows=rows))
    where = f"The records are in {folder}." if folder and timings else "Nothing was stored."
    note(f"Read {len(timings):,} time(s), and skipped {len(skipped):,} line(s). {where}")
    raise Exit(0 if timings else 2)
