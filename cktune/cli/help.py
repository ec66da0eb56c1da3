"""`--help` as plain text that fits 80 columns, with commands and options under their tasks.

The heading of a command or an option is its `rich_help_panel`. The contexts, formatters and
parameters here are Click's, which Typer imports or carries a copy of, depending on its release.
"""

from collections.abc import Iterable
from typing import Any

from typer import style
from typer.core import TyperArgument, TyperCommand, TyperGroup

from cktune.cli.options import KERNELS, PROBLEMS

_WIDEST_NAME = 22
"""A longer option has its description on the next line, so that descriptions keep their room."""

Rows = list[tuple[str, str]]


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments, options = [], []
        for parameter in self.params:
            if isinstance(parameter, TyperArgument):
                name = str(parameter.metavar)
                arguments.append(name if parameter.required else f"[{name}]")
            elif parameter.required:
                options.append(f"{min(parameter.opts, key=len)} {parameter.metavar}")
        return [*arguments, *options, "[OPTIONS]"]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx, formatter, {})


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, Rows] = {}
        for name, command in _leaves(self):
            summary = " ".join(command.help.partition("\n\n")[0].split())
            sections.setdefault(command.rich_help_panel, []).append((name, summary))
        in_order = {task: sections[task] for task in TASKS if task in sections}
        _write_help(self, ctx, formatter, in_order)


TUNE, USE, TRACK, INSPECT = TASKS = (
    "Find the fastest kernels",
    "Use a ranking",
    "Keep them fast",
    "Work on kernels",
)


def _leaves(group: Any) -> Iterable[tuple[str, Any]]:
    """A group's commands, with those of `gate` as `gate record` and `gate check`."""
    groups = {name: each for name, each in group.commands.items() if isinstance(each, TyperGroup)}
    for name, inner in groups.items():
        yield from ((f"{name} {word}", command) for word, command in _leaves(inner))
    yield from ((name, each) for name, each in group.commands.items() if name not in groups)


def _write_help(command: Any, context: Any, formatter: Any, commands: dict[str, Rows]) -> None:
    command.format_usage(context, formatter)
    formatter.write_paragraph()
    formatter.write_text(command.help)
    sections = commands | _parameter_sections(command.get_params(context))
    names = [name for rows in (commands or sections).values() for name, _ in rows]
    width = max(len(name) for name in names if len(name) <= _WIDEST_NAME)
    for heading, rows in sections.items():
        with formatter.section(style(heading, bold=True)):
            padded = [(name.ljust(width), text) for name, text in rows]
            formatter.write_dl(padded, col_max=_WIDEST_NAME)
    if command.epilog:
        with formatter.section(style("Examples", bold=True)):
            for example in command.epilog.splitlines():
                formatter.write(f"  {example}\n")  # Never wrapped, so that it can be copied.


def _parameter_sections(parameters: Iterable[Any]) -> dict[str, Rows]:
    sections: dict[str, Rows] = {name: [] for name in ("Arguments", "Options", PROBLEMS, KERNELS)}
    for parameter in parameters:
        if isinstance(parameter, TyperArgument):
            sections["Arguments"].append((str(parameter.metavar), parameter.help or ""))
        else:
            heading = getattr(parameter, "rich_help_panel", None) or "Options"
            sections.setdefault(heading, []).append(_option_row(parameter))
    return {heading: rows for heading, rows in sections.items() if rows}


def _option_row(option: Any) -> tuple[str, str]:
    """A switch that is on by default is shown in the form that turns it off."""
    flags = option.secondary_opts if option.default is True else option.opts
    name, text = ", ".join(sorted(flags, key=len)), option.help or ""
    if option.is_flag:
        return name, text
    if option.default is not None and not option.required:
        text += f" Default: {option.default}."
    return f"{name} {option.metavar or option.name.upper()}", text
