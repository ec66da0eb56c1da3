"""Seeded problems that nobody chose, as a workload on standard output.

Usage: python -m benchmarks.random_problems gemm 200 --seed 1 > random.csv

Every size is log-uniform. Most are then rounded up to a multiple of 8, as models' sizes are, and
the rest stay as they fall. A draw is kept if it is neither trivial nor too large to time quickly.
"""

import csv
import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from itertools import islice
from typing import Any

import typer

from cktune import ConvProblem, Problem
from cktune.model.plan import round_up
from cktune.model.problems import AnyProblem

_ROUNDED_SHARE, _BATCHED_SHARE = 0.7, 0.25
_LARGEST_SIDE, _LARGEST_BATCH = 300_000, 1024
_FEWEST_FLOPS, _MOST_FLOPS, _MOST_BYTES = 1e6, 2e11, 1 << 29


class Kind(StrEnum):
    GEMM = "gemm"
    CONV = "conv"


def _log_uniform(generator: random.Random, least: int, most: int) -> int:
    return int(math.exp(generator.uniform(math.log(least), math.log(most + 1))))


def _size(generator: random.Random, most: int) -> int:
    size = _log_uniform(generator, 1, most)
    return round_up(size, 8) if size > 8 and generator.random() < _ROUNDED_SHARE else size


def draw_gemm(generator: random.Random) -> Problem:
    m, n, k = (_size(generator, _LARGEST_SIDE) for _ in range(3))
    batched = generator.random() < _BATCHED_SHARE
    return Problem(
        m,
        n,
        k,
        generator.choice(["fp16", "bf16", "fp32", "tf32"]),
        generator.choice(["rcr", "rrr", "crr", "ccr"]),
        batch=_log_uniform(generator, 2, _LARGEST_BATCH) if batched else 1,
    )


def draw_convolution(generator: random.Random) -> ConvProblem:
    """Seven in ten are dense. The others are grouped or depthwise."""
    grouping = generator.choices(["dense", "grouped", "depthwise"], [7, 1, 2])[0]
    if grouping == "dense":
        g, c, k = 1, _size(generator, 2048), _size(generator, 2048)
    elif grouping == "grouped":
        g, c, k = 2 ** generator.randint(1, 6), _size(generator, 64), _size(generator, 64)
    else:
        g, c, k = _size(generator, 2048), 1, 1
    side, window = _log_uniform(generator, 7, 256), generator.choice([1, 1, 3, 3, 3, 5, 7])
    return ConvProblem(
        _log_uniform(generator, 1, 256),
        c,
        k,
        (side, side),
        window,
        g=g,
        stride=generator.choice([1, 1, 1, 2]),
        pad=window // 2,
        direction=generator.choice(["fwd", "bwd_data", "bwd_weight"]),
        dtype=generator.choice(["fp16", "bf16"]),
        layout=generator.choice(["channels_last", "channels_first"]),
    )


_DRAWS: dict[Kind, Callable[[random.Random], AnyProblem]] = {
    Kind.GEMM: draw_gemm,
    Kind.CONV: draw_convolution,
}


def problems(kind: Kind, seed: int) -> Iterator[AnyProblem]:
    """Distinct ones, without end."""
    generator, seen = random.Random(f"{kind} {seed}"), set()
    while True:
        problem = _DRAWS[kind](generator)
        wanted = (
            _FEWEST_FLOPS <= problem.flops <= _MOST_FLOPS and problem.bytes_moved <= _MOST_BYTES
        )
        if wanted and problem.is_valid() and problem not in seen:
            seen.add(problem)
            yield problem


def row_of(problem: AnyProblem) -> dict[str, Any]:
    if isinstance(problem, Problem):
        return {
            name: getattr(problem, name) for name in ("m", "n", "k", "batch", "dtype", "layout")
        }
    assert isinstance(problem, ConvProblem)
    plain = "n", "g", "c", "k", "direction", "dtype", "layout"
    row = {name: getattr(problem, name) for name in plain}
    for name in ("input", "filter", "stride", "pad"):
        row[name] = "x".join(map(str, getattr(problem, name)))
    return row


def write_workload(drawn: Iterable[AnyProblem]) -> None:
    """To standard output. The problems are all of one kind."""
    rows = [row_of(problem) for problem in drawn]
    writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


def main(kind: Kind, count: int, seed: int = 0) -> None:
    write_workload(islice(problems(kind, seed), count))


if __name__ == "__main__":
    typer.run(main)
