"""A PyTorch profiler trace, as `export_chrome_trace` writes it.

The file is streamed, and only a few numbers are kept of each event that may multiply matrices.
The profiler records an operator and also those that it calls, so the events' times then decide
which of a nest is the one call.
"""

import re
from array import array
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.workloads.formats import aten, trace_events
from cktune.workloads.readings import Kind, Outcome, Skip, check_room
from cktune.workloads.source import Source

LARGEST_TRACE = 2_000_000_000
"""In bytes, after decompressing."""
LONGEST_EVENT = 4_000_000
DEEPEST_NESTING = 1000

_SIGNS = re.compile(r'\s*\{.*?"(traceEvents|deviceProperties)"\s*:\s*\[', re.DOTALL)
_PIECE = 8192  # The parser's memory grows with the square of the nesting in one piece.
_LONGEST_ARGUMENTS = 2000
_QUANTISED = "_scaled_mm", "_scaled_mm_v2", "_int_mm"


class _Call(NamedTuple):
    """What the events of one operator on equal arguments have in common."""

    operator: str | None
    """Its name in ATen, if it is one that is read."""
    text: str
    recorded: dict[str, Any]


class _OpenEvent(NamedTuple):
    event: int
    thread: int
    end: float
    counted: int | None
    """The read event that stands for this one and all inside it, which may be itself."""


def is_trace(head: str) -> bool:
    return bool(_SIGNS.match(head))


def read(source: Source) -> Iterator[tuple[int, str, Outcome]]:
    """Each call's place in the list of events, a description of it, and its readings."""
    events = _Events()
    for place, event in enumerate(_stream(source), start=1):
        events.add(place, event)
    outcomes = [_outcome(call, is_cpu=not events.has_gpu) for call in events.calls]
    for index, is_counted in enumerate(events.counted()):
        number = events.call_numbers[index]
        if is_counted and outcomes[number]:
            yield events.places[index], events.calls[number].text, outcomes[number]


class _Events:
    """The events that may multiply matrices, as columns."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.call_numbers, self.places = array("I"), array("I")
        self.has_gpu = False
        self._threads, self._starts, self._durations = array("I"), array("d"), array("d")
        self._call_number_of: dict[str, int] = {}
        self._thread_number_of: dict[str, int] = {}

    def add(self, place: int, event: Any) -> None:
        if not isinstance(event, dict):
            raise InputError(f"event {place} is not a JSON object.")
        category, name = event.get("cat"), event.get("name")
        if category == "kernel":
            self.has_gpu = True
        if category != "cpu_op" or not isinstance(name, str) or not _may_multiply(name[:200]):
            return
        try:
            start, duration = float(event["ts"]), float(event["dur"])
            details = dict(event.get("args", {}))
        except (ArithmeticError, KeyError, TypeError, ValueError):
            raise InputError(f"event {place} has no usable ts, dur or args.") from None
        thread = f"{event.get('pid')} {event.get('tid')}"[:100]
        if thread not in self._thread_number_of:
            check_room(self._thread_number_of, "threads")
            self._thread_number_of[thread] = len(self._thread_number_of)
        self._threads.append(self._thread_number_of[thread])
        self._starts.append(start)
        self._durations.append(duration)
        self.call_numbers.append(self._call_number(name[:200], details))
        self.places.append(place)

    def _call_number(self, name: str, details: dict[str, Any]) -> int:
        namespace, _, operator = name.partition("::")
        is_read = namespace == "aten" and aten.is_read(operator)
        keys = trace_events.RECORDED_KEYS if is_read else ()
        recorded = {key: details[key] for key in keys if key in details}
        text = " ".join([name, *map(str, recorded.values())])
        if len(text) > _LONGEST_ARGUMENTS:
            raise InputError(f"a call of {name} has more arguments than that operator takes.")
        if text not in self._call_number_of:
            check_room(self.calls, "calls")
            self._call_number_of[text] = len(self.calls)
            self.calls.append(_Call(operator if is_read else None, text, recorded))
        return self._call_number_of[text]

    def counted(self) -> bytearray:
        """For each event, whether it is the one that stands for its nest.

        That is the outermost operator that is read, such as `addmm` inside `linear`, or `bmm`
        around its loop of `addmm_`. A nest with none is named by its innermost operator.
        """
        import numpy as np

        is_counted = bytearray(len(self.places))
        keys = np.negative(self._durations), np.asarray(self._starts), np.asarray(self._threads)
        order = np.lexsort(keys)  # By thread, then by start, and of equal starts the longer first.
        nest: list[_OpenEvent] = []
        for event in map(int, order):
            thread = self._threads[event]
            start, duration = self._starts[event], self._durations[event]
            middle = start + duration / 2  # Times are rounded, so an event's ends may stick out.
            while nest and (nest[-1].thread != thread or nest[-1].end <= middle):
                nest.pop()
            counted, operator = nest[-1].counted if nest else None, self._operator(event)
            if counted is None or _takes_over(operator, self._operator(counted)):
                if nest:
                    is_counted[nest[-1].event if counted is None else counted] = False
                is_counted[event] = True
                counted = event if operator else None
            nest.append(_OpenEvent(event, thread, start + duration, counted))
        return is_counted

    def _operator(self, event: int) -> str | None:
        return self.calls[self.call_numbers[event]].operator


def _takes_over(inner: str | None, outer: str | None) -> bool:
    """Whether the outer operator only handed its work on, with other arguments.

    Autocast and sharded tensors call the same operator again, and quantised tensors an 8-bit one.
    """
    return inner == outer or inner in _QUANTISED


@lru_cache(4096)
def _may_multiply(name: str) -> bool:
    """Of the other names in this category, most are those of autograd's nodes."""
    namespace, _, operator = name.partition("::")
    if not operator:
        return name.startswith("triton_tem_")  # Inductor's own GEMM and attention kernels.
    return namespace != "autograd" and (aten.is_read(operator) or aten.may_hide_products(operator))


def _outcome(call: _Call, is_cpu: bool) -> Outcome:
    if call.operator is None:
        return Skip(Kind.UNSUPPORTED, f"{call.text}: {aten.HIDDEN_PRODUCT}")
    try:
        return trace_events.read(call.operator, call.recorded, is_cpu)
    except InputError as error:
        return Skip.of(error)


class _BoundedFile:
    """What the parser reads from. It stops an event that would exhaust the memory."""

    def __init__(self, source: Source) -> None:
        self._pieces = source.pieces(_PIECE, LARGEST_TRACE, "a trace")
        self._unfinished: list[str] = []
        self._depth = 0

    def finish_event(self) -> None:
        self._unfinished.clear()
        self._depth = 0

    def read(self, size: int) -> bytes:
        if not size:  # The parser asks for nothing, to learn that this file gives bytes.
            return b""
        if self._unfinished:
            last = self._unfinished[-1]
            self._depth += sum(map(last.count, "[{")) - sum(map(last.count, "]}"))
        if self._depth > DEEPEST_NESTING:
            raise InputError("it is nested too deeply to be a trace.")
        if len(self._unfinished) * _PIECE > LONGEST_EVENT:
            raise InputError(f"an event has over {LONGEST_EVENT:,} characters, which is the limit.")
        self._unfinished.append(next(self._pieces, ""))
        return self._unfinished[-1].encode()


def _stream(source: Source) -> Iterator[Any]:
    import ijson

    file = _BoundedFile(source)
    try:
        for event in ijson.items(file, "traceEvents.item"):
            file.finish_event()
            yield event
    except (ijson.JSONError, UnicodeError, ArithmeticError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"it is not valid JSON ({cause}). Is the trace cut short?") from None
