"""Compiling many sources at once, each in a worker, since a compiler can crash too."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing

from cktune import host
from cktune.compile import cache
from cktune.errors import CompileError
from cktune.measure.worker import Worker, WorkerLostError
from cktune.model.source import CodeObject, Source

_TIMEOUT_SECONDS = 300

Outcome = CodeObject | CompileError
Compiled = dict[Source, Outcome]


class CompilerLostError(CompileError):
    """The compiler was killed or ran out of time, which says nothing about the source."""


class CompilerPool:
    """Compiles in the background, each source once. Safe to share between threads."""

    def __init__(self) -> None:
        self.width = host.cores()
        self._threads = ThreadPoolExecutor(self.width)
        self._futures: dict[Source, Future[Outcome]] = {}
        # The sources that no thread has taken yet, each in the order that they came.
        self._urgent: dict[Source, Future[Outcome]] = {}
        self._can_wait: dict[Source, Future[Outcome]] = {}
        self._started: list[Worker] = []
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._lock, self._closed = threading.Lock(), False

    def submit(self, source: Source, urgent: bool = True) -> Future[Outcome]:
        """What the cache holds is finished at once. Urgent sources go ahead of all the others."""
        with self._lock:
            if source not in self._futures:
                if code := cache.lookup(source):
                    self._futures[source] = Future()
                    self._futures[source].set_result(code)
                else:
                    self._threads.submit(self._compile_next)
                    self._futures[source] = self._can_wait[source] = Future()
            if urgent and source in self._can_wait:
                self._urgent[source] = self._can_wait.pop(source)
            return self._futures[source]

    def _compile_next(self) -> None:
        """Runs once for each source that was queued."""
        with self._lock:
            waiting = self._urgent or self._can_wait
            future = waiting.pop(source := next(iter(waiting)))
        try:
            future.set_result(self._compile(source))
        except BaseException as error:  # It is raised again in whoever waits for the result.
            future.set_exception(error)

    def _compile(self, source: Source) -> Outcome:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            with self._lock:
                if self._closed:
                    return CompileError("the run has ended")
                self._started.append(worker := Worker())
        try:
            outcome: Outcome = worker.call(cache.compiled, source, timeout=_TIMEOUT_SECONDS)
        except CompileError as error:
            outcome = error
        except WorkerLostError as error:
            return CompilerLostError(f"the compiler failed: {error}")
        self._idle.put(worker)
        return outcome

    def close(self) -> None:
        """Abandons whatever is unfinished."""
        with self._lock:
            self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._started:
            worker.kill()
        self._threads.shutdown()
        for future in (*self._urgent.values(), *self._can_wait.values()):
            future.cancel()
        for worker in self._started:
            worker.close()


def compile_all(sources: Iterable[Source], progress: Callable[[int, int], None]) -> Compiled:
    """`progress(done, total)` counts only what the cache lacks, so may never be called."""
    with closing(CompilerPool()) as pool:
        futures = {source: pool.submit(source) for source in sources}
        if missing := [future for future in futures.values() if not future.done()]:
            progress(0, len(missing))
        for done, _ in enumerate(as_completed(missing), start=1):
            progress(done, len(missing))
        return {source: future.result() for source, future in futures.items()}
