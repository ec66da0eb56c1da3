"""`list`, `export-json` and `select`: the commands that need neither a device nor a compiler."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from cktune.cli import options
from cktune.cli.console import note, show, show_json
from cktune.cli.paths import kernel_files
from cktune.cli.running import kernel_choice
from cktune.errors import InputError
from cktune.outputs import FileKind, check_outputs
from cktune.wording import counted

if TYPE_CHECKING:
    from cktune.kernels.candidate import Candidate
    from cktune.model.problems import AnyProblem
    from cktune.tuning.candidates import KernelChoice

_PREVIEW_LINES = 7  # The metadata.
_RIVALS = 5
_FILTERS = "Filters"


def list_kernels(
    set_names: options.SetNames = None,
    providers: options.Providers = None,
    arch: options.Arch = None,
    op: Annotated[
        str | None,
        Option(
            "--op",
            metavar="OP",
            help="gemm, which is the default, conv, elementwise, grouped or moe.",
            rich_help_panel=_FILTERS,
        ),
    ] = None,
    direction: Annotated[
        str | None, Option(metavar="WAY", help="Only this direction.", rich_help_panel=_FILTERS)
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="Only this data type.", rich_help_panel=_FILTERS)
    ] = None,
    layout: Annotated[
        str | None, Option(metavar="ABC", help="Only this layout.", rich_help_panel=_FILTERS)
    ] = None,
    problem: Annotated[
        str | None, Option(metavar="MxNxK", help="Say which kernels can run it, and why not.")
    ] = None,
    sets: Annotated[bool, Option("--sets", help="List the kernel sets instead.")] = False,
    as_json: options.Json = False,
) -> None:
    """List kernel ids, one to a line, or the kernel sets."""
    from cktune.kernels.patterns import op_of, read_alternatives
    from cktune.model.types import GEMM_LAYOUTS, Direction, Layout
    from cktune.runtime.discovery import resolve_arch
    from cktune.tuning.candidates import of_type

    way = direction and Direction.of(direction)
    stated = {"op": op, "direction": direction, "layout": layout}
    kind = op_of({name: read_alternatives(name, value) for name, value in stated.items() if value})
    if sets:
        return _list_sets(set_names, as_json)
    target = resolve_arch(arch)
    asked = []
    if problem is not None:
        from cktune.workloads.reader import read_workloads

        gemm_layout = layout if layout and Layout.of(layout) in GEMM_LAYOUTS else None
        asked = read_workloads([problem], dtype, gemm_layout)
    if len(asked) > 1:
        raise InputError(f"--problem takes one problem, and {problem} has {len(asked)}.")
    kind = asked[0].problem.op if asked and not op else kind
    choice = kernel_choice(target, set_names, None, None, providers)
    chosen = choice.kernels(dtype, layout, kind)
    kernels: list[Candidate] = [
        kernel
        for kernel in of_type(chosen, dtype, layout)
        if kernel.key.signature.op == kind and way in (None, kernel.key.signature.direction)
    ]
    if providers:
        kernels = _of_providers(choice, kernels, asked[0].problem if asked else None)
    rows: list[dict[str, Any]] = [
        {"id": kernel.id, "name": kernel.name, "provider": kernel.origin.provider}
        for kernel in kernels
    ]
    for first in asked:
        for row, kernel in zip(rows, kernels, strict=True):
            reason = kernel.why_not(first.problem)
            row.update(supported=reason is None, reason=reason)
    if as_json:
        return show_json({"arch": target, "kernels": rows})
    lines = (
        row["id"] if problem is None else f"{row['id']}  {row['reason'] or 'can run it'}"
        for row in rows
    )
    print("".join(f"{line}\n" for line in lines), end="")
    return note(f"{counted(len(rows), f'{kind} kernel')} for {target}.")


def _of_providers(
    choice: KernelChoice, of_sets: list[Candidate], problem: AnyProblem | None
) -> list[Candidate]:
    """A library lists its kernels for one problem, and most only on their device."""
    from cktune.model.plan import ALIGNED
    from cktune.providers.registry import chosen, require, why_unusable
    from cktune.runtime.discovery import device_for

    origins = {provider.origin for provider in chosen(choice.providers)}
    kernels = [kernel for kernel in of_sets if kernel.origin in origins]
    if not (others := choice.other_providers()):
        return kernels
    if problem is None:
        raise InputError("A library lists its kernels for one problem. Name it with --problem.")
    for provider in others:
        if listed := list(provider.candidates(problem, choice.target)):
            kernels += listed
            continue
        device = device_for(choice.arch)
        require({provider.name} & set(choice.providers), device)
        if not why_unusable(provider, device):
            kernels += provider.discover(problem, device, ALIGNED)
    return kernels


def _describe_sets(sources: list[str] | None) -> list[dict[str, Any]]:
    from cktune.kernels.sets import KernelSet, shipped_sets

    return [
        {"name": s.name, "declarations": len(s), "archs": s.archs, "description": s.description}
        for s in (map(KernelSet.load, sources) if sources else shipped_sets())
    ]


def _list_sets(sources: list[str] | None, as_json: bool) -> None:
    from cktune.report.terminal import Table

    sets = _describe_sets(sources)
    if as_json:
        return show_json({"sets": sets})
    rows = [
        (s["name"], str(s["declarations"]), s["description"], " ".join(s["archs"])) for s in sets
    ]
    return show(Table("Set", ">Declarations", "Description", "Architectures", rows=rows))


def export_json(
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The file to write.")
    ] = Path("registry.json"),
    arch: Annotated[
        str | None,
        Option("--arch", metavar="ARCH", help=f"By default the GPU's, or else {options.CK_ARCH}."),
    ] = None,
    set_names: options.SetNames = None,
    only_list: Annotated[
        bool, Option("--list", help="List the kernel sets, and write nothing.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a kernel set in Composable Kernel's JSON schema."""
    from cktune.files import replace_file
    from cktune.kernels.registry import Registry
    from cktune.model.arch import Backend, architecture
    from cktune.runtime.discovery import resolve_arch

    if only_list:
        return _list_sets(set_names, as_json)
    target = resolve_arch(arch)
    if arch is None and architecture(target).backend is Backend.CPU:
        target = options.CK_ARCH
    choice = kernel_choice(target, set_names, None, None)
    check_outputs([(output, FileKind.REGISTRY)], kernel_files(choice))
    registry = Registry("+".join(kernel_set.name for kernel_set in choice.loaded_sets))
    for kernel in choice.kernels():
        registry.register_kernel(kernel)
    text = registry.export_json()
    replace_file(output, data := text.encode())
    if as_json:
        sets = _describe_sets(set_names)
        facts = {"registry_name": registry.name, "arch": target, "total_kernels": len(registry)}
        return show_json(facts | {"path": str(output), "bytes": len(data), "sets": sets})
    print(f"Registry: {registry.name} ({target})\nKernels: {len(registry)}")
    print(f"File: {output} ({len(data):,} bytes)\n\nIt begins:")
    preview = [*text.splitlines()[:_PREVIEW_LINES], "  ..."]
    return print("\n".join(f"  {line}" for line in preview))


