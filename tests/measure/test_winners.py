"""What it takes for a kernel to enter a ranking, and to leave one."""

import os
from types import SimpleNamespace

import pytest

from cktune import Dispatcher, Problem, Ranking
from cktune.compile import cache
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.measure.messages import Contender, Options
from cktune.measure.supervisor import Supervisor
from cktune.measure.worker import WorkerLostError
from cktune.measure.worker_session import WorkerSession
from cktune.model.arch import DeviceModel
from cktune.model.plan import ALIGNED
from cktune.model.records import METHOD, Environment, Measurement, Record, Stage, Status
from cktune.runtime.cpu import CpuDevice
from cktune.tuning.records import read_records
from tests.faulty import Faulty, use_kernels
from tests.own_kernels import host_source, write_set
from tests.support import cli, cpu_kernel

PROBLEM = Problem(8, 8, 8, "fp32")
ON_CPU = "8x8x8", "--dtype", "fp32", "--device", "cpu", "--no-vendor"


@pytest.fixture
def ranking(tmp_path):
    return tmp_path / "r.json"


def ranked(path):
    return Ranking.load(path).measured(PROBLEM)


def latest(path):
    return max(read_records(path.with_suffix(".records")), key=lambda record: record.timestamp)


def when_marked(marker, action):
    """C++ that runs while the file exists."""
    return f'if (access("{marker}", F_OK) == 0) {{ {action}; }}'


@pytest.mark.parametrize("phase", [7, 24, 41])
def test_a_kernel_that_is_wrong_in_one_launch_of_50_is_not_ranked(
    capsys, monkeypatch, ranking, phase
):
    flaky = Faulty(1, after=f"if (launches % 50 == {phase}) c[0] += 1")
    slow = Faulty(2, before="usleep(50)")
    use_kernels(monkeypatch, flaky, slow)
    cli(capsys, "bench", *ON_CPU, "-o", ranking)
    assert ranked(ranking) == [slow.id]
    assert latest(ranking).proven_faulty == {flaky.id}


def test_a_run_that_forgot_its_set_leaves_the_winner_in_place(capsys, tmp_path, ranking):
    cli(capsys, "bench", *ON_CPU, "--set", write_set(tmp_path, host_source()), "-o", ranking)
    (winner,) = ranked(ranking)
    cli(capsys, "bench", *ON_CPU, "--kernel", cpu_kernel().id, "-o", ranking)
    assert ranked(ranking) == [winner, cpu_kernel().id]


@pytest.mark.parametrize("rivals", [0, 1])
def test_a_short_timeout_does_not_remove_the_winner(capsys, monkeypatch, tmp_path, ranking, rivals):
    winner = Faulty(1, before=when_marked(tmp_path / "busy", "sleep(5)"))
    use_kernels(monkeypatch, winner)
    cli(capsys, "bench", *ON_CPU, "-o", ranking)
    (tmp_path / "busy").touch()
    use_kernels(monkeypatch, winner, *[Faulty(2)] * rivals)
    monkeypatch.setattr(
        "cktune.tuning.candidates.with_incumbent", lambda candidates_for, *_: candidates_for
    )
    cli(capsys, "bench", *ON_CPU, "--timeout", 1, "-o", ranking)
    assert [m.status for m in latest(ranking).failures] == ["timeout"]
    assert ranked(ranking)[0] == winner.id


@pytest.mark.parametrize(
    ("action", "lasts", "status", "stays"),
    [
        ("kill(getpid(), 9)", False, "ok", True),
        ("kill(getpid(), 15)", True, "crashed", True),
        ("abort()", False, "crashed", True),
        ("abort()", True, "crashed", False),
        ("return", False, "wrong", True),
        ("return", True, "wrong", False),
    ],
)
def test_only_a_fault_of_its_own_that_recurs_removes_the_winner(
    capsys, monkeypatch, tmp_path, ranking, action, lasts, status, stays
):
    marker = tmp_path / "trouble"
    action = action if lasts else f'unlink("{marker}"); {action}'
    winner = Faulty(1, before=when_marked(marker, action))
    winner._body = "#include <signal.h>\n" + winner._body
    use_kernels(monkeypatch, winner)
    monkeypatch.setattr(
        "cktune.tuning.candidates.with_incumbent", lambda candidates_for, *_: candidates_for
    )
    cli(capsys, "bench", *ON_CPU, "-o", ranking)
    marker.touch()
    cli(capsys, "bench", *ON_CPU, "-o", ranking)
    assert [m.status for m in latest(ranking).measurements] == [status]
    assert ranked(ranking) == ([winner.id] if stays else [])


