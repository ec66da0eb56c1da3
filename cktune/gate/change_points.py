"""Finding where a noisy series changes its level. It sees only numbers: logarithms of times."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import NormalDist, median_low
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Values = NDArray[np.float64]

_MAD_TO_DEVIATION = 1.4826
_OUTLIER_DEVIATIONS = 3.0
_SPIKE_WINDOW = 5
_WEIGHT_OF_TYPICAL_NOISE = 2
# In units of the noise's variance: what each step adds to a fit's cost, and a straight line.
_STEP_COST, _LINE_COST = 8.0, 10.0
_FEWEST_FOR_A_LINE = 5


class Fit(NamedTuple):
    levels: Values
    """The series without its noise."""
    steps: list[int]
    """The first index of each new level. A gradual change has none."""


def noise_of(stretches: Sequence[Values], typical: float) -> float:
    """The standard deviation of one value, from the differences between neighbours.

    Steps and spikes are left out. A few values prove little, so it then stays near `typical`.
    """
    differences = np.concatenate([np.diff(values) for values in stretches]) / math.sqrt(2)
    if not len(differences):
        return typical
    # The mean of two middle values would let a step among three runs pass for noise.
    deviations = np.abs(differences - median_low(differences))
    rough = _with_typical(_MAD_TO_DEVIATION * median_low(deviations), len(deviations), typical)
    ordinary = deviations[deviations <= _OUTLIER_DEVIATIONS * rough]
    return _with_typical(math.sqrt(np.mean(ordinary**2)), len(ordinary), typical)


def _with_typical(deviation: float, count: int, typical: float) -> float:
    squares = count * deviation**2 + _WEIGHT_OF_TYPICAL_NOISE * typical**2
    return math.sqrt(squares / (count + _WEIGHT_OF_TYPICAL_NOISE))


def without_spikes(values: Values, noise: float) -> Values:
    """A Hampel filter: a value far from the median of its neighbours is replaced by that."""
    if len(values) < _SPIKE_WINDOW:
        return values.copy()
    medians = pd.Series(values).rolling(_SPIKE_WINDOW, center=True, min_periods=1).median()
    typical = medians.to_numpy()
    return np.where(np.abs(values - typical) > _OUTLIER_DEVIATIONS * noise, typical, values)


def fit(values: Values, noise: float, risk: float, places: Sequence[int] | None = None) -> Fit:
    """Levels with steps between them, or a straight line where that explains the change better.

    `risk` is the chance of a false step at any one place. Steps may lie only at `places`.
    """
    allowed = np.arange(1, len(values)) if places is None else np.array(places, dtype=int)
    steps = _steps(values / noise, allowed, NormalDist().inv_cdf(1 - risk / 2))
    parts = np.split(values, steps)
    stairs = np.concatenate([np.full(len(part), part.mean()) for part in parts])
    if steps and len(allowed) >= _FEWEST_FOR_A_LINE:
        runs = np.arange(len(values))
        line = np.polyval(np.polyfit(runs, values, 1), runs).astype(np.float64)
        line_cost = np.sum(((values - line) / noise) ** 2) + _LINE_COST
        if line_cost < np.sum(((values - stairs) / noise) ** 2) + _STEP_COST * len(steps):
            return Fit(line, [])
    return Fit(stairs, steps)


def _steps(values: Values, allowed: NDArray[np.int_], least_score: float) -> list[int]:
    """Binary segmentation. Each step is then placed again between its neighbours, or dropped."""

    def best_split(start: int, end: int) -> int | None:
        places = allowed[(allowed > start) & (allowed < end)]
        if not len(places):
            return None
        sums, before, after = np.cumsum(values[start:end]), places - start, end - places
        change = (sums[-1] - sums[before - 1]) / after - sums[before - 1] / before
        scores = np.abs(change) / np.sqrt(1 / before + 1 / after)
        return int(places[scores.argmax()]) if scores.max() > least_score else None

    found, pending = [], [(0, len(values))]
    while pending:
        start, end = pending.pop()
        if split := best_split(start, end):
            found.append(split)
            pending += [(start, split), (split, end)]
    kept = [0]
    for _, following in pairwise([*sorted(found), len(values)]):
        if split := best_split(kept[-1], following):
            kept.append(split)
    return kept[1:]
