"""`bench` and `verify`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from cktune.cli import options
from cktune.cli.console import console, note, show, show_json
from cktune.errors import InputError

if TYPE_CHECKING:
    from cktune.model.records import Record
    from cktune.model.workload import NamedProblem
    from cktune.runtime.device import Device
    from cktune.tuning.bench import Options
    from cktune.tuning.candidates import Field


def bench(
    workloads: options.Workloads,
    kernel_set: options.SetName = None,
    kernels: options.KernelIds = None,
    ranking: options.RankingPath = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="RANKING", help="Merge the winners into this ranking."),
    ] = None,
    records: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where raw samples go; by default beside the ranking."),
    ] = None,
    device: options.DeviceName = "auto",
    dtype: options.Dtype = None,
    layout: options.LayoutName = None,
    vendor: Annotated[bool, Option(help="Time the vendor library in the same rounds.")] = True,
    dependent_launch: Annotated[
        bool, Option(help="Let a kernel's start overlap its predecessor's end.")
    ] = True,
    top: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="Kernels to show for each problem; by default 1, or 4 for one problem.",
        ),
    ] = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Verify and time kernels beside the vendor library, and rank them."""
    from cktune.dispatch.ranking import merge_into, open_for_merging
    from cktune.measure.contest import FINALISTS
    from cktune.report import results, tables
    from cktune.runtime.discovery import open_device
    from cktune.tuning import candidates
    from cktune.tuning.bench import Options
    from cktune.tuning.records import RecordWriter
    from cktune.workloads.reader import read_workloads

    workload = read_workloads(workloads, dtype, layout)
    target = open_device(device)
    if target.target != target.model.arch:
        raise InputError(
            f"{target.spec} checks kernels, but its times mean nothing. Use `cktune verify`."
        )
    field = _field(target, kernel_set, kernels, ranking)
    if output:
        existing = open_for_merging(output, target.model)
        field = candidates.with_incumbent(field, existing)
        if held := sum(bool(existing(item.problem)) for item in workload):
            note(f"{output} already ranks {held} of these problems, so its winners race too.")
    if not dependent_launch:
        field = candidates.without_dependent_launch(field)
    folder = records or (output and output.with_name(f"{output.stem}.records"))
    writer = folder and RecordWriter(folder)

    def save(record: Record) -> None:
        if writer:
            writer.append(record)
        if output:
            merge_into(output, record)

    finished = run_with_progress(target, workload, field, Options(True, vendor, timeout), save)
    if as_json:
        show_json(results.document(target.model, finished))
    else:
        show(tables.bench_table(finished, top or (FINALISTS if len(finished) == 1 else 1)))
    solved = [record for record in finished if record.best]
    if vendor and solved and not results.vendor_label(finished):
        warnings.warn("There is no vendor baseline: install PyTorch for this GPU.", stacklevel=1)
    if output and solved:
        note(f"Ranked {len(solved)} problem(s) in {output}. The records are in {folder}.")
    raise Exit(0 if len(solved) == len(finished) else 1)


def verify(
    workloads: options.Workloads,
    kernel_set: options.SetName = None,
    kernels: options.KernelIds = None,
    device: options.DeviceName = "auto",
    dtype: options.Dtype = None,
    layout: options.LayoutName = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Check kernels against the reference, without timing them."""
    from cktune.report import results, tables
    from cktune.runtime.discovery import open_device
    from cktune.tuning.bench import Options
    from cktune.workloads.reader import read_workloads

    workload = read_workloads(workloads, dtype, layout)
    target = open_device(device)
    field = _field(target, kernel_set, kernels, None)
    finished = run_with_progress(target, workload, field, Options(False, False, timeout))
    if as_json:
        show_json(results.document(target.model, finished))
    else:
        show(tables.verify_table(finished))
    raise Exit(0 if all(record.clean for record in finished) else 1)


def _field(
    device: Device, kernel_set: str | None, ids: list[str] | None, ranking: Path | None
) -> Field:
    from cktune.dispatch.ranking import Ranking
    from cktune.tuning import candidates

    if sum(map(bool, (kernel_set, ids, ranking))) > 1:
        raise InputError("--set, --kernel and --ranking each choose the kernels. Give only one.")
    if ids:
        return candidates.from_ids(ids, device.model.arch)
    if ranking:
        return candidates.from_ranking(Ranking.load(ranking), device.model.arch)
    return candidates.from_set(kernel_set or "default", device.model.arch)


def run_with_progress(
    device: Device,
    workload: list[NamedProblem],
    field: Field,
    settings: Options,
    save: Callable[[Record], None] = lambda _: None,
) -> list[Record]:
    from cktune.report import tables
    from cktune.report.progress import ProgressDisplay
    from cktune.tuning.bench import Run

    log, finished = console(stderr=True), []
    with ProgressDisplay(log) as progress:
        run = Run(device, workload, field, settings, progress)
        log.print(f"Using {device.spec}: {device.model}")
        with closing(run.records()) as records:
            for record in records:
                save(record)
                finished.append(record)
                for line in tables.faults(record):
                    log.print(line, style="bold red")
    return finished
