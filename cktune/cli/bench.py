"""`bench`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from cktune.cli import options
from cktune.cli.console import note, show, show_json
from cktune.cli.paths import check_ranking_outputs, workload_files
from cktune.cli.running import (
    announce,
    is_solved,
    kernel_choice,
    open_for_timing,
    run_with_progress,
)
from cktune.wording import counted

if TYPE_CHECKING:
    from cktune.model.records import Record


def bench(
    workloads: options.Workloads,
    sets: options.SetNames = None,
    kernels: options.KernelIds = None,
    ranking: options.RankingPath = None,
    providers: options.Providers = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="RANKING", help="Merge the winners into this ranking."),
    ] = None,
    records: options.RecordFolder = None,
    device: options.DeviceName = "auto",
    dtype: options.Dtype = None,
    layout: options.LayoutName = None,
    m: options.Sizes = None,
    tp: options.TensorParallel = None,
    ep: options.ExpertParallel = None,
    epilogue: options.Epilogue = None,
    vendor: options.Vendor = True,
    dependent_launch: Annotated[
        bool,
        Option(
            help="Never let a kernel start before its predecessor has ended.",
            rich_help_panel=options.KERNELS,
        ),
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
    """Verify, time and rank a short list of kernels.

    The vendor libraries are timed in the same rounds.
    """
    from cktune.dispatch.ranking import merge_into, open_for_merging
    from cktune.measure.messages import Options
    from cktune.measure.staged_timing import FINALISTS
    from cktune.providers.registry import require
    from cktune.report import results, tables
    from cktune.tuning import candidates
    from cktune.tuning.records import RecordWriter, records_beside
    from cktune.tuning.saved_workloads import save_workload
    from cktune.workloads.reader import read_workloads

    check_ranking_outputs(output, records, [*workload_files(workloads), *(sets or ()), ranking])
    workload = read_workloads(workloads, dtype, layout, m, epilogue, tp, ep)
    target = open_for_timing(device)
    choice = kernel_choice(target.model.arch, sets, kernels, ranking, providers)
    others = choice.other_providers(libraries=vendor)
    require(choice.providers, target)
    candidates_for = choice.with_providers(choice.candidate_source(), others)
    existing = open_for_merging(output, target.model) if output else None
    if existing is not None:
        candidates_for = candidates.with_incumbent(candidates_for, existing, choice.selector)
        if held := sum(item.problem in existing.entries for item in workload):
            note(f"{output} already ranks {held} of these problems, so its winners race too.")
    if not dependent_launch:
        candidates_for = candidates.without_dependent_launch(candidates_for)
    folder = records or (output and records_beside(output))
    writer = folder and RecordWriter(folder)

    def save(record: Record) -> None:
        if writer:
            if not writer.path.exists():
                save_workload(writer.path.parent, target.model, workload)
            writer.append(record)
        if output:
            merge_into(output, record)

    announce(target)
    settings = Options(True, others, timeout, providers_suffice=choice.providers_suffice)
    finished = run_with_progress(target, workload, candidates_for, settings, save, ranking=existing)
    if as_json:
        show_json(results.document(target.model, finished))
    else:
        merged = open_for_merging(output, target.model) if output else None
        show(tables.bench_table(finished, top or (FINALISTS if len(finished) == 1 else 1), merged))
    solved = [record for record in finished if is_solved(record, settings)]
    if vendor and not providers and solved and not any(record.vendor for record in finished):
        warnings.warn("There is no vendor baseline. `cktune doctor` says why.", stacklevel=1)
    if output and solved:
        note(f"Ranked {counted(len(solved), 'problem')} in {output}. The records are in {folder}.")
    raise Exit(0 if len(solved) == len(finished) else 1)
