"""`fit`, `merge` and `export`: the commands that work on stored results."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cktune.cli import options, tuning_files
from cktune.cli.console import console, note, show_json
from cktune.cli.paths import check_ranking_outputs, kernel_files
from cktune.cli.running import kernel_choice
from cktune.errors import InputError, unknown_name
from cktune.files import replace_file
from cktune.outputs import FileKind, check_outputs
from cktune.wording import counted

Output = Annotated[
    Path,
    Option(
        "--output",
        "-o",
        metavar="RANKING",
        help="The ranking to write. Its other entries are kept.",
    ),
]
_ENDINGS = {".csv": "csv", ".h": "header", ".hpp": "header"}
_EVERY_M = 4096


def fit(
    sources: Annotated[
        list[Path],
        Argument(metavar="RECORDS...", help="Folders or files of records, or their rankings."),
    ],
    output: Output,
    max_kernels: Annotated[
        int | None, Option(min=1, metavar="N", help="Keep only the best library of this size.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Fit a heuristic that picks kernels for untuned problems.

    It is stored in the ranking.
    """
    from cktune.dispatch.ranking import editing, open_for_merging
    from cktune.report.progress import ProgressDisplay
    from cktune.tuning import fitting, merging
    from cktune.tuning.timings import timings_of

    check_outputs([(output, FileKind.RANKING)], sources)
    records = merging.gather_records(sources)
    device = merging.one_device(record.environment.device for record in records)
    method, comparable = merging.one_method(records)
    if not (timings := timings_of(comparable)):
        raise InputError("These records hold no timings.")
    open_for_merging(output, device)
    with ProgressDisplay(console(stderr=True)) as progress:
        model = replace(fitting.fit(timings, device, max_kernels, progress.fitting), method=method)
    library = {name for each in model.libraries.values() for name in each.ids}
    with editing(output, device) as ranking:
        for record in {record.problem: record for record in records}.values():
            if merging.supersedes(record, ranking):
                ranking.absorb(record)
        if max_kernels:
            merging.restrict(ranking, library, timings.keys())
        ranking.model = model
    if unserved := sum(not library & times.keys() for times in timings.values()):
        warnings.warn(
            f"No kernel of the library was timed on {counted(unserved, 'problem')}.", stacklevel=1
        )
    if as_json:
        facts = {"path": str(output), "device": vars(device), "problems": len(timings)}
        quality = model.quality and model.quality._asdict()
        return show_json(facts | {"kernels": sorted(library), "held_out": quality})
    kernels, problems = counted(len(library), "kernel"), counted(len(timings), "problem")
    print(f"Fitted {kernels} on {problems} for {device}: {output}")
    if not (held := model.quality):
        return print("It takes several (N, K) to judge it on held-out shapes.")
    if held.unmeasured:
        note(
            f"The top pick has no time on {counted(held.unmeasured, 'held-out shape')}. Such a "
            "shape counts by a later pick, or not at all."
        )
    return print(
        f"Efficiency on {held.shapes} held-out shapes: mean {held.mean:.3f}, "
        f"10th percentile {held.tenth_percentile:.3f}, worst {held.worst:.3f}"
    )


def merge(
    sources: Annotated[
        list[Path],
        Argument(metavar="RANKING...", help="Rankings or records. Of two entries the later wins."),
    ],
    output: Output,
    as_json: options.Json = False,
) -> None:
    """Join rankings from one model of device, and their records."""
    from cktune.dispatch.ranking import editing
    from cktune.tuning import merging
    from cktune.tuning.records import records_beside

    check_ranking_outputs(output, None, sources)
    parts = [merging.ranking_of(source) for source in sources]
    device, replaced = merging.one_device(part.device for part in parts), 0
    with editing(output, device, create=True) as ranking:
        for source, part in zip(sources, parts, strict=True):
            merging.copy_records(source, records_beside(output))
            for problem in part.entries.keys() | part.faulty.keys():
                earlier = ranking.faulty.pop(problem, frozenset()) - set(part.measured(problem))
                if faulty := earlier | part.faulty.get(problem, frozenset()):
                    ranking.faulty[problem] = faulty
            for problem, entry in part.entries.items():
                old = ranking.entries.get(problem, entry)
                if old.partial or not entry.partial:
                    if old != entry:
                        replaced += 1
                    ranking.entries[problem] = entry
            ranking.model = part.model or ranking.model
    if as_json:
        return show_json(
            {"path": str(output), "problems": len(ranking.entries), "replaced": replaced}
        )
    ranked = counted(len(ranking.entries), "problem")
    return print(f"{output} ranks {ranked}; {counted(replaced, 'was', 'were')} replaced.")


