"""What `Dispatcher.launch` costs the host, on PyTorch tensors that change with every call.

Usage: python benchmarks/launch_overhead.py
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from cktune import Dispatcher, Problem, validate_result

CALLS = 256  # Few enough that the driver's queue never fills, which would time the GPU instead.
REPEATS = 41


def microseconds_per_call(
    call: Callable[..., object], arguments: list[tuple[Any, ...]]
) -> list[float]:
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for one in arguments:
            call(*one)
        times.append((time.perf_counter() - start) / len(arguments) * 1e6)
    return times[1:]


def main() -> None:
    problem, dispatcher = Problem(16, 512, 256, "bf16"), Dispatcher(device="cuda")
    dispatcher.prepare([problem])

    def tensor(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    sets = [(tensor(16, 256), tensor(512, 256).T, tensor(16, 512)) for _ in range(CALLS)]
    ours = microseconds_per_call(dispatcher.launch, [(*one, problem) for one in sets])
    for a, b, c in sets:
        if not (
            verdict := validate_result(
                c.double().cpu(), (a.double() @ b.double()).cpu(), rtol=2**-8
            )
        ):
            raise SystemExit(str(verdict))
    theirs = microseconds_per_call(lambda a, b, c: torch.mm(a, b, out=c), sets)
    print(f"{torch.cuda.get_device_name()}: all {CALLS} products are right")
    for name, times in (("Dispatcher.launch", ours), ("torch.mm", theirs)):
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(f"{name}: {statistics.median(times):.1f} us a call ({spread})")


if __name__ == "__main__":
    main()
