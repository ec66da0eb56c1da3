"""`trend`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cktune.cli import options
from cktune.cli.console import note, show, show_json
from cktune.errors import InputError
from cktune.files import replace_file
from cktune.outputs import FileKind, check_outputs


def trend(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="Outputs of `gate check --json`, rankings, records, or folders of them.",
        ),
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="PAGE", help="Also write a .html page with charts."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show each problem's history, and the commit where it changed.

    Slowdowns that are too small to fail a gate, or that were accepted, show as their sum.
    """
    from cktune.gate.history import read_history
    from cktune.gate.trend import trends_of
    from cktune.report import trend as report

    if output and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output} must end in .html.")
    check_outputs([(output, FileKind.REPORT)], paths)
    history = read_history(paths)
    trends = trends_of(history.table)
    if output:
        from cktune.report.page import trends_as_html

        replace_file(output, trends_as_html(trends, history.skipped).encode())
    if as_json:
        facts = {"path": output and str(output), "skipped": history.skipped}
        show_json(facts | report.document(trends))
    else:
        show(report.terminal(trends))
    if output:
        note(f"Wrote {output}.")
