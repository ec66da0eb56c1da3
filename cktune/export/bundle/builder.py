"""From a ranking to a bundle: choose and trace its kernels, compile them, and write the folder."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cktune.compile import cache
from cktune.compile.amd_dies import with_dies
from cktune.dispatch.ranking import Ranking
from cktune.errors import CompileError
from cktune.export.bundle.choices import Build, Choices, Chooser
from cktune.export.bundle.contents import as_contents, file_of
from cktune.export.bundle.folder import Folder
from cktune.export.bundle.shapes import listed, served_shapes
from cktune.export.bundle.tracing import PlanVariables
from cktune.export.cpp_header import model_header
from cktune.files import NATIVE
from cktune.kernels.kernel import Kernel
from cktune.kernels.registry import Registry
from cktune.measure.compiler_pool import compile_all
from cktune.model.arch import Architecture, Backend, architecture
from cktune.model.source import CodeObject, Source
from cktune.providers.registry import origin_of
from cktune.report.progress import ProgressDisplay
from cktune.version import __version__
from cktune.wording import counted

_LIMITS = {
    PlanVariables.ONLY_M: "only with the alpha and beta that were tuned, or 1 and 0",
    PlanVariables.NOTHING: (
        "only at the M, alpha and beta that were tuned; others get the next kernel"
    ),
}


class Summary(NamedTuple):
    shapes: int
    kernels: int
    bytes: int


def export_bundle(
    ranking: Ranking, path: Path, registry: Registry, every_m: int, progress: ProgressDisplay
) -> Summary:
    """`registry` has users' kernels. The bundle has Python's pick for each M up to `every_m`."""
    arch, folder = architecture(ranking.device.arch), Folder(path)
    folder.check(sources := _library_sources())
    served, chooser, shapes = served_shapes(ranking), Chooser(ranking, registry, every_m), []
    for done, (shape, tuned) in enumerate(served.items()):
        progress._show("plan", f"Planning {counted(len(served), 'shape')}", done, len(served), "")
        shapes.append(chooser.choices(shape, tuned))
    codes = _compiled({build: None for each in shapes for build in each.builds}, progress)
    dies = arch.dies_with(ranking.device.compute_units)
    codes = {build: with_dies(code, dies) for build, code in codes.items()}
    _warn_of_gaps(ranking, registry, shapes, {build.kernel for build in codes})
    is_cpu = arch.backend is Backend.CPU
    pool = cache.compiled(Source.assemble("host/pool.cpp", arch.name)) if is_cpu else None

    wanted = {file_of(code, arch): code.binary for code in (*codes.values(), pool) if code}
    wanted |= sources | {"contents.txt": as_contents(arch, chooser.formulas, shapes, codes, pool)}
    facts = {
        "cktune": __version__,
        "device": vars(ranking.device),
        "shapes": [str(each.shape) for each in shapes],
        "kernels": _files_by_id(codes, arch),
    }
    folder.write(wanted, facts)
    return Summary(len(shapes), len(codes), sum(map(len, wanted.values())))


def _files_by_id(codes: Mapping[Build, CodeObject], arch: Architecture) -> dict[str, str]:
    """A kernel that is compiled for several layers has a number after its id from the second on."""
    counts: Counter[str] = Counter()
    files = {}
    for (kernel, _), code in codes.items():
        counts[kernel.id] += 1
        number = f" {counts[kernel.id]}" if counts[kernel.id] > 1 else ""
        files[kernel.id + number] = file_of(code, arch)
    return files


def _library_sources() -> dict[str, bytes]:
    """The C++ library's files, which are the same for every ranking."""
    root = NATIVE / "export/bundle"
    paths = sorted(path for path in root.rglob("[!.]*") if path.is_file())
    sources = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    for path in sorted((NATIVE / "launch").glob("*.h")):
        sources[f"src/launch/{path.name}"] = path.read_bytes()
    return sources | {"src/model.h": model_header().encode()}


def _compiled(builds: Collection[Build], progress: ProgressDisplay) -> dict[Build, CodeObject]:
    outcomes, codes = compile_all([build.source for build in builds], progress.compiling), {}
    for build in builds:
        if isinstance(outcome := outcomes[build.source], CompileError):
            warnings.warn(
                f"Leaving out {build.kernel.id}, which did not compile: {outcome}", stacklevel=1
            )
        else:
            codes[build] = outcome
    if not codes:
        raise CompileError("No kernel both serves a problem of the ranking and compiles.")
    return codes


def _warn_of_gaps(
    ranking: Ranking, registry: Registry, shapes: Sequence[Choices], compiled: Collection[Kernel]
) -> None:
    for variables, limit in _LIMITS.items():
        limited = (
            k for each in shapes for k, plans in each.plans.items() if plans.variables is variables
        )
        if names := list(dict.fromkeys(kernel.id for kernel in limited if kernel in compiled)):
            warnings.warn(f"The bundle runs {listed(names)} {limit}.", stacklevel=1)
    absent: dict[str, None] = {}
    unserved = []
    for each in shapes:
        ids = {kernel.id for kernel in each.plans if kernel in compiled}
        winners = filter(None, map(ranking.incumbent, each.tuned))
        absent |= {name: None for name in winners if name not in ids}
        if not ids:
            unserved.append(str(each.shape))
    if in_python := [k.id for k in registry if k.id in absent and k._family.needs_python]:
        warnings.warn(
            f"A bundle cannot call Python, so it leaves out the ranking's winner "
            f"{listed(in_python)}, and runs the next kernel.",
            stacklevel=1,
        )
    if absent := {name: None for name in absent if name not in in_python}:
        users = any(origin_of(name).is_user_code for name in absent)
        hint = " Name the sets of your own kernels with --set." if users else ""
        warnings.warn(
            f"The bundle lacks the ranking's winner {listed(list(absent))}, and runs the next "
            f"kernel.{hint}",
            stacklevel=1,
        )
    if unserved:
        warnings.warn(f"No kernel of the bundle serves {listed(unserved)}.", stacklevel=1)
