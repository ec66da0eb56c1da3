"""Statistics of interleaved samples. They see only numbers."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import geometric_mean, median


def median_interval(values: Sequence[float], risk: float = 0.05) -> tuple[float, float] | None:
    """An interval that misses the true median with at most this chance, whatever the distribution.

    It comes from order statistics, so it takes six values to have one at 95%.
    """
    ordered, rank = sorted(values), _outermost_rank(len(values), risk)
    return (ordered[rank - 1], ordered[-rank]) if rank else None


@cache
def _outermost_rank(count: int, risk: float) -> int:
    rank, tail = 0, 0.0
    while (tail := tail + math.comb(count, rank) / 2**count) <= risk / 2:
        rank += 1
    return rank


def paired_times(samples: Sequence[Sequence[float]]) -> list[float]:
    """Each contender's median time, without the drift that all shared from round to round.

    A GPU at its power limit steps its clock by a tenth or more. When that happens half-way
    through, plain medians of equal kernels land on different sides of the step.
    """
    levels = [geometric_mean(one_round) for one_round in zip(*samples, strict=True)]
    typical = median(levels)
    return [
        typical * median(t / level for t, level in zip(own, levels, strict=True)) for own in samples
    ]


def brief(time: float) -> float:
    """Five digits, which is more than any timer resolves."""
    return float(f"{time:.5g}")
