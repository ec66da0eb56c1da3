"""From WORKLOAD arguments to a list of distinct problems."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cktune.errors import InputError, unknown_name
from cktune.files import read_text, shipped
from cktune.model.problem import Problem
from cktune.model.types import DataType, Layout
from cktune.model.workload import NamedProblem
from cktune.workloads import table

_SIZES = re.compile(r"(-?\d{1,18})x(-?\d{1,18})x(-?\d{1,18})((?:,[^,]*)*)", re.IGNORECASE)


def read_workloads(
    arguments: Iterable[str], dtype: str | None = None, layout: str | None = None
) -> list[NamedProblem]:
    """`dtype` and `layout` fill in what is left unsaid. A repeated problem adds to its count."""
    defaults = defaults_of(dtype, layout)
    found: dict[Problem, NamedProblem] = {}
    for argument in arguments:
        for item in _read(argument, defaults):
            first = found.get(item.problem)
            found[item.problem] = replace(first, count=first.count + item.count) if first else item
    return list(found.values())


def defaults_of(dtype: str | None, layout: str | None) -> dict[str, Any]:
    defaults: dict[str, Any] = {"dtype": DataType(dtype)} if dtype is not None else {}
    return defaults | ({"layout": Layout(layout)} if layout is not None else {})


def named_problem(cells: Mapping[str, str], defaults: Mapping[str, Any]) -> NamedProblem:
    """From the filled cells of one row."""
    fields = {**defaults, **{name: table.typed(name, cell) for name, cell in cells.items()}}
    if absent := [name for name in "mnk" if name not in fields]:
        raise InputError(f"{absent[0]} is empty.")
    if "dtype" not in fields:
        raise InputError("it states no data type. Add a dtype column, or pass --dtype.")
    return _named(fields)


def inline(problem: Problem) -> str:
    """The WORKLOAD argument that stands for the problem."""
    sizes, dtype, layout, *unusual = str(problem).split()
    return ",".join([sizes, f"dtype={dtype}", f"layout={layout}", *unusual])


def _read_inline(parts: re.Match[str]) -> dict[str, Any]:
    fields: dict[str, Any] = dict(zip("mnk", map(int, parts.groups()[:3]), strict=True))
    for setting in parts[4].split(",")[1:]:
        name, _, value = setting.partition("=")
        if name in fields or name not in table.COLUMNS or not value:
            others = ", ".join(name for name in table.COLUMNS if name not in fields)
            raise InputError(f"{parts[0]}: after MxNxK come NAME=VALUE pairs, from {others}.")
        fields[name] = table.typed(name, value)
    return fields


def _read(argument: str, defaults: dict[str, Any]) -> list[NamedProblem]:
    if sizes := _SIZES.fullmatch(argument):
        return [_named(defaults | _read_inline(sizes))]
    known = shipped("workloads")
    path = known.get(argument, Path(argument))
    if not (path.suffix or os.path.exists(path)):  # noqa: PTH110 (Path raises on an overlong name)
        raise unknown_name("workload", argument, [*known, "MxNxK", "a CSV file"])
    text = read_text(path)
    try:
        items = list(_read_table(text, argument, defaults))
    except (InputError, csv.Error) as error:
        raise InputError(f"{argument}: {error}") from None
    if not items:
        raise InputError(f"{argument} has a header but no problems.")
    return items


def _read_table(text: str, origin: str, defaults: dict[str, Any]) -> Iterator[NamedProblem]:
    for line, cells in table.read_rows(text, origin):
        try:
            yield named_problem(cells, defaults)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None


def _named(fields: dict[str, Any]) -> NamedProblem:
    name, count = fields.pop("name", None), fields.pop("count", 1)
    problem = Problem.from_json(fields).checked()
    if count < 1:
        raise InputError(f"count is {count}, but must be at least 1.")
    return NamedProblem(name or f"{problem.m}x{problem.n}x{problem.k}", problem, count)
