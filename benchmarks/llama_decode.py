"""One decode step of Llama-3-8B-shaped layers, with and without `cktune.torch.patch`.

Usage: python -m benchmarks.llama_decode results/h100/tuned.json

Both sides run the same code on the same weights and caches, on a GPU as CUDA graphs. For other
sizes, `--capture shapes.csv` writes the workload to tune. The exit code is 1 if the outputs are
wrong, or if no call took one of cktune's kernels.
"""

import copy
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn
from torch.nn import functional

import cktune
import cktune.torch
from cktune.model.statistics import median_interval
from cktune.torch.comparing import as_graph

ROPE_BASE = 500_000
# Rounding errors grow from layer to layer, so no fixed bound suits every depth. The patched model
# is held to the distance that PyTorch's own keeps from the same step in fp64.
ERROR_ALLOWANCE = 1.5


@dataclass(frozen=True)
class Sizes:
    batch: int
    context: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int

    @property
    def head(self) -> int:
        return self.hidden // self.heads


class Layer(nn.Module):  # type: ignore[misc]
    """The new token is the last of the context, so every step attends to the whole cache."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, hidden = sizes, sizes.hidden
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden, 1e-5), nn.RMSNorm(hidden, 1e-5)
        self.qkv = nn.Linear(hidden, (sizes.heads + 2 * sizes.kv_heads) * sizes.head, bias=False)
        self.out = nn.Linear(hidden, hidden, bias=False)
        self.gate_and_up = nn.Linear(hidden, 2 * sizes.intermediate, bias=False)
        self.down = nn.Linear(sizes.intermediate, hidden, bias=False)
        for projection in (self.qkv, self.out, self.gate_and_up, self.down):
            # Each branch is then about as large as the residual, which cannot hide a wrong one.
            nn.init.normal_(projection.weight, std=projection.in_features**-0.5)
        cache = sizes.batch, sizes.kv_heads, sizes.context, sizes.head
        self.keys, self.values = nn.Buffer(torch.randn(cache)), nn.Buffer(torch.randn(cache))
        angles = (sizes.context - 1) * ROPE_BASE ** (-torch.arange(0, sizes.head, 2) / sizes.head)
        self.cosines = nn.Buffer(torch.cat([angles.cos(), angles.cos()]))
        self.sines = nn.Buffer(torch.cat([-angles.sin(), angles.sin()]))

    def forward(self, x: Tensor) -> Tensor:
        sizes = self.sizes
        heads = self.qkv(self.attention_norm(x)).view(sizes.batch, -1, 1, sizes.head)
        unturned, value = heads.split([sizes.heads + sizes.kv_heads, sizes.kv_heads], 1)
        swapped = torch.cat(unturned.chunk(2, -1)[::-1], -1)
        turned = torch.addcmul(unturned * self.cosines, swapped, self.sines)
        query, key = turned.split([sizes.heads, sizes.kv_heads], 1)
        self.keys[:, :, -1:], self.values[:, :, -1:] = key, value
        # The heads that share a key attend as one short sequence, so the cache is read once.
        grouped = query.view(sizes.batch, sizes.kv_heads, -1, sizes.head)
        attended = functional.scaled_dot_product_attention(grouped, self.keys, self.values)
        x = x + self.out(attended.reshape(x.shape))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


def sharing_tensors(model: nn.Module) -> Any:
    return copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})


def in_fp64(model: nn.Sequential, x: Tensor) -> Tensor:
    for layer in model:  # One at a time, to fit in memory.
        x = copy.deepcopy(layer).double()(x.double())
    return x


def replayable(model: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
    run = partial(model, x)
    return as_graph(run) if x.is_cuda else run


def milliseconds(step: Callable[[], Tensor], count: int) -> float:
    """By the host's clock, up to the moment when the last output can be read."""
    step().flatten()[0].item()
    start = time.perf_counter()
    for _ in range(count):
        output = step()
    output.flatten()[0].item()
    return (time.perf_counter() - start) / count * 1e3


