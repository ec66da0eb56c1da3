"""`doctor`."""

from cktune.cli import options
from cktune.cli.console import show, show_json


def doctor(as_json: options.Json = False) -> None:
    """Show the devices, compilers and libraries found, and how to get what is missing."""
    from rich.text import Text
    from typer import Exit

    from cktune.report.tables import table
    from cktune.runtime.diagnosis import diagnose
    from cktune.version import __version__

    findings, usable = diagnose()
    if as_json:
        show_json(
            {"version": __version__, "usable": usable, "checks": [f._asdict() for f in findings]}
        )
    else:
        marks = {True: Text("ok", "green"), False: Text("missing", "yellow")}
        show(
            table(
                "Part", "State", "Detail", rows=[(f.name, marks[f.ok], f.detail) for f in findings]
            )
        )
    raise Exit(0 if usable else 3)
