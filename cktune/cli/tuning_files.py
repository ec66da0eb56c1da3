"""`export` to the tuning file of another stack, and saying what that file leaves out."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from cktune.cli.console import show, show_json
from cktune.files import replace_file
from cktune.wording import counted

if TYPE_CHECKING:
    from cktune.export.stacks.consumer import Consumer, Loss, TuningFile

FORMATS = "tunableop", "hipblaslt", "aiter"
_LOSSES_SHOWN = 20


def export(path: Path, records: Path | None, form: str, output: Path, as_json: bool) -> None:
    from cktune.export.stacks.consumer import tuning_file

    consumer = _consumer(path, records, form)
    made = tuning_file(consumer)
    replace_file(output, data := made.text.encode())
    if as_json:
        return show_json(
            {
                "path": str(output),
                "format": form,
                "bytes": len(data),
                "problems": made.problems,
                "left_out": list(map(_loss_json, made.losses)),
                "slowdown_geomean": made.slowdown,
                "usage": consumer.usage(output),
            }
        )
    print(
        f"Wrote {output}: {made.problems:,} of {counted(len(consumer.ranking.entries), 'problem')}."
    )
    if made.losses:
        _show_losses(consumer, made)
    return print(consumer.usage(output))


def _consumer(path: Path, folder: Path | None, form: str) -> Consumer:
    from cktune.dispatch.ranking import Ranking
    from cktune.export.stacks.aiter import Aiter
    from cktune.export.stacks.hipblaslt import HipblasLtOverride
    from cktune.export.stacks.tunableop import TunableOp
    from cktune.tuning.merging import gather_records
    from cktune.tuning.records import records_beside

    ranking = Ranking.load(path)
    has_records = folder or records_beside(path).is_dir()
    records = gather_records([folder or path]) if has_records else []
    newest_first = [r for r in reversed(records) if r.environment.device == ranking.device]
    if form == "tunableop":
        return TunableOp(ranking, newest_first)
    return (Aiter if form == "aiter" else HipblasLtOverride)(ranking, newest_first)


def _loss_json(loss: Loss) -> dict[str, Any]:
    return {
        "name": loss.entry.name,
        "problem": loss.entry.problem.to_json(),
        "kernel": loss.best,
        "time_us": loss.entry.times_us[loss.best] or None,
        "reason": loss.reason,
        "exported_kernel": loss.written,
        "exported_time_us": loss.time_us,
        "slowdown": loss.slowdown,
    }


def _show_losses(consumer: Consumer, made: TuningFile) -> None:
    from cktune.report.terminal import Table

    worst_first = sorted(made.losses, key=lambda loss: -(loss.slowdown or 0))
    rows = [
        (
            str(loss.entry.problem),
            loss.written or "its default",
            f"{loss.slowdown:.2f}x" if loss.slowdown else "not timed",
            loss.reason,
        )
        for loss in worst_first[:_LOSSES_SHOWN]
    ]
    print(
        f"{consumer.name} will not run the best kernel of {counted(len(made.losses), 'problem')}:"
    )
    show(Table("Problem", "It runs", ">Time", "Why", rows=rows))
    if more := len(worst_first[_LOSSES_SHOWN:]):
        print(f"--json lists the other {more:,}.")
    if made.slowdown and any(loss.slowdown for loss in made.losses):
        print(f"Over the ranking, it takes {made.slowdown:.3f} times as long (geometric mean).")
