"""Calls made in a process of their own, so that a crash or a hang costs only one call."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from cktune.errors import CktuneError, DeviceError, KernelRaisedError
from cktune.model.records import Status

# Idle BLAS threads otherwise spin for tens of milliseconds, into the next contender's sample.
_QUIET_THREADS = {"OPENBLAS_THREAD_TIMEOUT": "18", "KMP_BLOCKTIME": "0", "GOMP_SPINCOUNT": "3000"}
# A kernel's fault raises none of these. They come from a person, a scheduler or the OOM killer.
_OUTSIDE_SIGNALS = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


class WorkerLostError(DeviceError):
    """The worker crashed or hung during a call, and is gone."""

    def __init__(self, status: Status, reason: str, from_outside: bool = False) -> None:
        super().__init__(reason)
        self.status, self.from_outside = status, from_outside


class Worker:
    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self._connection, theirs = Pipe()
        self._killed = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the worker)
        search_path = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
        with theirs:
            # In a process group of its own it misses Ctrl-C, and one signal ends its children.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={
                    **_QUIET_THREADS,
                    **os.environ,
                    **(environment or {}),
                    "PYTHONPATH": search_path,
                },
            )

    def call(
        self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> Any:
        """Runs a module-level function there. cktune's own errors and warnings are passed on."""
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(timeout):
                raise self._lose(Status.TIMEOUT, f"no answer in {timeout:.3g} s")
            result, error, warned = self._connection.recv()
        except (EOFError, OSError):
            cause = self._cause_of_death()
            from_outside = -(self._process.returncode or 0) in _OUTSIDE_SIGNALS
            raise self._lose(Status.CRASHED, cause, from_outside) from None
        for message in warned:
            warnings.warn(message, stacklevel=1)
        # A fault leaves a GPU's context unusable, and may be what a Python kernel raised.
        if isinstance(error, DeviceError | KernelRaisedError):
            raise self._lose(Status.CRASHED, str(error))
        if error:
            raise error
        return result

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        names = {known.value: known.name for known in signal.Signals}
        killer = names.get(-code, f"signal {-code}")
        cause = f"killed by {killer}" if code < 0 else f"exited with code {code}"
        last_words = []
        if not self._log.closed:
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([cause, *map(str.strip, last_words)])

    def _lose(self, status: Status, reason: str, from_outside: bool = False) -> WorkerLostError:
        self.close()
        return WorkerLostError(status, reason, from_outside)

    def kill(self) -> None:
        """Safe from any thread: a call in progress then fails."""
        if not self._killed:  # Even a dead worker may have left children in its group.
            self._killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        # A process in a wedged driver cannot die, and waiting for it would hang this one too.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._connection.close()
        self._log.close()
        if self._process.stdin:
            self._process.stdin.close()


def serve(descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_die_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    while True:
        function, arguments = connection.recv()
        result, error = None, None
        with warnings.catch_warnings(record=True) as caught:
            try:
                result = function(*arguments)
            except CktuneError as raised:
                error = raised
        warned = [str(w.message) for w in caught if "cktune" in Path(w.filename).parts[-3:]]
        connection.send((result, error, warned))


def _die_with_parent() -> None:
    """The pipe closes however the parent ends, and a hung kernel does not hold the GIL."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
