"""A kernel that aborts, hangs or does not compile costs only itself."""

import signal
import subprocess
import sys
import time

import pytest

from cktune import Ranking
from cktune.measure.supervisor import Supervisor
from cktune.measure.worker import WorkerLostError
from cktune.model.records import Status
from cktune.tuning.records import read_records
from tests.faulty import Faulty, use_kernels
from tests.support import ROOT, cli

ON_CPU = "--dtype", "fp32", "--device", "cpu", "--no-vendor"


def test_an_abort_and_a_hang_are_recorded_and_the_other_problems_finish(
    capsys, monkeypatch, tmp_path
):
    aborts, hangs = (
        Faulty(2, before="if (m == 3) abort()"),
        Faulty(3, before="while (m == 7) pause()"),
    )
    use_kernels(monkeypatch, aborts, hangs, Faulty(1))
    problems = [f"{m}x16x16" for m in range(1, 11)]
    done = cli(capsys, "bench", *problems, *ON_CPU, "--timeout", 2, "-o", tmp_path / "r.json")
    records = list(read_records(tmp_path / "r.records"))
    failures = [(r.problem.m, m.kernel, m.status, m.reason) for r in records for m in r.failures]
    assert failures == [
        (3, aborts.id, "crashed", "killed by SIGABRT"),
        (7, hangs.id, "timeout", "no answer in 2 s"),
    ]
    assert (done.code, len(Ranking.load(tmp_path / "r.json").problems)) == (0, 10)


def test_a_compile_error_carries_the_compilers_message(capsys, monkeypatch):
    use_kernels(monkeypatch, Faulty(2, before="nonsense()"), Faulty(1))
    right, broken = cli(capsys, "bench", "8x8x8", *ON_CPU, "--json").json["results"]
    assert (right["status"], broken["status"], "nonsense" in broken["reason"]) == (
        "ok",
        "compile_error",
        True,
    )


def test_a_device_that_stays_broken_ends_the_run_with_its_results_saved(
    capsys, monkeypatch, tmp_path
):
    use_kernels(monkeypatch, Faulty(2, before="if (m == 2) abort()"), Faulty(1))
    real_call, loads = Supervisor._call, []

    def call(supervisor, method, *arguments, **options):
        if method == "load":
            loads.append(method)
        if len(loads) > 2:
            raise WorkerLostError(Status.CRASHED, "a probe kernel gave a wrong answer")
        return real_call(supervisor, method, *arguments, **options)

    monkeypatch.setattr(Supervisor, "_call", call)
    done = cli(capsys, "bench", "1x8x8", "2x8x8", *ON_CPU, "-o", tmp_path / "r.json")
    assert (done.code, "cpu is not working" in done.err) == (3, True)
    assert [problem.m for problem in Ranking.load(tmp_path / "r.json").problems] == [1]


_HANGING_RUN = """
import sys
from cktune.cli.app import main
from cktune.tuning import candidates
from tests.faulty import Faulty
hang = 'if (m == 2) { symlink(std::to_string(getpid()).c_str(), "%s"); for (;;) pause(); }'
kernel = Faulty(before=hang % sys.argv[1])
kernel._body = "#include <string>\\n" + kernel._body
candidates.kernels_of_sets = lambda *_: [kernel]
main(sys.argv[2:])
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_worker_dies_with_the_run_and_finished_problems_are_kept(tmp_path, stop, code):
    marker, ranking = tmp_path / "pid", tmp_path / "r.json"
    command = [
        sys.executable,
        "-c",
        _HANGING_RUN,
        marker,
        "bench",
        "1x8x8",
        "2x8x8",
        *ON_CPU,
        "-o",
        ranking,
    ]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as run:
        wait_until(marker.is_symlink)
        worker = str(marker.readlink())
        assert running(worker)
        run.send_signal(stop)
        assert (run.wait(60), "Traceback" in run.stderr.read()) == (code, False)
    wait_until(lambda: not running(worker))
    assert len(Ranking.load(ranking).problems) == 1
