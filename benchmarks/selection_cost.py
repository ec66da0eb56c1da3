"""What choosing a kernel costs the host, with the shipped H100 ranking. It needs no GPU.

Usage: python -m benchmarks.selection_cost
"""

import random
import statistics
import time

from cktune import Dispatcher, Kernel, Problem, Registry, fp16_rcr


def microseconds(dispatcher: Dispatcher, problems: list[Problem]) -> list[float]:
    times = []
    for problem in problems:
        start = time.perf_counter()
        dispatcher.select_kernel(problem)
        times.append(1e6 * (time.perf_counter() - start))
    return times


def main() -> None:
    # A kernel of another type tells the dispatcher its architecture, and is never chosen.
    Registry.default().register_kernel(Kernel(fp16_rcr(128, 128, 64, "sm90")))
    dispatcher, pick = Dispatcher(), random.Random(0).randint
    shapes = {
        (pick(1, 1 << pick(1, 13)), 64 * pick(4, 256), 64 * pick(4, 256)) for _ in range(2000)
    }
    for label, excess in (("A new shape", 0), ("A repeated shape", 0), ("A new, odd K", 1)):
        problems = [Problem(m, n, k + excess, "bf16") for m, n, k in shapes]
        first, *times = microseconds(dispatcher, problems)
        slow = statistics.quantiles(times, n=100)[-1]
        print(
            f"{label}: {statistics.median(times):.1f} us, 99% in {slow:.1f}, the first {first:,.0f}"
        )
    assert dispatcher.explain(Problem(*shapes.pop(), "bf16")).source == "model"


if __name__ == "__main__":
    main()
