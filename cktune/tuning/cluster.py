"""Tuning on a Dask cluster that has a worker for each device. Only this process writes files."""

import contextlib
import secrets
import socket
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cktune.dispatch.heuristic import Model
from cktune.errors import CktuneError, DeviceError, InputError
from cktune.measure.messages import Options
from cktune.model.arch import DeviceModel
from cktune.model.records import Record
from cktune.runtime.discovery import open_device
from cktune.tuning.tuner import Job, Tuner
from cktune.version import __version__

_CONNECT_SECONDS, _WORKER_SECONDS, _IDLE_SECONDS = 10, 60, 30


@dataclass(frozen=True)
class Settings:
    device: str
    sets: tuple[str, ...]
    model: Model
    options: Options
    run: str = field(default_factory=lambda: secrets.token_hex(8))


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise DeviceError(
                'Dask is missing. In a clone of cktune, run pip install ".[cluster]".'
            ) from None
        try:
            self._client: Any = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except ValueError as error:
            raise InputError(f"{address!r} is not a scheduler's address: {error}") from None
        except OSError:
            raise DeviceError(f"No Dask scheduler answers at {address}.") from None

    def devices(self, spec: str) -> dict[str, DeviceModel]:
        """By worker. One that cannot tune is an error, since the job asked for its device."""
        try:
            self._client.wait_for_workers(1, timeout=_WORKER_SECONDS)
            answers = self._client.run(_identify, spec, on_error="return")
        except (OSError, TimeoutError):
            raise DeviceError("The Dask scheduler has no workers. Start `dask worker`.") from None
        for worker, answer in answers.items():
            if isinstance(answer, Exception):
                raise DeviceError(f"The worker {worker} cannot tune: {answer}")
            if answer[0] != __version__:
                raise DeviceError(f"The worker {worker} has cktune {answer[0]}, not {__version__}.")
        cards = Counter(answer[2] for answer in answers.values())
        if shared := next((card for card, count in cards.items() if card and count > 1), None):
            warnings.warn(
                f"Several workers have the card {shared}. Unless it is partitioned they spoil each "
                "other's times: set CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES for each.",
                stacklevel=1,
            )
        return {worker: answer[1] for worker, answer in sorted(answers.items())}

    def member(self, worker: str, settings: Settings) -> "RemoteTuner":
        return RemoteTuner(self._client, worker, settings)

    def close(self) -> None:
        self._client.close()


class RemoteTuner:
    def __init__(self, client: Any, worker: str, settings: Settings) -> None:
        self._client, self.label, self._settings = client, worker, settings

    def tune(self, job: Job) -> Record:
        # Pinned, so that Dask never moves it to a device that is unlike, or busy with another.
        future = self._client.submit(_tune, self._settings, job, workers=[self.label], pure=False)
        try:
            while self.label in self._client.nthreads():
                with contextlib.suppress(TimeoutError):
                    record: Record = future.result(timeout=1)
                    return record
        except CktuneError:
            raise
        except Exception as error:  # Dask has many kinds, for a lost worker or scheduler.
            raise DeviceError(f"{type(error).__name__}: {error}") from None
        raise DeviceError("the worker has left the cluster")

    def close(self) -> None:
        with contextlib.suppress(Exception):  # It may be gone.
            if self.label in self._client.nthreads():
                self._client.run(_release, self._settings.run, workers=[self.label])


# What follows runs on the workers. Each keeps one tuner, which lives from job to job.

_one_job = threading.Lock()
_tuners: dict[str, Tuner] = {}
_cancel_release: list[Callable[[], None]] = []


def _identify(spec: str) -> tuple[str, DeviceModel, str | None]:
    device = open_device(spec)
    if device.target != device.model.arch:
        raise InputError(f"{device.spec} checks kernels, but its times mean nothing.")
    return __version__, device.model, (bus := device.bus_id()) and f"{socket.gethostname()} {bus}"


def _tune(settings: Settings, job: Job) -> Record:
    for other in _tuners.keys() - {settings.run}:  # A killed command's job may still be running.
        _release(other)
    with _one_job:
        while _cancel_release:
            _cancel_release.pop()()
        if settings.run not in _tuners:
            device = open_device(settings.device)
            _tuners[settings.run] = Tuner(device, settings.sets, settings.model, settings.options)
        try:
            return _tuners[settings.run].tune(job)
        finally:
            # A command that was killed cannot say so, and its tuner holds the device's memory.
            timer = threading.Timer(_IDLE_SECONDS, _release, [settings.run])
            timer.daemon = True
            timer.start()
            _cancel_release.append(timer.cancel)


def _release(run: str) -> None:
    if tuner := _tuners.pop(run, None):
        tuner.close()
