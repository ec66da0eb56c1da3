"""What a call of a linear layer costs the host, on a product too small to matter.

Usage: python -m benchmarks.torch_overhead [--device cuda]
"""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import typer

import cktune.torch
from cktune import Problem, Ranking
from cktune.runtime.discovery import open_device

CALLS = 256  # Few enough that the driver's queue never fills, which would time the GPU instead.
ROUNDS = 31
SIDE = 16


def main(device: str = "cpu") -> None:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    plain, patched, default = (torch.nn.Linear(SIDE, SIDE, False, device, dtype) for _ in range(3))
    patched.weight = default.weight = weight = plain.weight
    with warnings.catch_warnings(action="ignore"):  # That the ranking is empty.
        ranking = Ranking(open_device(device).model)
        problem = Problem(1, SIDE, SIDE, dtype)
        cktune.torch.patch(patched, ranking, problems=problem, always=True)
        cktune.torch.patch(default, ranking, problems=problem)
    x, other = (torch.randn(rows, SIDE, device=device, dtype=dtype) for rows in (1, 2))
    torch.testing.assert_close(patched(x), plain(x))

    @torch.library.custom_op("benchmark::linear", mutates_args=())  # type: ignore[untyped-decorator]
    def wrapped(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return cktune.torch.linear(x, weight)

    ways: dict[str, tuple[Callable[[], Any], bool]] = {
        "unpatched": (lambda: plain(x), False),
        "patched with always=True": (lambda: patched(x), False),
        "patched by default, which declines it": (lambda: default(x), False),
        "unpatched, another shape": (lambda: plain(other), False),
        "always=True, falling back on that": (lambda: patched(other), False),
        "unpatched, with autograd": (lambda: plain(x), True),
        "always=True, with autograd": (lambda: patched(x), True),
        "default, with autograd": (lambda: default(x), True),
        "unpatched, with the backward pass": (lambda: plain(x).backward(x), True),
        "always=True, with the backward pass": (lambda: patched(x).backward(x), True),
        "the function": (lambda: cktune.torch.linear(x, weight), False),
        "the operator, as compiled code calls it": (
            lambda: torch.ops.cktune.linear.default(x, weight),
            False,
        ),
        "the function inside a custom_op": (lambda: wrapped(x, weight), False),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, (call, records) in ways.items():
            if device != "cpu":
                torch.cuda.synchronize(device)
            with torch.set_grad_enabled(records):
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    print(ranking.device, *cktune.torch.calls(), sep="\n")
    for name, samples in times.items():
        low, middle, high = statistics.quantiles(samples[1:])
        print(f"{name}: {middle:.1f} us a call (quartiles {low:.1f} and {high:.1f})")


if __name__ == "__main__":
    typer.run(main)
