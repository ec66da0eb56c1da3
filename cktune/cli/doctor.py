"""`doctor`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from cktune.cli import options
from cktune.cli.console import show, show_json
from cktune.version import __version__

if TYPE_CHECKING:
    from cktune.tuning.diagnosis import Diagnostic


def doctor(
    self_test: Annotated[
        bool,
        Option(
            "--self-test",
            help="Verify a sample of every kernel family on the device, and print a report.",
        ),
    ] = False,
    device: options.DeviceName = "auto",
    as_json: options.Json = False,
) -> None:
    """Show the devices, compilers and libraries that were found.

    It says how to get what is missing.
    """
    from rich.text import Text

    from cktune.report.terminal import Table
    from cktune.tuning.diagnosis import diagnose

    findings = diagnose(device)
    usable = findings[-1].ok
    document = {"version": __version__, "usable": usable, "checks": [f._asdict() for f in findings]}
    if self_test and usable:
        return _self_test(device, findings, document if as_json else None)
    if as_json:
        show_json(document)
    else:
        marks = {True: Text("ok", "green"), False: Text("missing", "yellow")}
        show(
            Table(
                "Part", "State", "Detail", rows=[(f.name, marks[f.ok], f.detail) for f in findings]
            )
        )
    raise Exit(0 if usable else 3)


def _self_test(spec: str, findings: list[Diagnostic], document: dict[str, Any] | None) -> None:
    from cktune.cli.running import announce, run_with_progress
    from cktune.measure.messages import Options
    from cktune.report import results, tables
    from cktune.runtime.discovery import open_device
    from cktune.tuning.candidates import KernelChoice
    from cktune.tuning.self_test import self_test

    device = open_device(spec)
    announce(device)
    workload, field = self_test(device.model.arch)
    records = run_with_progress(device, workload, field, Options(timed=False))
    if device.target == device.model.arch:  # Graphs and events are used only in timing.
        timed = Options(providers=KernelChoice(device.model.arch).other_providers())
        records += run_with_progress(device, workload[:1], field, timed)
    passed = all(record.clean for record in records)
    if document:
        show_json(document | {"passed": passed} | results.document(device.model, records))
    else:
        print(
            f"cktune {__version__} self-test on {device.spec}: {'passed' if passed else 'FAILED'}\n"
        )
        print("\n".join(f"- {f.name}: {f.detail}" for f in findings if f.ok), end="\n\n")
        print("\n".join(tables.self_test_lines(records)))
    raise Exit(0 if passed else 1)
