"""How near the best `tune`'s search comes in a given number of trials, on a recorded sweep.

Usage: python -m benchmarks.search_replay TABLE --arch gfx90a --layout rrr

TABLE has a row for each kernel and a column of GFLOP/s for each shape, headed as M154_N320_K768.
Each shape is searched knowing only the shapes of other (N, K).
"""

import csv
import re
from pathlib import Path

import typer

from cktune.dispatch.heuristic import Library, Model, Quality
from cktune.dispatch.terms import Machine, Traits
from cktune.model.problems import AnyProblem
from cktune.ops.gemm.problem import Problem
from cktune.tuning.search import Search, errors_of
from cktune.tuning.timings import Timings

_BATCH = 8  # As many as `tune` asks for at a time, beside 16 compilers.


def read_table(path: Path, dtype: str, layout: str) -> Timings:
    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    timings: Timings = {}
    for column, title in enumerate(header[1:], start=1):
        m, n, k = map(int, re.findall(r"\d+", title))
        problem = Problem(m, n, k, dtype, layout)
        timings[problem] = {row[0]: problem.flops / float(row[column]) / 1e3 for row in rows}
    return timings


def replay(timings: Timings, arch: str, measurements: int) -> dict[AnyProblem, float]:
    """For each shape, the best time over the best that the search found."""
    first, model = next(iter(timings)), Model()
    traits = {name: Traits.of_name(name, arch) for name in timings[first]}
    library = Library.of(Machine.of(arch, first.dtype), traits)
    errors = {p: errors_of(model, p, library, times) for p, times in timings.items()}
    efficiencies = {}
    for problem, times in timings.items():
        others = {p: e for p, e in errors.items() if p.product[1:3] != problem.product[1:3]}
        search, left = Search(problem, model, others), measurements
        search.offer(library)
        while not search.finished and (batch := search.propose(min(_BATCH, left))):
            left -= len(batch)
            for name in batch:
                search.tell(name, times[name])
        efficiencies[problem] = min(times.values()) / times[search.leaders(1)[0]]
    return efficiencies


def main(
    table: Path,
    arch: str = "gfx90a",
    dtype: str = "fp16",
    layout: str = "rrr",
    measurements: int = 50,
) -> None:
    timings = read_table(table, dtype, layout)
    quality = Quality.of(list(replay(timings, arch, measurements).values()))
    print(f"Within {measurements} of {len(next(iter(timings.values()))):,} kernels: {quality}")


if __name__ == "__main__":
    typer.run(main)
