"""Standard output and standard error that may be full or closed.

Typer and Rich turn a failed write into exit code 1, which is the code of a failed gate.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from cktune.errors import InputError

_BROKEN_PIPE_EXIT_CODE = 141  # What a shell reports for a program that SIGPIPE has ended.


class _GuardedStream:
    """Results that cannot be written end the command. Progress that cannot is dropped."""

    def __init__(self, stream: TextIO, carries_results: bool) -> None:
        self._stream, self._carries_results = stream, carries_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if text != "":  # Click probes a stream with an empty write, and ignores any error.
            with self._guard():
                self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterator[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes again as it exits, and that must not fail a second time.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if not self._carries_results:
                return
            if isinstance(error, BrokenPipeError):
                raise SystemExit(_BROKEN_PIPE_EXIT_CODE) from None
            raise InputError(f"Cannot write to standard output: {error.strerror}.") from None


@contextmanager
def guarded_stdout() -> Iterator[None]:
    if sys.stdout is None:
        raise InputError("Cannot write to standard output: it is closed.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII locale has no µ.
    stream: Any = _GuardedStream(sys.stdout, carries_results=True)
    with redirect_stdout(stream):
        try:
            yield
        finally:
            stream.flush()


@contextmanager
def guarded_stderr() -> Iterator[None]:
    stream: Any = _GuardedStream(sys.stderr or io.StringIO(), carries_results=False)
    with redirect_stderr(stream):
        yield
