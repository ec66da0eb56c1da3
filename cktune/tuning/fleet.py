"""Spreading a schedule over devices. A problem stays on one, and a lost one costs only that."""

import queue
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

from cktune.errors import DeviceError, NotComparableError
from cktune.model.arch import DeviceModel
from cktune.model.problems import AnyProblem
from cktune.model.records import Record
from cktune.tuning.schedule import Schedule
from cktune.tuning.tuner import Job

_ATTEMPTS = 2  # A problem that ends one device may end them all.


class Member(Protocol):
    label: str
    hardware: frozenset[str]
    """Names the card or the cores that it runs on. Members that share any take turns."""

    def tune(self, job: Job) -> Record:
        """Raises DeviceError when the device is lost."""

    def close(self) -> None: ...


def alike(devices: dict[str, DeviceModel], wanted: DeviceModel | None) -> dict[str, DeviceModel]:
    """Those like the wanted one, or else of the commonest kind. Unlike devices are never mixed."""
    kind = wanted or Counter(devices.values()).most_common(1)[0][0]
    if kind not in devices.values():
        found = " and ".join(sorted(set(map(str, devices.values()))))
        raise NotComparableError(
            f"The ranking holds results from {kind}, and this is {found}. "
            "Name another file with -o."
        )
    for name, model in devices.items():
        if model != kind:
            warnings.warn(f"Leaving out {name}: it is {model}, and not {kind}.", stacklevel=1)
    return {name: model for name, model in devices.items() if model == kind}


def _able_to_start(idle: Sequence[Member], busy: Sequence[Member]) -> list[Member]:
    """Two jobs on the same hardware would spoil each other's times."""
    chosen: list[Member] = []
    for member in idle:
        if all(member.hardware.isdisjoint(other.hardware) for other in (*busy, *chosen)):
            chosen.append(member)
    return chosen


def tune_all(
    members: Sequence[Member], schedule: Schedule, started: Callable[[Job], None]
) -> Generator[tuple[Job, Record], None, None]:
    """Each record as it is finished. Jobs are dealt and results handed over in this thread."""
    results: queue.SimpleQueue[tuple[Member, Job, Record | BaseException]] = queue.SimpleQueue()
    idle = list(members)
    busy: list[Member] = []
    losses = Counter[AnyProblem]()

    def work(member: Member, job: Job) -> None:
        try:
            results.put((member, job, member.tune(job)))
        except BaseException as error:  # It is raised again in the calling thread.
            results.put((member, job, error))

    try:
        while True:
            available = _able_to_start(idle, busy)
            device_count = len(available) + len(busy)
            for member in available:
                if job := schedule.take(device_count):
                    started(job)
                    idle.remove(member)
                    busy.append(member)
                    threading.Thread(target=work, args=(member, job), daemon=True).start()
            if not busy:
                return
            member, job, result = results.get()
            busy.remove(member)
            if isinstance(result, Record):
                idle.insert(0, member)  # It keeps its turn, since it has its kernels loaded.
                schedule.learn(job, result)
                yield job, result
            elif isinstance(result, DeviceError) and (idle or busy):
                warnings.warn(f"Lost {member.label} on {job.item.name}: {result}", stacklevel=1)
                losses[job.item.problem] += 1
                if losses[job.item.problem] < _ATTEMPTS:
                    schedule.give_back(job)
            else:
                raise result
    finally:
        for member in members:
            member.close()
