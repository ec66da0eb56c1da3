"""What a ranking's entries say about problems that are near them, but were not tuned."""

import math
from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt

from cktune.errors import InputError
from cktune.kernels.families import space_of
from cktune.kernels.key import KernelKey
from cktune.model.problem_base import Variant
from cktune.model.problems import AnyProblem
from cktune.model.records import IMPORTED, TILE_ENGINE
from cktune.model.types import DataType
from cktune.providers.registry import origin_of

if TYPE_CHECKING:
    from cktune.dispatch.ranking_entry import RankingEntry

ASSUMED_LIBRARY_RATIO = 2.0
"""Where the library was not timed, it goes ahead only of kernels that are this much too slow."""

_RATIO_OF_A_TIE = 0.99
"""The library leads an entry unless it was clearly beaten, and leads the sizes around it too."""
_NEIGHBOURS = 3
_FARTHEST = 3.0
"""In doublings of M. A doubling of N, K or the batch counts twice, since it is another layer."""
_VECTOR_BYTES = 16


class TunedSize(NamedTuple):
    m: int
    winner: str


class _Ratios(NamedTuple):
    positions: npt.NDArray[np.float64]
    """A row for each entry."""
    log_ratios: npt.NDArray[np.float64]


class NearbyEntries:
    """An index of one ranking's entries. Each part is built at its first use."""

    def __init__(self, entries: Iterable["RankingEntry"], arch: str) -> None:
        self._arch = arch
        self._entries = [(e.problem, e) for e in entries if e.problem.interpolation_key]

    def winners(self, variant: Variant) -> tuple[str, ...]:
        """The ids of cktune's best kernel on each entry with these types and this layout."""
        return self._winners_by_variant.get(variant, ())

    def tuned_sizes(self, problem: AnyProblem) -> list[TunedSize]:
        """The values of M at which the problem's layer was tuned, in rising order."""
        return self._sizes_by_layer.get(layer_of(problem), [])

    def library_ratio(self, problem: AnyProblem) -> float | None:
        """The vendor library's expected time over a tuned kernel's. None if no entry is near.

        It is the geometric mean over the nearest entries, weighted by inverse squared distance.
        """
        if not (known := self._ratios.get(_kind_of(problem))):
            return None
        squared_distances = np.sum((known.positions - _position_of(problem)) ** 2, axis=1)
        nearest = np.argsort(squared_distances, kind="stable")[:_NEIGHBOURS]
        nearest = nearest[squared_distances[nearest] <= _FARTHEST**2]
        if not nearest.size:
            return None
        weights = 1 / np.maximum(squared_distances[nearest], 1e-9)
        return math.exp(np.average(known.log_ratios[nearest], weights=weights))

    @cached_property
    def _winners(self) -> list[tuple[AnyProblem, str]]:
        """A user's kernel is left out, since it is verified only on the problems that it ran."""
        found = []
        for problem, entry in self._entries:
            if winner := next(filter(self._is_cktunes, entry.times_us), None):
                found.append((problem, winner))
        return sorted(found, key=lambda pair: (rows_of(pair[0]), str(pair[0])))

    @cached_property
    def _winners_by_variant(self) -> dict[Variant, tuple[str, ...]]:
        names: dict[Variant, set[str]] = {}
        for problem, winner in self._winners:
            names.setdefault(problem.variant, set()).add(winner)
        return {variant: tuple(sorted(each)) for variant, each in names.items()}

    @cached_property
    def _sizes_by_layer(self) -> dict[Hashable, list[TunedSize]]:
        sizes: dict[Hashable, list[TunedSize]] = {}
        for problem, winner in self._winners:
            sizes.setdefault(layer_of(problem), []).append(TunedSize(rows_of(problem), winner))
        return sizes

    @cached_property
    def _ratios(self) -> dict[Hashable, _Ratios]:
        positions: dict[Hashable, list[list[float]]] = {}
        log_ratios: dict[Hashable, list[float]] = {}
        for problem, entry in self._entries:
            if problem.is_valid():
                kind = _kind_of(problem)
                positions.setdefault(kind, []).append(_position_of(problem))
                log_ratios.setdefault(kind, []).append(math.log(_measured_ratio(entry)))
        return {
            kind: _Ratios(np.array(positions[kind]), np.array(log_ratios[kind]))
            for kind in positions
        }

    def _is_cktunes(self, name: str) -> bool:
        try:
            key = KernelKey.parse(name, self._arch)
            return not space_of(key).violation(key)
        except InputError:
            return False


def layer_of(problem: AnyProblem) -> Hashable:
    """Equal for problems that differ only in M, scalars and strides, as one layer's calls do."""
    if (key := problem.interpolation_key) is None:
        return problem
    return problem.variant, key, *problem.sizes_by_load[1:]


def rows_of(problem: AnyProblem) -> int:
    """The size in which one layer's calls differ: M, or a grouped weight gradient's K."""
    return problem.sizes_by_load[0]


def winner_above(sizes: Iterable[TunedSize], m: int) -> str | None:
    """The winner at the least tuned size that has at least `m` rows."""
    return next((size.winner for size in sizes if size.m >= m), None)


def _measured_ratio(entry: "RankingEntry") -> float:
    library_us = entry.baseline_us
    if entry.method in (IMPORTED, TILE_ENGINE) or library_us is None:
        return ASSUMED_LIBRARY_RATIO
    kernel_us = next(iter(entry.without_libraries.values()), 0.0)
    ratio = library_us / kernel_us if library_us and kernel_us else ASSUMED_LIBRARY_RATIO
    # Another library's kernel is ranked for its own problem alone, so it does not count here.
    leaders = takewhile(lambda name: origin_of(name).is_library, entry.times_us)
    library_leads = any(origin_of(name).is_baseline for name in leaders)
    return min(ratio, _RATIO_OF_A_TIE) if library_leads else ratio


def _kind_of(problem: AnyProblem) -> Hashable:
    """Entries say something only about their own kind. fp16 and bf16 run equally fast.

    Libraries are several times slower on rows that are not aligned for vector loads.
    """
    variant = tuple(DataType.BF16 if each is DataType.FP16 else each for each in problem.variant)
    matrices = problem.product_matrices or ()
    is_aligned = all(each.ld * each.dtype.size % _VECTOR_BYTES == 0 for each in matrices)
    return variant, problem.interpolation_key, is_aligned


def _position_of(problem: AnyProblem) -> list[float]:
    m, *layer_sizes = problem.sizes_by_load
    return [math.log2(m), *(2 * math.log2(size) for size in layer_sizes)]