def select(
    workloads: options.Workloads,
    ranking: options.RankingPath = None,
    set_names: options.SetNames = None,
    explain: Annotated[bool, Option("--explain", help="Say why the next kernels lost.")] = False,
    arch: Annotated[
        str | None,
        Option(
            "--arch",
            metavar="ARCH",
            help="By default the ranking's, or else the best device's.",
            rich_help_panel=options.DEVICE,
        ),
    ] = None,
    dtype: options.Dtype = None,
    layout: options.LayoutName = None,
    m: options.Sizes = None,
    tp: options.TensorParallel = None,
    ep: options.ExpertParallel = None,
    epilogue: options.Epilogue = None,
    as_json: options.Json = False,
) -> None:
    """Show what the dispatcher picks for each problem, and why."""
    from cktune.dispatch.ranking import Ranking, check_arch
    from cktune.report.escaping import printable
    from cktune.report.tables import short_name, varying_types
    from cktune.report.terminal import Table
    from cktune.runtime.discovery import resolve_arch
    from cktune.workloads.reader import read_workloads

    workload = read_workloads(workloads, dtype, layout, m, epilogue, tp, ep)
    ranked = Ranking.load(ranking) if ranking else None
    target = ranked.device.arch if ranked and arch is None else resolve_arch(arch)
    if ranked:
        check_arch(ranked, target)
    selector = kernel_choice(target, set_names, None, None).selector
    rows: list[dict[str, Any]] = []
    for item in workload:
        choice = selector.select(item.problem, ranked)
        rows.append(
            {
                "name": item.name,
                "problem": item.problem.to_json() | {"count": item.count},
                "kernel": choice.kernel and choice.kernel.id,
                "provider": choice.kernel and choice.kernel.origin.provider,
                "source": choice.source,
                "reason": choice.reason,
                "shipped": choice.shipped,
                "skipped": [{"kernel": name, "reason": reason} for name, reason in choice.skipped],
            }
        )
        if explain:
            rivals = selector.rivals(item.problem, ranked, _RIVALS).items()
            rows[-1]["rivals"] = [{"kernel": name, "reason": reason} for name, reason in rivals]
        for name, reason in choice.skipped[: not explain]:
            note(f"{item.name}: passing over {name}: {reason}.")
    if as_json:
        show_json({"arch": target, "selections": rows})
    elif explain:
        for row in rows:
            origin = ", from cktune's own knowledge" if row["shipped"] else ""
            print(
                printable(
                    f"{row['name']}: {row['kernel'] or row['reason']} ({row['source']}{origin})"
                )
            )
            for rival in row["rivals"]:
                print(printable(f"  not {short_name(rival['kernel'], target)}: {rival['reason']}"))
    else:
        types = varying_types([i.name for i in workload], [i.problem for i in workload])
        lines = [
            (row["name"], row["source"] or "none", kind, row["kernel"] or row["reason"])
            for row, kind in zip(rows, types, strict=True)
        ]
        show(Table("Problem", "Source", "Type", "Kernel", rows=lines))
    raise Exit(0 if all(row["kernel"] for row in rows) else 1)
