"""When to stop sampling a ratio, and what it then shows. It sees only numbers."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from cktune.gate.verdicts import Interval, Verdict
from cktune.model.statistics import median_interval

RISK = 0.05
"""The chance that any interval of a whole check misses its true ratio."""

_FIRST_ROUNDS = 16
_DOUBLINGS = 7


class Evidence(NamedTuple):
    verdict: Verdict
    ratio: float
    interval: Interval | None
    rounds: int


def gather(
    rounds: Callable[[int], list[float]], affordable: float, threshold: float, problems: int
) -> Evidence:
    """Doubles the sample until it is decisive, or has passed the `affordable` number of rounds.

    Each doubling of each problem is another chance to be misled, so they share the risk.
    """
    ratios, risk = rounds(_FIRST_ROUNDS), RISK / problems / (_DOUBLINGS + 1)
    while True:
        interval = median_interval(ratios, risk)
        verdict = Verdict.of_interval(interval, threshold)
        spent = interval and len(ratios) >= min(affordable, _FIRST_ROUNDS << _DOUBLINGS)
        if verdict is not Verdict.UNSURE or spent:
            break
        ratios += rounds(len(ratios))
    ratio = statistics.median(ratios)
    # Noise must not excuse a slowdown that is certain, and probably far past the threshold.
    if interval and interval[0] > 1 and ratio > 1 + 2 * threshold:
        verdict = Verdict.SLOWER
    return Evidence(verdict, ratio, interval, len(ratios))