def test_tune_tries_again_a_kernel_that_was_killed_from_outside(capsys, tmp_path, ranking):
    marker = tmp_path / "killer"
    source = "#include <signal.h>\n" + host_source(when_marked(marker, "kill(getpid(), 9)"))
    command = "tune", *ON_CPU, "--set", write_set(tmp_path, source), "-o", ranking
    marker.touch()
    assert cli(capsys, *command).code == 1
    marker.unlink()
    assert cli(capsys, *command).code == 0
    assert len(ranked(ranking)) == 1


def test_a_winner_that_has_stopped_compiling_gives_way(capsys, monkeypatch, ranking):
    monkeypatch.setattr(
        "cktune.tuning.candidates.with_incumbent", lambda candidates_for, *_: candidates_for
    )
    use_kernels(monkeypatch, Faulty(1))
    cli(capsys, "bench", *ON_CPU, "-o", ranking)
    use_kernels(monkeypatch, Faulty(1, before="nonsense"), Faulty(2))
    cli(capsys, "bench", *ON_CPU, "-o", ranking)
    assert ranked(ranking) == [Faulty(2).id]


def test_a_killed_compiler_does_not_remove_the_winner(capsys, monkeypatch, tmp_path, ranking):
    monkeypatch.setattr(
        "cktune.tuning.candidates.with_incumbent", lambda candidates_for, *_: candidates_for
    )
    use_kernels(monkeypatch, Faulty(1), Faulty(2, before="usleep(50)"))
    cli(capsys, "bench", *ON_CPU, "-o", ranking)

    def killed(*arguments, **keywords):
        raise WorkerLostError(Status.CRASHED, "killed by SIGKILL", from_outside=True)

    compiler = SimpleNamespace(call=killed, kill=lambda: None, close=lambda: None)
    monkeypatch.setattr("cktune.measure.compiler_pool.Worker", lambda: compiler)
    uncached = Faulty(1, before=f'(void)"{tmp_path}"')
    use_kernels(monkeypatch, uncached, Faulty(2, before="usleep(50)"))
    cli(capsys, "bench", *ON_CPU, "-o", ranking)
    assert [m.status for m in latest(ranking).failures] == ["compile_error"]
    assert ranked(ranking) == [Faulty(1).id, Faulty(2).id]


def test_the_long_run_has_no_spacer_between_its_launches():
    session, spacers, kernel = WorkerSession("cpu"), [], Faulty(1)
    session._spacer = SimpleNamespace(enqueue=lambda: spacers.append(1))
    session.load(PROBLEM, Options())
    session.add_candidate(Contender.of(kernel, PROBLEM, ALIGNED, cache.compiled(kernel.source())))
    assert (session.soak(kernel.id, 20, 60.0), len(spacers)) == (None, 0)
    assert (session.recheck(kernel.id, 3), len(spacers)) == (None, 3)


@pytest.mark.filterwarnings("ignore:Nothing is ranked")
def test_no_fallback_chooses_a_kernel_that_was_proven_faulty(capsys, monkeypatch, ranking):
    def choice():
        return Dispatcher.from_ranking(ranking, device="cpu").select_kernel(PROBLEM).id

    usual = Dispatcher(device="cpu").select_kernel(PROBLEM)
    broken = Faulty(1, each="sum += 1")
    broken.id = usual.id
    use_kernels(monkeypatch, broken)
    cli(capsys, "bench", *ON_CPU, "-o", ranking)
    assert choice() != usual.id
    use_kernels(monkeypatch, usual)
    cli(capsys, "bench", *ON_CPU, "-o", ranking)
    assert (choice(), Ranking.load(ranking).faulty) == (usual.id, {})


def record_of(ours, theirs):
    def finalist(name, samples):
        middle = sorted(samples)[len(samples) // 2]
        return Measurement(name, Status.OK, stage=Stage.FINAL, samples_us=samples, time_us=middle)

    environment = Environment(DeviceModel("CPU", "avx2", 2), "", "", "NumPy", "")
    own, vendor = (finalist("own", ours),), (finalist("vendor", theirs),)
    return Record("p", 1, PROBLEM, environment, "", own, vendor, True, METHOD)


def test_a_kernel_leads_the_vendor_only_if_its_whole_interval_does():
    ours = (100,) * 7
    noisy, steady = (5, 40, 200, 227, 300, 900, 1670), (101, 102, 102, 103, 103, 104, 105)
    assert list(RankingEntry.of(record_of(ours, noisy)).times_us) == ["vendor", "own"]
    assert list(RankingEntry.of(record_of(ours, steady)).times_us) == ["own", "vendor"]


@pytest.mark.parametrize(
    ("name", "value"), [("OMP_NUM_THREADS", "1,4"), ("OPENBLAS_NUM_THREADS", "1")]
)
def test_both_sides_keep_to_the_users_thread_limit(monkeypatch, name, value):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv(name, value)
    device = CpuDevice()
    worker = Supervisor(device, Options())._start()
    theirs = worker.call(os.getenv, "OPENBLAS_NUM_THREADS")
    worker.close()
    assert (device.model.compute_units, theirs) == (1, "1")
