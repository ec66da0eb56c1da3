"""Judging speed-ups over the vendor library by their 95% intervals."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import geometric_mean
from typing import NamedTuple

from cktune.wording import counted


class Result(StrEnum):
    WIN = "win"
    TIE = "tie"
    LOSS = "loss"


class Speedup(NamedTuple):
    """The vendor library's time over a kernel's, on one problem."""

    ratio: float
    interval: tuple[float, float] | None
    """From the rounds that the two shared. None where there are too few samples, or none."""

    @property
    def result(self) -> Result | None:
        """A win or a loss only where the whole interval is on one side of 1."""
        if self.interval is None:
            return None
        low, high = self.interval
        if low > 1:
            return Result.WIN
        return Result.LOSS if high < 1 else Result.TIE

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The interval, widened to hold the ratio, which comes from another estimator."""
        if self.interval is None:
            return None
        low, high = self.interval
        return min(low, self.ratio), max(high, self.ratio)


@dataclass(frozen=True)
class SpeedupSummary:
    """The speed-ups of several problems, each of which counts once."""

    speedups: Sequence[Speedup]

    @property
    def geomean(self) -> float | None:
        return geometric_mean([s.ratio for s in self.speedups]) if self.speedups else None

    @property
    def geomean_range(self) -> tuple[float, float] | None:
        """With every problem at the low end of its interval, and with every one at the high end."""
        bounds = [speedup.bounds for speedup in self.speedups if speedup.bounds]
        if not bounds or len(bounds) < len(self.speedups):
            return None
        lows, highs = zip(*bounds, strict=True)
        return geometric_mean(lows), geometric_mean(highs)

    def tally(self) -> str:
        """Such as "faster on 3, tied on 1 and slower on 0 of 4 problems"."""
        counts = Counter(speedup.result for speedup in self.speedups)
        text = (
            f"faster on {counts[Result.WIN]:,}, tied on {counts[Result.TIE]:,} and slower on "
            f"{counts[Result.LOSS]:,} of {counted(len(self.speedups), 'problem')}"
        )
        if counts[None]:
            text += f" ({counts[None]:,} have no interval to judge by)"
        return text
