"""`verify`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from cktune.cli import options
from cktune.cli.console import note, show, show_json
from cktune.cli.running import announce, kernel_choice, run_with_progress
from cktune.errors import InputError

if TYPE_CHECKING:
    from cktune.model.records import Record
    from cktune.model.workload import Conditions


def verify(
    workloads: options.OptionalWorkloads = None,
    sets: options.SetNames = None,
    kernels: options.KernelIds = None,
    edges: Annotated[
        bool,
        Option(
            "--edges",
            help="Try ragged, padded, misaligned, deep and repeated variants of each problem.",
        ),
    ] = False,
    offset: Annotated[
        int, Option(min=0, max=63, metavar="N", help="Misalign each operand by N elements.")
    ] = 0,
    repeat: Annotated[
        int, Option(min=1, max=10_000, metavar="N", help="Launch and check N times.")
    ] = 1,
    device: options.DeviceName = "auto",
    dtype: options.Dtype = None,
    layout: options.LayoutName = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Check kernels against the reference, without timing them."""
    from cktune.measure.messages import Options
    from cktune.model.workload import Conditions
    from cktune.report import results, tables
    from cktune.runtime.discovery import open_device
    from cktune.tuning.candidates import of_type
    from cktune.tuning.edges import edge_cases, plain_problems
    from cktune.workloads.reader import read_workloads

    if not (workloads or edges):
        raise InputError("Name a workload, such as 130x70x64, or pass --edges.")
    if edges and (offset or repeat > 1):
        raise InputError("--edges chooses the offsets and repeats. Drop --offset and --repeat.")
    workload = read_workloads(workloads or [], dtype, layout)
    target = open_device(device)
    choice = kernel_choice(target.model.arch, sets, kernels, None)
    field, cases = choice.field(), {Conditions(offset, repeat): workload}
    if edges:
        problems = [item.problem for item in workload]
        cases = edge_cases(
            problems or plain_problems(of_type(choice.kernels(dtype, layout), dtype, layout))
        )
        if not cases:
            raise InputError("None of these kernels has that type and layout.")
    announce(target)
    finished, rows = [], []
    shared = [
        *(f"--set={name}" for name in choice.sets),
        f"--device={target.spec}",
        *([f"--timeout={timeout:g}"] if timeout else []),
    ]
    for conditions, items in cases.items():
        settings = Options(False, False, timeout, conditions)
        for record in run_with_progress(target, items, field, settings, declining_is_fine=edges):
            finished.append(record)
            commands = dict(_reproductions(record, conditions, shared))
            extra = {"offset": conditions.offset, "repeat": conditions.repeats}
            rows += [
                row | extra | {"reproduce": commands.get(row["kernel"])}
                for row in results.rows(record)
            ]
    if as_json:
        show_json(results.document(target.model, finished) | {"results": rows})
    else:
        show(tables.verify_table(finished, edges))
        for row in (row for row in rows if row["reproduce"] and edges):
            print(f"\n{row['name']}: {row['status']}: {row['reason']}\n  {row['reproduce']}")
    ran = (any if edges else all)(record.best for record in finished)
    if edges and not ran and not any(record.failures for record in finished):
        note(
            f"Every case was declined: {rows[0]['reason']}. Name a workload that the kernel takes."
        )
    raise Exit(0 if ran and not any(record.failures for record in finished) else 1)


def _reproductions(
    record: Record, conditions: Conditions, shared: list[str]
) -> Iterator[tuple[str, str]]:
    """For each kernel that failed, the command that tries only it, on only this case."""
    from cktune.workloads.reader import inline

    unusual = [
        *([f"--offset={conditions.offset}"] if conditions.offset else []),
        *([f"--repeat={conditions.repeats}"] if conditions.repeats > 1 else []),
    ]
    for failure in record.failures:
        words = ["cktune", "verify", inline(record.problem), f"--kernel={failure.kernel}"]
        yield failure.kernel, shlex.join([*words, *unusual, *shared])
