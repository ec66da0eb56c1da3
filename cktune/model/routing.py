"""Test data that sends rows to experts: top-k ids, and the offsets of a grouped GEMM.

NumPy is imported where it is used, since listing problems must not wait for it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

OTHER_RANK = -1
"""The id of an expert that another device holds."""

_MOST_ROUTINGS = 64
_DRAWING_BUDGET = 1 << 22  # Random numbers for all of a problem's routings: about 0.1 s.
_MOST_TRIES = 16


@dataclass(frozen=True)
class Router:
    """A random router. Each token picks `top_k` different experts.

    The expert that is r-th in popularity is picked in proportion to r^-skew, so 0 is uniform.
    There are `ranks` devices with `experts` each, and the ids are those that one of them sees.
    """

    tokens: int
    experts: int
    top_k: int = 1
    skew: float = 0.0
    ranks: int = 1

    @property
    def touched_experts(self) -> int:
        """How many of this device's experts get a token, on average."""
        return max(1, round(_expected_touched(self)))

    @property
    def routing_count(self) -> int:
        """How many routings the timed launches take in turn. Large ones differ least."""
        affordable = _DRAWING_BUDGET // (self.tokens * self.experts * self.ranks)
        return max(2, min(_MOST_ROUTINGS, affordable))

    @property
    def launches_per_lap(self) -> int:
        """How many launches of a sequence pass before one comes back to an expert."""
        return min(self.routing_count, self.experts // self.touched_experts)

    def draw(self, generator: Any) -> Any:
        """Ids of shape [tokens, top_k]. The popular experts are others in each draw."""
        import numpy as np

        everywhere = self.experts * self.ranks
        popularity = generator.permutation(_popularity(everywhere, self.skew))
        if self.top_k == 1:
            ids = generator.choice(everywhere, (self.tokens, 1), p=popularity)
        else:
            # The first k to arrive in a race of exponential clocks are a draw without replacement.
            arrivals = generator.standard_exponential((self.tokens, everywhere)) / popularity
            ids = np.argpartition(arrivals, self.top_k - 1, axis=1)[:, : self.top_k]
        return np.where(ids < self.experts, ids, OTHER_RANK)

    def draw_typical(self, generator: Any) -> Any:
        """A draw that touches the average number of experts, or as near to it as a few tries come.

        A sample may hold only two or three launches, and its time must still be the average's.
        """
        best, best_distance = None, math.inf
        for _ in range(min(_MOST_TRIES, self.routing_count // 2)):
            ids = self.draw(generator)
            distance = abs(len(_touched(ids)) - self.touched_experts)
            if distance < best_distance:
                best, best_distance = ids, distance
            if distance <= self.touched_experts // 100:
                break
        return best

    def draw_sequence(self, generator: Any, weight_copies: int = 1) -> Iterator[Any]:
        """Typical draws for launches in a row, which take the copies of the weights in turn.

        The experts are renumbered so that each launch gets those that have waited longest. Left to
        chance, some would still be in the cache, as they never are in a model of many layers.
        """
        import numpy as np

        queues = [generator.permutation(self.experts)] * weight_copies
        for launch in range(self.routing_count):
            ids, copy = self.draw_typical(generator), launch % weight_copies
            touched = _touched(ids)
            renumbered = np.full(self.experts + 1, OTHER_RANK)  # Its last entry serves id -1.
            renumbered[touched] = queues[copy][: len(touched)]
            queues[copy] = np.roll(queues[copy], -len(touched))
            yield renumbered[ids]

    def draw_extreme(self, generator: Any) -> Any:
        """Ids that no fair router gives, as far as the sizes have room for them.

        One expert gets half of the slots, a quarter of the experts get one each, another quarter
        get none, and a tenth of the slots are another rank's. A token may name an expert twice.
        """
        import numpy as np

        slots, experts = self.tokens * self.top_k, generator.permutation(self.experts)
        quarter = (self.experts + 1) // 4
        single, others = experts[:quarter], experts[2 * quarter :]
        skipped = np.full(0 if slots < 4 else max(1, slots // 10), OTHER_RANK)
        overloaded = np.full((slots + 1) // 2, others[0])
        rest = generator.choice(others, slots)
        ids = np.concatenate([overloaded, skipped, single, rest])[:slots]
        return generator.permutation(ids).reshape(self.tokens, self.top_k)


@dataclass(frozen=True)
class RoutingFill(ABC):
    """The fill of the operand that decides which weights a launch reads.

    The verifier's two passes get an extreme routing and a typical one. Each timed launch gets
    the next of a sequence.
    """

    router: Router

    @abstractmethod
    def encode(self, ids: Any) -> Any:
        """The operand's elements, from one of the router's draws."""

    @abstractmethod
    def why_invalid(self, name: str, values: Any) -> str | None:
        """What is wrong with a caller's elements."""


class ExpertIds(RoutingFill):
    def encode(self, ids: Any) -> Any:
        return ids

    def why_invalid(self, name: str, values: Any) -> str | None:
        experts = self.router.experts
        # With experts on other ranks, transformers marks them with the number of local ones.
        largest = experts if self.router.ranks > 1 else experts - 1
        (wrong,) = ((values < OTHER_RANK) | (values > largest)).nonzero()
        if len(wrong) == 0:
            return None
        token, choice = divmod(int(wrong[0]), self.router.top_k)
        return (
            f"{name}[{token}, {choice}] is {values[wrong[0]]}, but an id is from 0 to "
            f"{experts - 1}, or {OTHER_RANK} for another rank's expert. "
            f"Kernels skip the {len(wrong):,} of {len(values):,} that are out of range"
        )


class GroupOffsets(RoutingFill):
    """Where each group's rows end. The rows of other ranks come last, and are in no group."""

    def encode(self, ids: Any) -> Any:
        import numpy as np

        return np.bincount(ids[ids != OTHER_RANK], minlength=self.router.experts).cumsum()

    def why_invalid(self, name: str, values: Any) -> str | None:
        start, rows = 0, self.router.tokens
        for group, end in enumerate(values.tolist()):
            if end < start:
                return f"{name}[{group}] is {end}, but offsets must not fall, here below {start}"
            if end > rows:
                return f"{name}[{group}] is {end}, but there are only {rows} rows to divide"
            start = end
        return None


def _touched(ids: Any) -> Any:
    import numpy as np

    return np.flatnonzero(np.bincount(ids[ids != OTHER_RANK]))


def _popularity(experts: int, skew: float) -> list[float]:
    shares = [place**-skew for place in range(1, experts + 1)]
    total = sum(shares)
    return [share / total for share in shares]


@lru_cache(1024)
def _expected_touched(router: Router) -> float:
    everywhere = router.experts * router.ranks
    if router.skew == 0 or router.top_k >= everywhere:
        chance = min(1.0, router.top_k / everywhere)
        return router.experts * (1 - (1 - chance) ** router.tokens)
    chances = _chances_of_a_pick(_popularity(everywhere, router.skew), router.top_k)
    return sum(1 - (1 - chance) ** router.tokens for chance in chances) / router.ranks


def _chances_of_a_pick(popularity: list[float], top_k: int) -> list[float]:
    """Each expert's chance of being among one token's, by Rosén's approximation.

    That is its chance to have arrived, in the race of `Router.draw`, by the time at which `top_k`
    are expected to have. Newton's method finds the time.
    """
    if top_k == 1:
        return popularity
    time = 0.0
    while True:
        waiting = [math.exp(-time * share) for share in popularity]
        missing = top_k - (len(popularity) - sum(waiting))
        if missing < 1e-3:
            return [1 - chance for chance in waiting]
        time += missing / sum(map(math.prod, zip(popularity, waiting, strict=True)))
