"""Compiling many sources at once, each in a worker, since a compiler can crash too."""

import queue
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

from cktune.errors import CompileError
from cktune.measure.worker import Worker, WorkerLostError
from cktune.model.source import CodeObject, Source
from cktune.runtime import cache, host

_TIMEOUT_SECONDS = 300

Compiled = dict[Source, CodeObject | CompileError]


def compile_all(sources: Iterable[Source], progress: Callable[[int, int], None]) -> Compiled:
    """`progress(done, total)` counts only what the cache lacks, so may never be called."""
    cached = {source: cache.lookup(source) for source in dict.fromkeys(sources)}
    results: Compiled = {source: code for source, code in cached.items() if code}
    missing = [source for source in cached if source not in results]
    if not missing:
        return results
    progress(0, len(missing))
    started: list[Worker] = []
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def compile_one(source: Source) -> CodeObject | CompileError:
        try:
            worker = idle.get_nowait()
        except queue.Empty:
            started.append(worker := Worker())
        try:
            outcome: CodeObject | CompileError = worker.call(
                cache.compiled, source, timeout=_TIMEOUT_SECONDS
            )
        except CompileError as error:
            outcome = error
        except WorkerLostError as error:
            return CompileError(f"the compiler failed: {error}")
        idle.put(worker)
        return outcome

    pool = ThreadPoolExecutor(host.threads())
    try:
        futures = {pool.submit(compile_one, source): source for source in missing}
        for done, future in enumerate(as_completed(futures), start=1):
            results[futures[future]] = future.result()
            progress(done, len(missing))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in started:
            worker.kill()
        pool.shutdown()
        for worker in started:
            worker.close()
    return results
