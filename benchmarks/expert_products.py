"""cktune's whole expert layer against its two grouped products alone, by PyTorch and by DeepGEMM.

Usage: python -m benchmarks.expert_products RANKING [--names PREFIX]

The peers get rows that are already sorted by expert, and apply no gate and no final sum. All sides
run the same seeded routings from CUDA graphs, in the same rounds, with a small PyTorch kernel
before each layer. That kernel's own time is taken off. DeepGEMM joins if it is installed.
"""

import importlib.util
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer
from torch import Tensor

from cktune import Dispatcher, Ranking
from cktune.model.types import DataType
from cktune.ops.moe.problem import MoeProblem

_ROUNDS, _WARM_UP_ROUNDS = 11, 4
_MOST_ROUTINGS, _SLOTS_PER_SAMPLE = 8, 1 << 15
_DEEPGEMM_ROWS = 128  # Each expert's rows are padded to a multiple of this.

Launch = Callable[[], object]


def random(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1)


def routings(problem: MoeProblem) -> list[Tensor]:
    generator = np.random.default_rng(0)
    count = max(2, min(_MOST_ROUTINGS, _SLOTS_PER_SAMPLE // problem.slots))
    drawn = (problem.router.draw_typical(generator) for _ in range(count))
    return [torch.from_numpy(ids.astype(np.int32)).cuda() for ids in drawn]


def rows_per_expert(problem: MoeProblem, ids: Tensor) -> Tensor:
    return torch.bincount(ids[ids >= 0], minlength=problem.experts)


def pytorchs(problem: MoeProblem, weights: Sequence[Tensor], all_ids: list[Tensor]) -> list[Launch]:
    inputs = [random(problem.slots, each.shape[-1]) for each in weights]

    def launch(offsets: Tensor) -> None:
        for rows, matrices in zip(inputs, weights, strict=True):
            torch._grouped_mm(rows, matrices.mT, offsets)

    return [partial(launch, rows_per_expert(problem, ids).cumsum(0).int()) for ids in all_ids]


def deepgemms(
    problem: MoeProblem, weights: Sequence[Tensor], all_ids: list[Tensor]
) -> list[Launch]:
    import deep_gemm

    deep_gemm.set_pdl(True)
    layouts = []
    for ids in all_ids:
        blocks = (rows_per_expert(problem, ids) + _DEEPGEMM_ROWS - 1) // _DEEPGEMM_ROWS
        layouts.append(torch.repeat_interleave(blocks * _DEEPGEMM_ROWS).int())
    most = max(map(len, layouts))
    buffers = [(random(most, each.shape[2]), random(most, each.shape[1])) for each in weights]

    def launch(expert_of_row: Tensor) -> None:
        rows = len(expert_of_row)
        for (a, c), b in zip(buffers, weights, strict=True):
            deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a[:rows], b, c[:rows], expert_of_row)

    return [partial(launch, layout) for layout in layouts]


def sides_for(problem: MoeProblem, dispatcher: Dispatcher) -> dict[str, list[Launch]]:
    operands = {x.name: random(*x.tensor.logical_shape) for x in problem.operands}
    operands["topk_weights"] = operands["topk_weights"].float()
    operands["x"] /= problem.hidden**0.5
    weights = [operands[name].view(problem.operand(name).tensor.shape) for name in ("w1", "w2")]
    if problem.layout.b_row_major:
        weights = [each.mT.contiguous() for each in weights]
    all_ids = routings(problem)
    ours = [partial(dispatcher.call, problem, **operands | {"topk_ids": ids}) for ids in all_ids]
    sides: dict[str, list[Launch]] = {"cktune": [*ours]}
    sides["PyTorch"] = pytorchs(problem, weights, all_ids)
    if importlib.util.find_spec("deep_gemm"):
        sides["DeepGEMM"] = deepgemms(problem, weights, all_ids)
    return sides


def microseconds(sides: dict[str, list[Launch]], stream: torch.cuda.Stream) -> dict[str, float]:
    """Each side's median time for a layer."""
    activations, count = random(8, 4096), len(sides["cktune"])
    graphs = {}
    for name, launches in (sides | {"spacer": [lambda: None] * count}).items():
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for launch in launches:  # Each may compile, allocate or repack.
                launch()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name], stream=stream):
            for launch in launches:
                activations.add_(1)
                launch()
    events: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in graphs}
    for number in range(_WARM_UP_ROUNDS + _ROUNDS):
        for name in graphs if number % 2 else reversed(graphs):
            start, stop = pair = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            start.record()
            graphs[name].replay()
            stop.record()
            events[name].append(pair)
    torch.cuda.synchronize()
    times = {
        name: statistics.median(start.elapsed_time(stop) for start, stop in own[_WARM_UP_ROUNDS:])
        for name, own in events.items()
    }
    return {name: 1e3 * (times[name] - times["spacer"]) / count for name in sides}


def main(ranking: Path, names: str = "") -> None:
    dispatcher, stream, ratios = Dispatcher.from_ranking(ranking), torch.cuda.Stream(), []
    for problem, entry in Ranking.load(ranking).entries.items():
        is_bf16_layer = isinstance(problem, MoeProblem) and problem.b_dtype is DataType.BF16
        if not (is_bf16_layer and entry.name.startswith(names)):
            continue
        assert isinstance(problem, MoeProblem)
        times = microseconds(sides_for(problem, dispatcher), stream)
        ratios.append(min(us for name, us in times.items() if name != "cktune") / times["cktune"])
        shown = ", ".join(f"{name} {us:.1f} us" for name, us in times.items())
        print(f"{entry.name}: {shown}; {ratios[-1]:.3f}x the faster peer", flush=True)
    if not ratios:
        raise typer.BadParameter(f"{ranking} has no bf16 expert layer of such a name.")
    print(f"Geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}")


if __name__ == "__main__":
    typer.run(main)
