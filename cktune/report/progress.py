"""Progress on standard error: bars on a terminal, and a few plain lines in a log."""

import math
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    Task,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from cktune.report.escaping import printable


class _TimeRemainingWithinBudget(TimeRemainingColumn):
    def __init__(self, budget_left: Callable[[], float]) -> None:
        super().__init__(elapsed_when_finished=True)
        self._budget_left = budget_left

    def render(self, task: Task) -> Text:
        limit = max(self._budget_left(), 0)
        if task.finished or task.time_remaining is None or task.time_remaining <= limit:
            return super().render(task)
        return Text(str(timedelta(seconds=int(limit))), style="progress.remaining")


class ProgressDisplay:
    def __init__(
        self, console: Console, budget_left: Callable[[], float] = lambda: math.inf
    ) -> None:
        """The time remaining that it shows is at most `budget_left()` seconds."""
        self._console, self._budget_left = console, budget_left
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            _TimeRemainingWithinBudget(budget_left),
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
        left = math.floor(max(min(left, self._budget_left()), 0))
        self._show(
            "measure",
            f"Running {printable(name)}",
            done,
            total,
            f", about {left} s left" if done else "",
        )

    def _show(self, task: str, description: str, done: int, total: int, remaining: str) -> None:
        if task not in self._tasks:
            self._tasks[task] = self._bars.add_task(description)
        self._bars.update(self._tasks[task], description=description, completed=done, total=total)
        if not self._console.is_terminal and description != self._last_logged:
            self._console.print(description + remaining)
            self._last_logged = description
