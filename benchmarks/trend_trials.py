"""How often `trend` finds a planted slowdown, and how often it reports one where there is none.

Usage: python -m benchmarks.trend_trials [SEEDS]

Each trial is a simulated history of 50 runs of one problem.
"""

import random
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial

from cktune.gate.history import Observation
from cktune.gate.trend import RISK, Trend, trend_of
from cktune.gate.verdicts import Verdict
from cktune.model.arch import DeviceModel
from cktune.model.records import METHOD
from cktune.ops.gemm.problem import Problem

RUNS, STEP = 50, 0.04
MACHINE_NOISE, SPIKE, SPIKE_CHANCE = 0.04, 1.15, 0.04
_HEAD = DeviceModel("H100", "sm90", 132), METHOD, Problem(64, 64, 64), "layer", "", None, None, "k"

Simulation = Callable[[Sequence[float], float, random.Random], list[Observation]]


def gate_checks(
    times: Sequence[float],
    noise: float,
    chance: random.Random,
    record_every: int = RUNS,
    change_every: int = 1,
    drift: float = MACHINE_NOISE,
) -> list[Observation]:
    """The code is new every so many runs, and wherever the time changes. Now and then the baseline
    becomes the code of the run before."""
    runs, baseline, baseline_us = [], "first", 100.0
    code, code_us = baseline, baseline_us
    for index, time in enumerate(times):
        if time != code_us or (index + 1) % change_every == 0:
            code, code_us = str(index), time
        machine = chance.lognormvariate(0, drift)
        measured = time * machine * chance.lognormvariate(0, noise)
        runs.append(Observation(*_HEAD, measured, True, baseline, baseline_us * machine, code))
        if (index + 1) % record_every == 0:
            baseline, baseline_us = code, time
    return runs


def plain_times(times: Sequence[float], noise: float, chance: random.Random) -> list[Observation]:
    """With no control, and with a busy machine in a few runs."""
    runs = []
    for time in times:
        spike = SPIKE if chance.random() < SPIKE_CHANCE else 1
        measured = time * spike * chance.lognormvariate(0, noise)
        runs.append(Observation(*_HEAD, measured, False, None, None))
    return runs


SIMULATIONS: dict[str, Simulation] = {
    "Gate checks, one baseline": gate_checks,
    "Gate checks, a new baseline after each": partial(gate_checks, record_every=1),
    "A new baseline after each, and a drift of 1%": partial(
        gate_checks, record_every=1, drift=0.01
    ),
    "A new baseline after each, and new code in one run in 20": partial(
        gate_checks, record_every=1, change_every=20
    ),
    "Plain times, with spikes": plain_times,
}


def _report(name: str, noise: float, seeds: int) -> None:
    alarms = found = exact = 0
    sums = []
    for seed in range(seeds):
        chance = random.Random(seed)

        def trend(times: Sequence[float], chance: random.Random = chance) -> Trend:
            return trend_of(SIMULATIONS[name](times, noise, chance), RISK / RUNS)

        flat = trend([100.0] * RUNS)
        alarms += bool(flat.steps) or flat.verdict in (Verdict.SLOWER, Verdict.FASTER)
        place = chance.randrange(5, RUNS - 5)
        steps = trend([100.0] * place + [100 * (1 + STEP)] * (RUNS - place)).steps
        found += any(abs(step.run - place) <= 2 and step.change > 0 for step in steps)
        exact += [step.run for step in steps] == [place]
        sums.append(trend([100 * 1.2 ** ((run + 1) / RUNS) for run in range(RUNS)]).change)
    print(
        f"{name}, noise {noise:.1%}: false alarms {alarms / seeds:.1%}; the step found within two "
        f"runs {found / seeds:.1%}, and exactly {exact / seeds:.1%}; a creep of 20% reads as "
        f"{statistics.mean(sums):.1%} ± {statistics.stdev(sums):.1%}"
    )


if __name__ == "__main__":
    for name in SIMULATIONS:
        for noise in (0.005, 0.01, 0.02):
            _report(name, noise, int(sys.argv[1]) if sys.argv[1:] else 1000)
