"""Checks `bench`'s ratios with none of its timing code: only PyTorch's graphs and events.

Usage: python -m benchmarks.between_kernels RANKING [--names PREFIX]

Each 16-bit GEMM of the ranking runs through `Dispatcher.launch` and through `torch.mm`, on cold
operands, with a small PyTorch kernel before every launch. That kernel's own time is taken off.
The ranking's own ratio is that of `torch.mm`'s time to its first choice's.
"""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import typer

from cktune import Dispatcher, Problem, Ranking

_COLD_BYTES = 160 << 20
_SAMPLE_US, _ROUNDS, _WARM_UP_ROUNDS = 1000, 21, 60
_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

Product = Callable[[Any, Any, Any], object]


def operands_for(problem: Problem) -> list[tuple[Any, Any, Any]]:
    def matrix(rows: int, columns: int, order: str) -> Any:
        shape = (rows, columns) if order == "r" else (columns, rows)
        stored = torch.empty(shape, dtype=_TYPES[problem.dtype], device="cuda").uniform_(-1, 1)
        return stored if order == "r" else stored.T

    m, n, k, layout = problem.m, problem.n, problem.k, problem.layout
    copies = -(-_COLD_BYTES // (2 * (m * k + k * n + m * n)))
    return [
        (matrix(m, k, layout[0]), matrix(k, n, layout[1]), matrix(m, n, "r")) for _ in range(copies)
    ]


def graph_of(product: Product, operands: list[tuple[Any, Any, Any]], stream: Any) -> Any:
    activations = torch.zeros(8, 4096, dtype=torch.bfloat16, device="cuda")
    with torch.cuda.stream(stream):
        product(*operands[0])
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for a, b, c in operands:
            activations.add_(1)
            product(a, b, c)
    return graph, activations


def ratio(dispatcher: Dispatcher, problem: Problem, expected_us: float) -> float:
    """`torch.mm`'s time over the dispatcher's."""
    operands, stream = operands_for(problem), torch.cuda.Stream()
    operands *= max(1, round(_SAMPLE_US / expected_us / len(operands)))
    products: list[Product] = [
        lambda a, b, c: None,
        lambda a, b, c: torch.mm(a, b, out=c),
        lambda a, b, c: dispatcher.launch(a, b, c, problem, stream.cuda_stream),
    ]
    graphs = [graph_of(product, operands, stream) for product in products]
    rounds = []
    for number in range(_WARM_UP_ROUNDS + _ROUNDS):
        events = {}
        for side in (0, 1, 2) if number % 2 else (0, 2, 1):
            start, stop = events[side] = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            start.record()
            graphs[side][0].replay()
            stop.record()
        rounds.append(events)
    torch.cuda.synchronize()
    ratios = []
    for events in rounds[_WARM_UP_ROUNDS:]:
        alone, theirs, ours = (events[side][0].elapsed_time(events[side][1]) for side in range(3))
        ratios.append((theirs - alone) / (ours - alone))
    return float(statistics.median(ratios))


def main(ranking: Path, names: str = "") -> None:
    dispatcher, agreements = Dispatcher.from_ranking(ranking), []
    for problem, entry in Ranking.load(ranking).entries.items():
        plain = isinstance(problem, Problem) and problem.dtype in _TYPES and not problem.unusual
        if not (plain and "vendor" in entry.times_us and entry.name.startswith(names)):
            continue
        assert isinstance(problem, Problem)
        first_us = next(iter(entry.times_us.values()))
        if problem.bytes_moved * _SAMPLE_US / first_us < _COLD_BYTES / 8:
            continue  # One graph over enough copies to stay cold would be very long.
        ranked, measured = entry.times_us["vendor"] / first_us, ratio(dispatcher, problem, first_us)
        agreements.append(measured / ranked)
        print(f"{entry.name}: {ranked:.3f} in the ranking, {measured:.3f} here", flush=True)
    within = sum(abs(agreement - 1) <= 0.03 for agreement in agreements)
    print(
        f"Here over the ranking: geometric mean {statistics.geometric_mean(agreements):.3f}, from "
        f"{min(agreements):.3f} to {max(agreements):.3f}; {within} of {len(agreements)} within 3%"
    )


if __name__ == "__main__":
    typer.run(main)