def check(plain: Tensor, patched: Tensor, exact: Tensor) -> bool:
    def distance(one: Tensor, other: Tensor) -> float:
        return float((one.double() - other.double()).norm() / exact.norm())

    theirs, ours = distance(plain, exact), distance(patched, exact)
    is_right = ours <= max(ERROR_ALLOWANCE * theirs, 8 * torch.finfo(torch.float32).eps)
    print(
        f"Relative RMS error against fp64: unpatched {theirs:.3g}, patched {ours:.3g} "
        f"({'within' if is_right else 'OUT OF'} tolerance). "
        f"They differ by {distance(plain, patched):.3g}."
    )
    return is_right


def race(
    plain: Callable[[], Tensor], patched: Callable[[], Tensor], rounds: int, steps: int
) -> None:
    """A round is ABBA or BAAB, which cancels a steady drift, and gives one ratio."""
    times: dict[Callable[[], Tensor], list[float]] = {plain: [], patched: []}
    for step in times:
        milliseconds(step, 10 * steps)  # For the clocks to settle.
    order = random.Random(0)
    for _ in range(rounds):
        first, second = order.sample(list(times), 2)
        a, b, c, d = (milliseconds(step, steps) for step in (first, second, second, first))
        times[first].append((a + d) / 2)
        times[second].append((b + c) / 2)
    ratios = [theirs / ours for theirs, ours in zip(times[plain], times[patched], strict=True)]
    interval = median_interval(ratios)
    assert interval
    print(
        f"A step: unpatched {statistics.median(times[plain]):.4f} ms, "
        f"patched {statistics.median(times[patched]):.4f} ms.\n"
        f"Speed-up: {statistics.median(ratios):.4f} "
        f"(95% interval {interval[0]:.4f} to {interval[1]:.4f}, {rounds} rounds)"
    )


def main(
    ranking: Annotated[Path | None, typer.Argument()] = None,
    capture: Annotated[Path | None, typer.Option(help="Write the workload, and stop.")] = None,
    device: str = "cuda",
    dtype: str = "bfloat16",
    compiled: Annotated[bool, typer.Option(help="Give both sides to torch.compile.")] = False,
    always: Annotated[bool, typer.Option(help="As for patch. --compiled implies it.")] = False,
    layers: int = 32,
    batch: int = 16,
    context: int = 1024,
    hidden: int = 4096,
    intermediate: int = 14336,
    heads: int = 32,
    kv_heads: int = 8,
    rounds: Annotated[int, typer.Option(min=6)] = 40,
    steps: Annotated[int, typer.Option(min=1, help="In each sample.")] = 10,
) -> None:
    if (ranking is None) == (capture is None):
        raise typer.BadParameter("Give either a ranking or --capture.")
    sizes = Sizes(batch, context, hidden, intermediate, heads, kv_heads)
    torch.manual_seed(0)
    with torch.device(device):
        plain = nn.Sequential(*(Layer(sizes).to(getattr(torch, dtype)) for _ in range(layers)))
        x = torch.randn(batch, 1, hidden).to(getattr(torch, dtype))
    plain.requires_grad_(False)
    if ranking is None:
        assert capture
        with cktune.capture() as workload:
            plain(x)
        workload.save(capture)
        return
    patched = cktune.torch.patch(sharing_tensors(plain), ranking, always=always or compiled)
    if compiled:
        for layer in (*plain, *patched):  # Layer by layer, so that each side compiles only once.
            layer.compile(fullgraph=True, dynamic=False)
    sides = [replayable(model, x) for model in (plain, patched)]
    where = torch.cuda.get_device_name() if x.is_cuda else device
    print(f"{where}, PyTorch {torch.__version__}: {layers} {dtype} layers, {compiled=}, {sizes}")
    race(sides[0], sides[1], rounds, steps)
    x.normal_()  # A graph that computed nothing would still hold the old input's answer.
    is_right = check(sides[0](), sides[1](), in_fp64(plain, x))
    print(*(calls := cktune.torch.calls(patched)), sep="\n")
    if not (is_right and any(row.kernel for row in calls)):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
