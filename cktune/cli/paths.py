"""The files that a command's arguments name, as the rule in `cktune.outputs` needs them."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from cktune.files import shipped
from cktune.outputs import FileKind, Input, check_outputs

if TYPE_CHECKING:
    from cktune.tuning.candidates import KernelChoice

_STANDARD_INPUT = 0


def workload_files(arguments: Iterable[str] | None) -> list[Input]:
    """A shell may have connected standard input to a file."""
    from cktune.workloads.source import file_of

    known: dict[str, Input] = {**shipped("workloads"), "-": _STANDARD_INPUT}
    return [known.get(argument, file_of(argument)) for argument in arguments or ()]


def kernel_files(choice: KernelChoice) -> list[Input]:
    """The ranking, the kernel sets, and the sources that those name."""
    sets = choice.loaded_sets if choice.sets else []
    return [choice.ranking, *(path for kernel_set in sets for path in kernel_set.files)]


def check_ranking_outputs(
    ranking: Path | None, records: Path | None, inputs: Iterable[Input]
) -> None:
    """For a command that writes a ranking, and records that by default lie beside it."""
    from cktune.tuning.records import records_beside

    folder = records or (ranking and records_beside(ranking))
    check_outputs([(ranking, FileKind.RANKING), (folder, FileKind.RECORDS)], inputs)
