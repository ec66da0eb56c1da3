"""Statistics of interleaved samples. They see only numbers."""

import math
from collections.abc import Sequence
from statistics import geometric_mean, median


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """A 95% interval of the median, from order statistics. It takes six values to have one."""
    ordered, count = sorted(values), len(values)
    rank, tail = 0, 0.0
    while (tail := tail + math.comb(count, rank) / 2**count) <= 0.025:
        rank += 1
    return (ordered[rank - 1], ordered[-rank]) if rank else None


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
