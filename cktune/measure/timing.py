"""Timing launches: graph replays between events, over rotating operands."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from cktune.model.records import Clocks
from cktune.runtime.device import Device, Graph
from cktune.verify.guarded import OperandCopies
from cktune.verify.verifier import Subject

_SHORTEST_US = 1e-3  # A timer that reads zero has only run out of resolution.


class Arena:
    """Operand copies and a cursor, which carries on between samples so that none stays hot."""

    def __init__(self, operands: OperandCopies) -> None:
        self.operands = operands
        self._cursor = 0

    def take(self, launches: int) -> int:
        """Claims the next copies, and returns the first."""
        first = self._cursor
        self._cursor = (first + launches) % self.operands.copies
        return first

    def enqueue(self, subject: Subject, first: int, launches: int) -> None:
        for copy in range(first, first + launches):
            subject.launch(self.operands, copy % self.operands.copies)

    def restore(self, first: int, launches: int) -> None:
        if self.operands.old_c:
            self.operands.c.restore(self.operands.old_c, first, launches)


Sample = tuple[Subject, Arena, int]
"""Who runs, on which operands, for how many launches."""


def time_samples(
    device: Device, stream: int, samples: Sequence[Sample]
) -> tuple[list[float], Clocks | None]:
    """Microseconds per launch for each sample, and the clocks while the last ones ran.

    Every graph is built first, so that the device then runs without a pause for the host.
    """
    with ExitStack() as cleanup:
        graphs: dict[tuple[Subject, int, int], Graph] = {}
        steps = []
        for subject, arena, launches in samples:
            first = arena.take(launches)
            if (key := (subject, first, launches)) not in graphs:
                graphs[key] = device.capture(stream, partial(arena.enqueue, *key))
                cleanup.callback(graphs[key].destroy)
            events = cleanup.enter_context(device.event()), cleanup.enter_context(device.event())
            steps.append((graphs[key], arena, first, launches, events))
        for graph, arena, first, launches, (start, stop) in steps:
            device.record(start, stream)
            graph.launch(stream)
            device.record(stop, stream)
            arena.restore(first, launches)
        times, clocks = [], None
        for index, (*_, launches, events) in enumerate(steps):
            times.append(max(1e3 * device.elapsed_ms(*events) / launches, _SHORTEST_US))
            if index == len(steps) * 3 // 4 and len(steps) > 4:
                clocks = device.clocks()
        return times, clocks
