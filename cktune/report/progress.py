"""Progress on standard error: bars on a terminal, and a few plain lines in a log."""

import time
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from cktune.report.escaping import printable


class ProgressDisplay:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            disable=not console.is_terminal,
            transient=True,
            redirect_stdout=False,
        )
        self._tasks: dict[str, TaskID] = {}
        self._last_logged = ""
        self._measuring_since: float | None = None

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def compiling(self, done: int, total: int) -> None:
        self._show("compile", f"Compiling {total} kernels", done, total, "")

    def fitting(self, done: int, total: int) -> None:
        self._show("fit", "Fitting", done, total, "")

    def measuring(self, name: str, done: int, total: int) -> None:
        self._measuring_since = self._measuring_since or time.monotonic()
        left = done and (time.monotonic() - self._measuring_since) * (total - done) / done
        self._show(
            "measure",
            f"Running {printable(name)}",
            done,
            total,
            f", about {left:.0f} s left" if done else "",
        )

    def _show(self, task: str, description: str, done: int, total: int, remaining: str) -> None:
        if task not in self._tasks:
            self._tasks[task] = self._bars.add_task(description)
        self._bars.update(self._tasks[task], description=description, completed=done, total=total)
        if not self._console.is_terminal and description != self._last_logged:
            self._console.print(description + remaining)
            self._last_logged = description
