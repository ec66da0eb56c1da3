"""A ranking as CSV: a row for each ranked kernel, in columns that `import` and workloads read."""

import csv
import io
from typing import Any

from cktune.dispatch.ranking import Ranking
from cktune.model.problem_base import spelt
from cktune.model.problems import AnyProblem
from cktune.ops.gemm.problem import Problem
from cktune.report.escaping import spreadsheet_text


def as_csv(ranking: Ranking) -> str:
    """It has the columns of every kind of problem that the ranking holds."""
    problems = {problem: _cells(problem) for problem in ranking.entries}
    columns = dict.fromkeys(name for cells in problems.values() for name in cells)
    names = ["name", *(columns or Problem.__dataclass_fields__), "rank", "kernel", "time_us"]
    writer = csv.DictWriter(text := io.StringIO(), names, lineterminator="\n")
    writer.writeheader()
    for problem, entry in ranking.entries.items():
        head = {"name": spreadsheet_text(entry.name), **problems[problem]}
        for rank, (kernel, time_us) in enumerate(entry.times_us.items(), start=1):
            time = time_us or ""  # A ranking holds zero for a kernel that it has no time for.
            writer.writerow(
                head | {"rank": rank, "kernel": spreadsheet_text(kernel), "time_us": time}
            )
    return text.getvalue()


def _cells(problem: AnyProblem) -> dict[str, Any]:
    return {
        name: spreadsheet_text(value) if isinstance(value, str) else spelt(value)
        for name, value in problem.row.items()
    }
