"""Screening a library's many kernels by their times alone, and searching on from the fastest."""

import math
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress

from cktune.measure.messages import Contender
from cktune.measure.supervisor import LoadError, Supervisor
from cktune.measure.worker import WorkerLostError
from cktune.model.records import Measurement
from cktune.providers.provider import Provider

SEARCH_SECONDS = 1.0
"""For one problem. Variants are timed until then, and listed kernels for as long as is allowed."""
_ALWAYS_TIMED = 32  # A library lists its best guesses first.
_MOST_EXPANDED = 6
_HOPELESS, _LONE_LAUNCH_US = 1.3, 20.0
_MOST_CRASHES = 3  # Each costs a new worker, which takes seconds to load the library again.


class BulkScreening:
    def __init__(self, supervisor: Supervisor, provider: Provider) -> None:
        self._supervisor, self._provider = supervisor, provider
        self._tried: set[str] = set()
        self._times_us: dict[str, float] = {}
        self._timed: dict[str, Contender] = {}
        self.failures: list[tuple[Contender, Measurement]] = []
        self.left_listed_untimed = False

    def run(self, listed: Sequence[Contender], seconds: float) -> list[Contender]:
        """Those that ran, the fastest first. None of them has been verified."""
        began = time.monotonic()
        deadline = began + min(seconds, SEARCH_SECONDS)
        for place, contender in enumerate(listed):
            if place >= _ALWAYS_TIMED and time.monotonic() > began + seconds:
                self.left_listed_untimed = True
                break
            self._time(contender)
        expanded: set[str] = set()
        while len(expanded) < _MOST_EXPANDED and self._may_go_on(deadline):
            start = next((name for name in self._fastest_first() if name not in expanded), None)
            if start is None:
                break
            expanded.add(start)
            with suppress(WorkerLostError):
                for contender in self._supervisor.variants(self._provider, start):
                    if self._may_go_on(deadline):
                        self._time(contender)
        self._supervisor.replace_damaged_test_data()
        return [self._timed[name] for name in self._fastest_first()]

    def _may_go_on(self, deadline: float) -> bool:
        return time.monotonic() < deadline and len(self.failures) < _MOST_CRASHES

    def _fastest_first(self) -> list[str]:
        return sorted(self._times_us, key=self._times_us.__getitem__)

    def _time(self, contender: Contender) -> None:
        if contender.id in self._tried:
            return
        self._tried.add(contender.id)
        # The very fastest may only be wrong, so it does not set the bar.
        fastest = sorted(self._times_us.values())[:3]
        hopeless_us = _HOPELESS * fastest[-1] + _LONE_LAUNCH_US if fastest else math.inf
        try:
            timings = self._supervisor.screen(contender, hopeless_us)
        except LoadError:
            return
        except WorkerLostError as loss:
            # An earlier kernel that ran unverified may be to blame.
            failure = Measurement(contender.id, loss.status, str(loss), excused=True)
            self.failures.append((contender, failure))
            return
        self._supervisor.remove_candidate(contender)
        self._times_us[contender.id] = statistics.median(timings.times_us)
        self._timed[contender.id] = contender