def export(
    path: Annotated[Path, Argument(metavar="RANKING", help="From `cktune tune` or `bench`.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="PATH", help="The file, or a bundle's folder.")
    ],
    form: Annotated[
        str | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="csv, header, bundle, tunableop, hipblaslt or aiter; by default PATH's ending.",
        ),
    ] = None,
    set_names: options.SetNames = None,
    every_m: Annotated[
        int | None,
        Option(
            min=1,
            max=1 << 20,
            metavar="M",
            help=f"A bundle has the pick for each M up to this ({_EVERY_M}), and a sample above.",
        ),
    ] = None,
    records: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="For the libraries' versions; by default beside the ranking.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a ranking as CSV, as C++, or for another tuner.

    C++ is a header or a bundle. The tuners are TunableOp, hipBLASLt and AITER.
    """
    from cktune.dispatch.ranking import Ranking
    from cktune.export.cpp_header import as_header, is_from_ck_kernels
    from cktune.export.csv_table import as_csv

    writers = {"csv": as_csv, "header": as_header}
    if not (chosen := (form or _ENDINGS.get(output.suffix.lower(), "")).lower()):
        raise InputError(f"The ending of {output} does not say the format. Pass --format.")
    if records and chosen not in tuning_files.FORMATS:
        raise InputError(f"--records applies only to --format {', '.join(tuning_files.FORMATS)}.")
    if chosen == "bundle":
        return _export_bundle(path, output, set_names, every_m or _EVERY_M, as_json)
    if chosen not in (*writers, *tuning_files.FORMATS):
        raise unknown_name("--format", chosen, [*writers, "bundle", *tuning_files.FORMATS])
    if set_names or every_m:
        raise InputError("--set and --every-m apply only to --format bundle.")
    check_outputs([(output, FileKind.EXPORT)], [path])
    if chosen in tuning_files.FORMATS:
        return tuning_files.export(path, records, chosen, output, as_json)
    ranking = Ranking.load(path)
    replace_file(output, data := writers[chosen](ranking).encode())
    if chosen == "header" and not is_from_ck_kernels(ranking):
        warnings.warn(
            "These times are not from CK's own kernels. cktune's are other code under the same "
            "names, so this order may not hold for CK's. Tune with --provider ck for that, or "
            "import tile_engine's times.",
            stacklevel=1,
        )
    if as_json:
        return show_json({"path": str(output), "format": chosen, "bytes": len(data)})
    return print(f"Wrote {output} ({len(data):,} bytes).")


def _export_bundle(
    path: Path, output: Path, set_names: list[str] | None, every_m: int, as_json: bool
) -> None:
    from cktune.dispatch.ranking import Ranking
    from cktune.export.bundle.builder import export_bundle
    from cktune.report.progress import ProgressDisplay

    ranking = Ranking.load(path)
    choice = kernel_choice(ranking.device.arch, set_names, None, None)
    check_outputs([(output, FileKind.BUNDLE)], [path, *kernel_files(choice)])
    registry = choice.selector.registry
    with ProgressDisplay(console(stderr=True)) as progress:
        summary = export_bundle(ranking, output, registry, every_m, progress)
    if as_json:
        return show_json({"path": str(output), "format": "bundle", **summary._asdict()})
    return print(
        f"Wrote {output}: {counted(summary.kernels, 'kernel')} for "
        f"{counted(summary.shapes, 'shape')} ({summary.bytes:,} bytes)."
    )
