"""Makes the shipped ranking for sm90: the H100's winners, and a heuristic fitted to the sweeps.

Usage: python -m benchmarks.shipped_ranking

The fit is `cktune fit` with larger networks. Also, fp16 GEMMs are pooled with bf16 ones, and a
type's kernels are chosen over all layouts together, since each layout alone has too few problems.
"""

from dataclasses import replace

from benchmarks.training_sweep import representative
from cktune.dispatch.heuristic import Library, Model
from cktune.dispatch.ranking import Ranking
from cktune.dispatch.terms import Traits
from cktune.files import RESULTS
from cktune.kernels.key import KernelKey
from cktune.kernels.multistage.geometry import uses_fp64
from cktune.kernels.sets import KernelSet
from cktune.model.problem_base import Variant
from cktune.model.records import METHOD
from cktune.model.types import DataType
from cktune.ops.gemm import GEMM
from cktune.tuning.fitting import Effort, best_library, train
from cktune.tuning.records import read_records
from cktune.tuning.timings import Timings, timings_of

_FOLDER = RESULTS / "h100"
_SWEEPS = RESULTS / "h200" / "sweeps", _FOLDER / "sweeps"
_RANKINGS = "tuned", "conv", "quantised", "moe"
_EFFORT = Effort((96, 32), steps=50_000, batch=256, most_rows=250_000, most_words=400, decay=0.001)
_MOST_KERNELS = 440  # Of each type.
_MOST_FMA_KERNELS = 60


def pooled(timings: Timings) -> Timings:
    found: Timings = {}
    for problem, times in timings.items():
        twin = representative(problem)
        if len(times) > len(found.get(twin, ())):
            found[twin] = {
                name.replace(problem.dtype, twin.dtype, 1): t for name, t in times.items()
            }
    return found


def _without_layout(name: str) -> str:
    dtype, _, rest = name.split("_", 2)
    return f"{dtype}_{rest}"


def useful_kernels(timings: Timings) -> set[str]:
    """The GEMM kernels that a library needs, with no layout in their names.

    A GPU with little fp64 needs a whole library of fp32 kernels that do not use it.
    """
    by_type: dict[str, Timings] = {}
    by_fma: Timings = {}
    for problem, times in timings.items():
        if problem.op == GEMM:
            shared = {_without_layout(name): time for name, time in times.items()}
            by_type.setdefault(problem.dtype, {})[problem] = shared
        if problem.op == GEMM and problem.dtype is DataType.FP32:
            names = [name for name in times if not uses_fp64(KernelKey.parse(name, "sm90"))]
            if names:
                by_fma[problem] = {_without_layout(name): times[name] for name in names}
    useful = {name for each in by_type.values() for name in best_library(each, _MOST_KERNELS)}
    return useful | best_library(by_fma, _MOST_FMA_KERNELS)


def shipped_library(
    library: Library, variant: Variant, useful: set[str], ranking: Ranking
) -> Library:
    """The ranking's winners join. So does the default set where the sweeps leave out much:
    convolutions' channel counts, and fp8 with block scales."""
    names = {name for name in library.ids if variant.op != GEMM or _without_layout(name) in useful}
    names |= set(ranking.nearby.winners(variant))
    if variant.op != GEMM or variant.dtype.is_float8:
        names |= {key.id for key in KernelSet.load("default").narrowed(library.arch, variant)}
    traits = {name: Traits.of_name(name, library.arch) for name in sorted(names)}
    return Library.of(library.machine, traits, library.arch)


def fitted(timings: Timings, ranking: Ranking) -> Model:
    model, useful = train(timings, ranking.device, effort=_EFFORT), useful_kernels(timings)
    libraries = {
        variant: shipped_library(library, variant, useful, ranking)
        for variant, library in model.libraries.items()
    }
    return replace(model, libraries=libraries, method=METHOD)


def main() -> None:
    parts = [Ranking.load(_FOLDER / f"{name}.json") for name in _RANKINGS]
    ranking = Ranking(parts[0].device, (e for part in parts for e in part.entries.values()))
    records = [x for folder in _SWEEPS for x in read_records(folder) if x.method == METHOD]
    ranking.model = fitted(pooled(timings_of(records)), ranking)
    (_FOLDER / "shipped-sm90.json").write_text(ranking.text(), encoding="utf-8")
    print({str(op): len(library.ids) for op, library in ranking.model.libraries.items()})


if __name__ == "__main__":
    main()
