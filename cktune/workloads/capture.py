"""Recording a PyTorch program's GEMMs, convolutions and expert layers as a workload."""

import importlib.util
import os
import threading
import warnings
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cktune.errors import DeviceError, InputError
from cktune.files import replace_file
from cktune.model.problems import AnyProblem
from cktune.model.reading import Reading
from cktune.outputs import FileKind, check_outputs
from cktune.wording import counted
from cktune.workloads.problems import problem_of, workload_of
from cktune.workloads.readings import WorkloadCall
from cktune.workloads.saving import as_csv


class Capture:
    """What `capture` has seen so far."""

    def __init__(self) -> None:
        self._seen: Counter[Reading] = Counter()
        self._skipped: Counter[str] = Counter()
        self._lock = threading.Lock()  # Autograd has a thread for each GPU.

    @property
    def problems(self) -> dict[AnyProblem, int]:
        """The problems that cktune can run, and how often each was called."""
        skipped: Counter[str] = Counter()
        for reading, count in self._seen.items():
            if reason := reading.why_not_runnable():
                skipped[reason] += count
        for reason, count in skipped.items():
            warnings.warn(f"Skipping {counted(count, 'call')}: {reason}", stacklevel=2)
        return {item.problem: item.count for item in workload_of(self._calls())}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as cktune's CSV."""
        if not self._seen:
            raise InputError("No GEMM or convolution was captured, so there is nothing to save.")
        check_outputs([(Path(path), FileKind.WORKLOAD)])
        replace_file(Path(path), as_csv(self._calls()).encode())

    def restricted_to(self, problems: Container[AnyProblem]) -> "Capture":
        """A copy with only the calls of these problems."""
        restricted = Capture()
        for reading, count in self._seen.items():
            if not reading.why_not_runnable() and problem_of(reading) in problems:
                restricted._seen[reading] = count
        return restricted

    def _calls(self) -> list[WorkloadCall]:
        return [WorkloadCall(reading, count) for reading, count in self._seen.items()]

    def _record(self, readings: Sequence[Reading]) -> None:
        with self._lock:
            self._seen.update(readings)

    def _skip(self, what: str, reason: str) -> None:
        with self._lock:
            self._skipped[f"{what}: {reason}"] += 1


@contextmanager
def capture() -> Iterator[Capture]:
    """Records the problems that PyTorch runs inside, on any device, `meta` too."""
    if importlib.util.find_spec("torch") is None:
        raise DeviceError("capture() needs PyTorch. Install it with pip install torch.")
    from cktune.workloads.observer import observing

    with observing(captured := Capture()):
        yield captured
    for reason, count in captured._skipped.items():
        warnings.warn(f"Skipped {counted(count, 'call')} of {reason}", stacklevel=3)
