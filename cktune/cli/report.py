"""`report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cktune.cli import options
from cktune.cli.console import note, say, show_json
from cktune.cli.paths import workload_files
from cktune.errors import InputError
from cktune.files import parsing, replace_file
from cktune.outputs import FileKind, check_outputs


def report(
    path: Annotated[Path, Argument(metavar="RANKING", help="From `cktune tune` or `bench`.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PAGE", help="A .html or .md file to write.")
    ] = None,
    workloads: Annotated[
        list[str] | None,
        Option(
            "--workload",
            metavar="WORKLOAD",
            help="Report on these problems and counts. May be repeated.",
            rich_help_panel=options.PROBLEMS,
        ),
    ] = None,
    records: options.RecordFolder = None,
    dtype: options.Dtype = None,
    layout: options.LayoutName = None,
    m: options.Sizes = None,
    tp: options.TensorParallel = None,
    ep: options.ExpertParallel = None,
    epilogue: options.Epilogue = None,
    as_json: options.Json = False,
) -> None:
    """Show what a ranking saves against the vendor library.

    With -o it also writes a web page or Markdown.
    """
    from cktune.dispatch.ranking import Ranking
    from cktune.report import summary
    from cktune.report.savings import savings_of
    from cktune.tuning.records import read_records, records_beside
    from cktune.tuning.saved_workloads import read_saved_workloads
    from cktune.workloads.reader import read_workloads

    ending = output.suffix.lower() if output else None
    if ending not in (None, ".html", ".htm", ".md"):
        raise InputError(f"{output} must end in .html or .md.")
    if (dtype or layout or m) and not workloads:
        raise InputError("--dtype, --layout and --m describe a --workload, and none is named.")
    check_outputs([(output, FileKind.REPORT)], [path, records, *workload_files(workloads)])
    ranking, workload = (
        Ranking.load(path),
        read_workloads(workloads or [], dtype, layout, m, epilogue, tp, ep),
    )
    folder = records or records_beside(path)
    stored = list(read_records(folder)) if records or folder.exists() else []
    attempted = [] if workload else read_saved_workloads(folder, ranking.device)
    with parsing(folder, "folder of records"):
        savings = savings_of(ranking, stored, workload, attempted)
    if not savings.lines:
        raise InputError(f"{path} ranks no problems. Run `cktune tune` or `cktune bench` first.")
    if output and ending == ".md":
        replace_file(output, summary.as_markdown(savings).encode())
    elif output:
        from cktune.report.page import as_html

        replace_file(output, as_html(savings, path.name).encode())
    if as_json:
        show_json({"path": output and str(output)} | summary.document(savings))
    else:
        say(f"{summary.headline(savings)}.", *summary.findings(savings))
    if not stored:
        note(f"There are no records in {folder}, so counts and failures are not known.")
    if output:
        note(f"Wrote {output}.")
