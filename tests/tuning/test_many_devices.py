"""Several devices, several writers, and a real Dask cluster on this machine."""

import json
import math
import subprocess
import sys
from contextlib import ExitStack

import pytest

from cktune import DeviceError, NotComparableError, Problem, Ranking
from cktune.model.arch import DeviceModel
from cktune.model.records import Environment, Record
from cktune.model.workload import NamedProblem
from cktune.tuning.fleet import alike, tune_all
from cktune.tuning.records import read_records
from cktune.tuning.schedule import Schedule
from tests.measure.test_isolation import running, wait_until
from tests.own_kernels import host_source, write_set
from tests.support import ROOT, cli

H100, H200 = DeviceModel("H100", "sm90", 132), DeviceModel("H200", "sm90", 132)


class Card:
    def __init__(self, label, fatal=()):
        self.label, self.fatal, self.closed = label, fatal, False

    def tune(self, job):
        if job.item.problem.m in self.fatal:
            raise DeviceError("it fell off the bus")
        return Record(self.label, 1, job.item.problem, Environment(H100, "", "", None, ""), "", ())

    def close(self):
        self.closed = True


def finished(*cards):
    workload = [NamedProblem(str(m), Problem(m, 8, 8)) for m in range(1, 7)]
    schedule = Schedule(workload, Ranking(H100), [], math.inf)
    return sorted(record.problem.m for _, record in tune_all(cards, schedule, lambda _: None))


def test_a_lost_card_hands_its_problem_on_and_a_deadly_problem_is_given_up():
    cards = Card("a", fatal=range(9)), Card("b")
    with pytest.warns(UserWarning, match="Lost a"):
        assert finished(*cards) == [1, 2, 3, 4, 5, 6]
    with pytest.warns(UserWarning, match="Lost"):
        assert finished(*(Card(name, fatal=[6]) for name in "abc")) == [1, 2, 3, 4, 5]
    with pytest.raises(DeviceError):
        finished(Card("a", fatal=[3]))
    assert all(card.closed for card in cards)


def test_unlike_devices_are_never_mixed():
    devices = {"0": H200, "1": H100, "2": H100}
    with pytest.warns(UserWarning, match="Leaving out"):
        assert [list(alike(devices, wanted)) for wanted in (None, H200)] == [["1", "2"], ["0"]]
    with pytest.raises(NotComparableError):
        alike({"0": H100}, H200)


_WRITER = """
import os, pathlib, sys
from cktune import Problem
from cktune.dispatch.ranking import merge_into
from cktune.tuning.records import RecordWriter
from dataclasses import replace
from tests.gate.test_compare import run
folder, index = pathlib.Path(sys.argv[1]), int(sys.argv[2])
writer = RecordWriter(folder / "r.records")
for record in run(index, 10).values():
    record = replace(record, problem=Problem(record.problem.m, 1 + index, 8))
    writer.append(record)
    if index == 3 and record.problem.m == 5:
        os.truncate(writer.path, writer.path.stat().st_size - 100)
        os.kill(os.getpid(), 9)
    merge_into(folder / "r.json", record)
"""


def test_eight_writers_share_a_folder_and_one_is_killed_in_mid_write(tmp_path):
    command = [sys.executable, "-c", _WRITER, tmp_path]
    writers = [subprocess.Popen([*command, str(index)], cwd=ROOT) for index in range(8)]
    assert [writer.wait() for writer in writers] == [0, 0, 0, -9, 0, 0, 0, 0]
    stored = {record.problem for record in read_records(tmp_path / "r.records")}
    assert (len(stored), set(Ranking.load(tmp_path / "r.json").problems)) == (74, stored)


@pytest.fixture
def cluster(tmp_path):
    pytest.importorskip("distributed", reason="needs the cluster extra")
    with ExitStack() as cleanup:

        def dask(*arguments):
            local = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
            process = subprocess.Popen([sys.executable, "-m", "dask", *arguments, *local], cwd=ROOT)
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            return process

        dask("scheduler", "--port=0", f"--scheduler-file={(note := tmp_path / 'scheduler.json')}")
        wait_until(lambda: note.exists() and note.read_text().endswith("}"))
        address = json.loads(note.read_text())["address"]
        options = "--nthreads=1", "--no-nanny", f"--local-directory={tmp_path}"
        workers = [dask("worker", address, *options) for _ in range(2)]
        with sys.modules["distributed"].Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, workers


def test_a_dask_worker_that_is_killed_costs_only_its_current_problem(cluster, tmp_path, capsys):
    (address, workers), marker = cluster, tmp_path / "victim"
    once = f'm == 3 && !symlink(std::to_string(getpid()).c_str(), "{marker}")'
    text = host_source(before=f"if ({once}) {{ kill(getppid(), SIGKILL); for (;;) pause(); }}")
    path = write_set(tmp_path, f"#include <csignal>\n#include <string>\n{text}")
    options = "--dtype=fp32", "--device=cpu", "--set", path, "-o", tmp_path / "r.json"
    done = cli(capsys, "tune", *(f"{m}x8x8" for m in range(1, 6)), *options, "--scheduler", address)
    assert (done.code, done.err.count("Lost tcp://127.0.0.1")) == (0, 1), done.err
    assert {worker.poll() for worker in workers} == {None, -9}
    assert sorted(r.problem.m for r in read_records(tmp_path / "r.records")) == [1, 2, 3, 4, 5]
    wait_until(lambda: not running(str(marker.readlink())))
