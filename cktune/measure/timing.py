"""Timing launches: graph replays between events, over rotating operands."""

import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from cktune.measure.spacer import Spacer
from cktune.model.arch import Clocks
from cktune.runtime.device import Device, Graph
from cktune.verify.guarded import OperandCopies
from cktune.verify.verifier import KernelUnderTest

_SHORTEST_US = 1e-3  # A timer that reads zero has only run out of resolution.
_SPACER_RUNS = 3


class RotatingOperands:
    """Operand copies and a cursor, which carries on between samples so that none stays hot."""

    def __init__(self, operands: OperandCopies, spacer: Spacer | None = None) -> None:
        self.operands, self._spacer = operands, spacer
        self._cursor = 0
        operands.add_routings()

    def take(self, launches: int) -> int:
        """Claims the next copies, and returns the first."""
        first = self._cursor
        self._cursor = (first + launches) % self.operands.copies
        return first

    def enqueue(
        self, kernel: KernelUnderTest, first: int, launches: int, first_routing: int = 0
    ) -> None:
        for launch in range(launches):
            if self._spacer:
                self._spacer.enqueue()
            copy = (first + launch) % self.operands.copies
            kernel.launch(self.operands, copy, first_routing + launch)

    def enqueue_to_check(self, kernel: KernelUnderTest, launches: int) -> None:
        """Leaves the reference's result in each of the first `launches` copies.

        A launch with another routing goes before each. Otherwise a kernel that read its sorted
        rows too early would find the last launch's, and they would be right.
        """
        others = self.operands.routing_count - 1
        for copy in range(launches):
            if others:
                kernel.launch(self.operands, copy, 1 + copy % others)
            kernel.launch(self.operands, copy)

    def restore(self, first: int, launches: int) -> None:
        self.operands.restore(first, launches)


Sample = tuple[KernelUnderTest, RotatingOperands, int]
"""A kernel, its operands, and the number of launches to time."""


def time_samples(
    device: Device, stream: int, samples: Sequence[Sample], spacer: Spacer | None = None
) -> tuple[list[float], Clocks | None]:
    """Microseconds per launch for each sample, and the clocks while the last ones ran.

    `spacer` is the one that `RotatingOperands` runs before each launch. Its own time is taken off.
    Every graph is built first, so that the device then runs without a pause for the host.
    """
    with ExitStack() as cleanup:

        def event_pair() -> tuple[Any, Any]:
            return cleanup.enter_context(device.event()), cleanup.enter_context(device.event())

        def replay(graph: Graph, events: tuple[Any, Any]) -> None:
            device.record(events[0], stream)
            graph.launch(stream)
            device.record(events[1], stream)

        graphs: dict[tuple[KernelUnderTest, int, int, int], Graph] = {}
        routings_used: Counter[KernelUnderTest | None] = Counter()
        steps = []
        for kernel, rotating, launches in samples:
            kernel.make_ready(rotating.operands)
            first = rotating.take(launches)
            # Each kernel's n-th sample has the same routings, so that a round compares like with
            # like. Where no spacer flushes the cache between samples, they must differ instead.
            user = kernel if spacer else None
            routing = routings_used[user] % rotating.operands.routing_count
            if launches < rotating.operands.routing_count:
                routings_used[user] += launches
            if (key := (kernel, first, launches, routing)) not in graphs:
                graphs[key] = device.capture(stream, partial(rotating.enqueue, *key))
                cleanup.callback(graphs[key].destroy)
            steps.append((graphs[key], rotating, first, launches, event_pair()))
        spacer_events = [event_pair() for _ in range(_SPACER_RUNS if spacer else 0)]

        if spacer:
            for events in spacer_events:
                replay(spacer.run_alone, events)
        for graph, rotating, first, launches, events in steps:
            if spacer:
                spacer.flush_cache()
            replay(graph, events)
            rotating.restore(first, launches)

        spacer_us = 0.0
        if spacer:
            run_ms = statistics.median(device.elapsed_ms(*events) for events in spacer_events)
            spacer_us = 1e3 * run_ms / spacer.RUN_LENGTH
        times, clocks = [], None
        for index, (*_, launches, events) in enumerate(steps):
            pair_us = 1e3 * device.elapsed_ms(*events) / launches
            times.append(max(pair_us - spacer_us, _SHORTEST_US))
            if index == len(steps) * 3 // 4 and len(steps) > 4:
                clocks = device.clocks()
        return times, clocks
