"""Makes the H100's shipped ranking from the records in results/h100.

Usage: python -m benchmarks.shipped_ranking

`cktune fit` would give each type and layout a library of its own, however few problems it was
measured on. Here GEMMs are pooled into bf16 rcr, which the others then borrow from.
"""

from dataclasses import replace

from cktune.dispatch.heuristic import Library
from cktune.dispatch.ranking import Ranking
from cktune.dispatch.terms import Traits
from cktune.files import RESULTS
from cktune.kernels.sets import KernelSet
from cktune.model.problem import Problem
from cktune.model.problem_base import Operation
from cktune.model.records import METHOD
from cktune.model.types import Op
from cktune.tuning.fitting import train
from cktune.tuning.records import read_records
from cktune.tuning.timings import Timings, timings_of

_FOLDER = RESULTS / "h100"
_MOST_KERNELS = 480
_STEPS = 15_000  # `cktune fit` stops sooner, to be quick, and would underfit this many problems.
_RANKINGS = "tuned", "conv"


def pooled(timings: Timings) -> Timings:
    found: Timings = {}
    for problem, times in timings.items():
        if isinstance(problem, Problem) and problem.dtype.size == 2:
            prefix = f"{problem.dtype}_{problem.layout}"
            times = {name.replace(prefix, "bf16_rcr", 1): time for name, time in times.items()}
            problem = Problem(problem.m, problem.n, problem.k, "bf16", batch=problem.batch)
        if len(times) > len(found.get(problem, ())):
            found[problem] = times
    return found


def widened(library: Library, operation: Operation) -> Library:
    """The convolutions that were measured have few of the odd channel counts that others do."""
    if operation.layout.op is not Op.CONV:
        return library
    defaults = KernelSet.load("default").narrowed(library.arch, operation)
    names = sorted({*library.ids, *(key.id for key in defaults)})
    traits = {name: Traits.of_name(name, library.arch) for name in names}
    return Library.of(library.machine, traits, library.arch)


def main() -> None:
    folders = _FOLDER / "sweeps", *(_FOLDER / f"{name}.records" for name in _RANKINGS)
    timings = pooled(timings_of(record for folder in folders for record in read_records(folder)))
    parts = [Ranking.load(_FOLDER / f"{name}.json") for name in _RANKINGS]
    ranking = Ranking(parts[0].device, (e for part in parts for e in part.entries.values()))
    model = train(timings, ranking.device, _MOST_KERNELS, _STEPS)
    libraries = {op: widened(library, op) for op, library in model.libraries.items()}
    ranking.model = replace(model, libraries=libraries, method=METHOD)
    (_FOLDER / "shipped-sm90.json").write_text(ranking.text(), encoding="utf-8")
    print({str(op): len(library.ids) for op, library in libraries.items()})


if __name__ == "__main__":
    main()
