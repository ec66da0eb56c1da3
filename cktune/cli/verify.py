"""`verify`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from cktune.cli import options
from cktune.cli.console import note, show, show_json
from cktune.cli.running import announce, is_solved, kernel_choice, run_with_progress
from cktune.errors import InputError

if TYPE_CHECKING:
    from cktune.model.records import Record
    from cktune.model.workload import Conditions


def verify(
    workloads: options.OptionalWorkloads = None,
    sets: options.SetNames = None,
    kernels: options.KernelIds = None,
    providers: options.Providers = None,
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
    m: options.Sizes = None,
    tp: options.TensorParallel = None,
    ep: options.ExpertParallel = None,
    epilogue: options.Epilogue = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Check kernels against the reference, without timing them."""
    from cktune.measure.messages import Options
    from cktune.model.operation_registry import DEFAULT_OP
    from cktune.model.workload import Conditions
    from cktune.providers.registry import require
    from cktune.report import results, tables
    from cktune.runtime.discovery import open_device
    from cktune.tuning.candidates import of_type
    from cktune.tuning.edge_cases import edge_cases, plain_problems
    from cktune.workloads.reader import read_workloads

    if not (workloads or edges):
        raise InputError("Name a workload, such as 130x70x64, or pass --edges.")
    if edges and (offset or repeat > 1):
        raise InputError("--edges chooses the offsets and repeats. Drop --offset and --repeat.")
    workload = read_workloads(workloads or [], dtype, layout, m, epilogue, tp, ep)
    target = open_device(device)
    choice = kernel_choice(target.model.arch, sets, kernels, None, providers)
    require(choice.providers, target)
    is_emulated = target.target != target.model.arch
    # A set or an id asks about those kernels alone, and no library runs on the emulator.
    is_open = bool(providers) or not (sets or kernels or is_emulated)
    others = choice.other_providers() if is_open else ()
    settings = Options(False, others, timeout, providers_suffice=choice.names_other_providers)
    candidates_for = choice.with_providers(choice.candidate_source(), others)
    cases = {Conditions(offset, repeat): workload}
    if edges:
        problems = [item.problem for item in workload]
        cases = edge_cases(
            problems
            or plain_problems(
                of_type(
                    choice.kernels(
                        dtype, layout, None if kernels or sets or layout else DEFAULT_OP
                    ),
                    dtype,
                    layout,
                )
            )
        )
        if not cases:
            raise InputError("None of these kernels has that type and layout.")
    announce(target)
    finished, rows, library_rows = [], [], []
    shared = [
        *(f"--set={name}" for name in choice.sets),
        f"--device={target.spec}",
        *([f"--timeout={timeout:g}"] if timeout else []),
    ]
    for conditions, items in cases.items():
        settings = replace(settings, conditions=conditions)
        for record in run_with_progress(target, items, candidates_for, settings, quiet=edges):
            finished.append(record)
            commands = dict(_reproductions(record, conditions, shared))
            extra = {"offset": conditions.offset, "repeat": conditions.repeats}
            rows += [
                row | extra | {"reproduce": commands.get(row["kernel"])}
                for row in results.rows(record)
            ]
            library_rows += [
                row | extra | {"reproduce": commands.get(row["kernel"])}
                for row in results.library_rows(record)
            ]
    if as_json:
        show_json(results.document(target.model, finished) | {"results": rows + library_rows})
    else:
        show(tables.verify_table(finished, edges))
        _show_failures(rows + library_rows if edges else [])
    idle = {row["kernel"] for row in rows} - {
        r["kernel"] for r in rows if r["status"] != "unsupported"
    }
    if edges:
        for kernel in sorted(filter(None, idle)):
            note(f"Every case was declined by {kernel}. Name a workload that it takes.")
    ran = (any if edges else all)(is_solved(record, settings) for record in finished)
    unproven = edges and bool(idle - {None})
    # A library that joined unasked is reported, and does not decide the outcome.
    judged = rows + library_rows if settings.providers_suffice else rows
    raise Exit(0 if ran and not unproven and not any(row["reproduce"] for row in judged) else 1)


def _show_failures(rows: list[dict[str, Any]]) -> None:
    """A kernel that does not compile fails every case alike, and is shown once."""
    failures = {
        (row["kernel"], row["status"] == "compile_error" or row["reproduce"]): row
        for row in rows
        if row["reproduce"]
    }
    for row in failures.values():
        print(f"\n{row['name']}: {row['status']}: {row['reason']}\n  {row['reproduce']}")


def _reproductions(
    record: Record, conditions: Conditions, shared: list[str]
) -> Iterator[tuple[str, str]]:
    """For each kernel that failed, the command that tries only it, on only this case."""

    unusual = [
        *([f"--offset={conditions.offset}"] if conditions.offset else []),
        *([f"--repeat={conditions.repeats}"] if conditions.repeats > 1 else []),
    ]
    for failure in (*record.failures, *record.library_failures):
        words = ["cktune", "verify", record.problem.as_argument(), f"--kernel={failure.kernel}"]
        yield failure.kernel, shlex.join([*words, *unusual, *shared])
