"""The gate's decisions, on a scripted device."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from cktune import NotComparableError, Problem
from cktune.gate.baseline import BaselineEntry
from cktune.gate.stopping_rule import gather
from cktune.gate.timed import judge
from cktune.gate.verdicts import Outcome, Verdict
from cktune.measure.messages import Contender, Setup, Timings
from cktune.measure.worker import WorkerLostError
from cktune.model.arch import Clocks
from cktune.model.plan import LaunchPlan
from cktune.model.records import Status
from cktune.model.source import CodeObject
from cktune.model.workload import NamedProblem
from cktune.runtime.program import CompiledProgram

KERNEL = Contender("k", CompiledProgram(CodeObject(b""), LaunchPlan(())))
QUIET = SimpleNamespace(measuring=lambda *_: None)


class Machine:
    """Stands in for the supervisor. A launch takes 100 us, but for noise, clock and `slowdown`."""

    def __init__(self, seed=0, noise=0.03, clock=lambda us: 1 + 0 * us, slowdown=lambda machine: 1):
        self.random, self.noise = np.random.default_rng(seed), noise
        self.clock, self.slowdown = clock, slowdown
        self.elapsed_us, self.processes, self.crashes, self.clocks = 0, 1, None, None

    def load(self, problem):
        self.problem = problem
        return Setup(5, 0, None)

    def close(self):
        self.processes += 1

    def verify(self, candidate, launches=0):
        return None

    recheck = soak = verify

    def screen(self, candidate, hopeless_us):
        return Timings([100], [1], None)

    def time(self, schedule, expected_seconds):
        if any(candidate.id == self.crashes for candidate, _ in schedule):
            raise WorkerLostError(Status.CRASHED, "killed by SIGSEGV")
        new = np.array([candidate.id == "new" for candidate, _ in schedule])
        starts = self.elapsed_us + 100 * schedule[0][1] * np.arange(len(new))
        times = 100 * np.where(new, self.slowdown(self), 1) / self.clock(starts)
        self.elapsed_us = starts[-1]
        noisy = times * self.random.normal(1, self.noise, len(new))
        return Timings(noisy.tolist(), [], self.clocks)


def check(machine, problems=1):
    entries = [
        BaselineEntry(NamedProblem(f"p{m}", Problem(m, 8, 8)), KERNEL, (100,))
        for m in range(1, problems + 1)
    ]
    today = {entry.item.problem: entry.contender for entry in entries}
    return Outcome("", "sm90", tuple(judge(machine, entries, today, 0.03, QUIET)), 0.03)


def drifting(seed):
    """Each run has a level of its own, and wanders by a tenth within it."""
    level = np.random.default_rng(seed).uniform(0.85, 1.15)
    return lambda us: level * (1 + 0.1 * np.sin(us / 3e5 + seed))


def test_200_unchanged_problems_with_noise_and_drift_pass_99_runs_of_100():
    outcomes = [check(Machine(seed, clock=drifting(seed)), 200) for seed in range(100)]
    assert sum(outcome.passed for outcome in outcomes) >= 99
    verdicts = Counter(finding.verdict for outcome in outcomes for finding in outcome.findings)
    assert verdicts[Verdict.SAME] >= 0.99 * verdicts.total()


@pytest.mark.parametrize("factor", [1.10, 1.05])
def test_one_slowdown_among_200_fails_and_is_named(factor):
    for seed in range(3):
        machine = Machine(
            seed, clock=drifting(seed), slowdown=lambda now: factor if now.problem.m == 77 else 1
        )
        outcome = check(machine, 200)
        (slower,) = filter(outcome.fails, outcome.findings)
        assert (slower.name, outcome.verdict) == ("p77", "slower")
        assert 1.03 < slower.interval[0] < factor < slower.interval[1]


def test_a_clock_that_starts_30_per_cent_slow_favours_neither_side():
    outcome = check(Machine(noise=0.001, clock=lambda us: np.where(us < 2e5, 0.7, 1)), 5)
    assert [(f.verdict, round(f.ratio, 2)) for f in outcome.findings] == [("same", 1)] * 5


def test_a_clock_stuck_at_58_per_cent_is_reported_and_does_not_fail():
    machine = Machine(clock=lambda us: 0.58 + 0 * us)
    machine.clocks = Clocks(1150, 2619, throttled=True)
    (finding,) = check(machine).findings
    assert (finding.verdict, finding.throttled) == ("same", True)
    assert finding.drift == pytest.approx(1 / 0.58, rel=0.02)


def test_a_slowdown_of_one_process_does_not_survive_the_second_look():
    assert check(Machine(slowdown=lambda now: 1.2 if now.processes == 1 else 1)).verdict == "same"


def test_a_speed_up_never_fails():
    outcome = check(Machine(slowdown=lambda _: 0.8)).under([], strict=True)
    assert (outcome.verdict, outcome.passed) == ("faster", True)


def test_a_ratio_on_the_threshold_is_unsure_and_fails_only_when_strict():
    outcome = check(Machine(slowdown=lambda _: 1.03))
    assert (outcome.verdict, outcome.passed, outcome.under([], True).passed) == (
        "unsure",
        True,
        False,
    )


def test_noise_does_not_excuse_a_certain_slowdown_far_past_the_threshold():
    def rounds(count):
        return [1.02, 1.25, 1.25, 1.02, 1.6, 1.25, 1.02, 1.6] * (count // 8)

    evidence = gather(rounds, affordable=16, threshold=0.03, problems=1)
    assert (evidence.interval[0], evidence.ratio, evidence.verdict) == (1.02, 1.25, "slower")


def test_a_crash_in_the_rounds_is_pinned_on_its_side():
    machine = Machine()
    machine.crashes = "new"
    outcome = check(machine).under(["*"], strict=False)
    assert (outcome.verdict, outcome.passed) == ("broken", False)
    machine.crashes = "old"
    with pytest.raises(NotComparableError, match="does not work here"):
        check(machine)
