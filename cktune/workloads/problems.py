"""From readings to problems. That is done exactly, or not at all."""

from collections.abc import Iterable
from dataclasses import replace

from cktune.errors import InputError
from cktune.model.cells import UnsupportedError
from cktune.model.problems import AnyProblem
from cktune.model.reading import Reading
from cktune.model.workload import NamedProblem, distinctly_named
from cktune.workloads.readings import WorkloadCall

NO_TYPE = "it states no data type. Add a dtype column, or pass --dtype."


def problem_of(reading: Reading) -> AnyProblem:
    if reading.dtype is None:
        raise InputError(NO_TYPE)
    if reason := reading.why_not_runnable():
        raise UnsupportedError(reason)
    return reading.problem()


def named_problem(call: WorkloadCall) -> NamedProblem:
    problem = problem_of(call.reading)
    return NamedProblem(call.name or problem.title, problem, call.times)


def workload_of(calls: Iterable[WorkloadCall]) -> list[NamedProblem]:
    """Those that can run; the caller names the others. Equal problems add their counts."""
    found: dict[AnyProblem, NamedProblem] = {}
    for call in calls:
        if call.reading.why_not_runnable():
            continue
        item = named_problem(call)
        if first := found.get(item.problem):
            item = replace(first, count=first.count + item.count)
        found[item.problem] = item
    return distinctly_named(list(found.values()))
