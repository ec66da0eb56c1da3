"""The best library kernel's time over that of cktune's own best, over many problems.

Usage: python -m benchmarks.own_speedups RECORDS... [--worst 20] > worst.csv

A problem counts by its latest record. The summary goes to standard error. With `--worst N`, the N
problems with the lowest ratios go to standard output, as a workload.
"""

import statistics
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import typer

from benchmarks.random_problems import write_workload
from cktune.model.problems import AnyProblem
from cktune.model.records import Measurement, Record, Stage
from cktune.tuning.records import read_records


def _best_final_us(measurements: Iterable[Measurement]) -> float | None:
    times = (m.time_us for m in measurements if m.stage is Stage.FINAL and m.time_us)
    return min(times, default=None)


def speedups(records: Iterable[Record]) -> dict[AnyProblem, float]:
    """Zero where none of cktune's kernels came through. Problems with no library are left out."""
    ratios = {}
    for record in sorted(records, key=lambda record: record.timestamp):
        if library_us := _best_final_us(record.library_results):
            own_us = _best_final_us(record.measurements)
            ratios[record.problem] = library_us / own_us if own_us else 0.0
    return ratios


def main(folders: list[Path], worst: int = 0) -> None:
    ratios = speedups(record for folder in folders for record in read_records(folder))
    if not ratios:
        raise typer.BadParameter("No record has a library's time.")
    values = sorted(ratios.values())
    mean = statistics.geometric_mean(values) if values[0] else 0.0
    print(
        f"{len(values)} problems: geometric mean {mean:.3f}, 10th percentile "
        f"{np.quantile(values, 0.1):.3f}, worst {values[0]:.3f}, best {values[-1]:.2f}; "
        f"{sum(value < 1 for value in values)} are below 1",
        file=sys.stderr,
    )
    if worst:
        write_workload(sorted(ratios, key=ratios.__getitem__)[:worst])


if __name__ == "__main__":
    typer.run(main)
