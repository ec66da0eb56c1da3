"""One entry of a YAML profile.

Entries are read one by one, so that a torn one costs only itself, and as the parser's events, so
that no alias is ever expanded and `N` stays a letter.
"""

import re

from cktune.errors import InputError
from cktune.model.cells import Fields, UnsupportedError
from cktune.workloads.formats import rocm
from cktune.workloads.readings import WorkloadCall

_COUNT = re.compile(r", call_count: ([1-9]\d{0,17})(?= ?[,}])")


def without_count(entry: str) -> tuple[str, int]:
    """Every process writes the same entries, each with counts of its own."""
    if count := _COUNT.search(entry):
        return entry[: count.start()] + entry[count.end() :], int(count[1])
    return entry, 1


def read(entry: str) -> list[WorkloadCall]:
    fields = fields_of(entry)
    if not fields.keys() & {"function", "rocblas_function"}:
        raise InputError("the entry names no function.")
    return rocm.read_entry(fields)


def fields_of(entry: str) -> Fields:
    words = _scalars(entry)
    fields = Fields(zip((name.lower() for name in words[::2]), words[1::2], strict=True))
    for name in fields:
        if not (fields[name] or name.endswith("name")) or ":" in name:
            raise InputError(f"{name!r} has no value.")
    return fields


def _scalars(entry: str) -> list[str]:
    """The keys and values of the first mapping, by turns."""
    import yaml

    words: list[str] | None = None
    try:
        for event in yaml.parse(entry, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            is_nested = words is not None and isinstance(event, yaml.CollectionStartEvent)
            if is_nested or isinstance(event, yaml.AliasEvent):
                raise UnsupportedError("YAML aliases and nested values are not supported.")
            if isinstance(event, yaml.MappingStartEvent):
                words = []
            elif isinstance(event, yaml.ScalarEvent) and words is not None:
                words.append(event.value.strip())
            elif isinstance(event, yaml.MappingEndEvent):
                break
    except (yaml.YAMLError, UnicodeError):
        raise InputError("the entry is not valid YAML. Is it cut short?") from None
    return words or []
