"""What `tune` would do, and what it did."""

from collections.abc import Mapping, Sequence
from typing import Any

from cktune.model.arch import DeviceModel
from cktune.model.problems import AnyProblem
from cktune.model.records import Environment, Measurement, Record, SearchState, Status
from cktune.model.workload import NamedProblem
from cktune.report.tables import microseconds, varying_types
from cktune.report.terminal import Table
from cktune.tuning.schedule import Schedule
from cktune.tuning.space import SearchSpace


def plan(schedule: Schedule, space: SearchSpace, seconds: float) -> list[dict[str, Any]]:
    unfinished = [item for item in schedule.waiting if not schedule.is_finished(item)]
    shares, rows = dict(zip(unfinished, schedule.shares(unfinished), strict=True)), []
    for item in schedule.waiting:
        problem = item.problem
        state = "partial" if problem in schedule.previous else "new"
        rows.append(
            {
                "name": item.name,
                "problem": problem.to_json() | {"count": item.count},
                "state": state if item in shares else "finished",
                "candidates": sum(space.usable(space.start(problem.variant), problem)),
                "estimate_us": schedule.times_us[problem],
                "budget_s": seconds * shares.get(item, 0),
            }
        )
    return rows


def plan_table(schedule: Schedule, rows: Sequence[Mapping[str, Any]]) -> Table:
    types = varying_types([row["name"] for row in rows], [i.problem for i in schedule.waiting])
    cells = [
        [
            row["name"],
            row["state"],
            f"{row['problem']['count']:,}",
            microseconds(row["estimate_us"]),
            f"{row['candidates']:,}",
            f"{row['budget_s']:.1f}",
            kind,
        ]
        for row, kind in zip(rows, types, strict=True)
    ]
    figures = ">Count", ">About µs", ">Candidates", ">Up to s"
    return Table("Problem", "State", *figures, "Type", rows=cells)


def outcome(
    workload: Sequence[NamedProblem],
    finished: Mapping[AnyProblem, Record],
    schedule: Schedule,
    device: DeviceModel,
) -> list[Record]:
    """A record for every problem: this run's, an earlier run's, or one that says why not."""

    def untouched(item: NamedProblem) -> Record:
        if item in schedule.waiting:
            nothing = Measurement("", Status.NOT_STARTED, "the budget ran out first")
        else:
            nothing = Measurement("", Status.CRASHED, "each device that took it stopped working")
        head = item.name, item.count, item.problem, Environment(device, "", "", None, ""), ""
        blank = Record(*head, (nothing,), search=SearchState("", "", partial=True))
        return schedule.previous.get(item.problem, blank)

    return [finished.get(item.problem) or untouched(item) for item in workload]
