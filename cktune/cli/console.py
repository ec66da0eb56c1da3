"""Where commands print: results on standard output, everything else on standard error."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from cktune.files import to_json

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_LOG_WIDTH = 160


def console(stderr: bool = False) -> Console:
    """Markup is off, since most of what is printed holds users' names and paths."""
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal or "COLUMNS" in os.environ else _LOG_WIDTH
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=stderr, width=width
    )


def show(renderable: RenderableType) -> None:
    console().print(renderable, crop=False)


def say(*paragraphs: str) -> None:
    """Prints sentences, wrapped between words."""
    from cktune.report.terminal import Paragraphs

    show(Paragraphs(paragraphs))


def show_json(document: object) -> None:
    print(to_json(document))


def note(message: str, style: str | None = None) -> None:
    if style and sys.stderr.isatty():
        console(stderr=True).print(message, style=style)
    else:
        print(message, file=sys.stderr)
