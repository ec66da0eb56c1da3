"""A provider that is written in this file alone is measured, ranked, dispatched and gated."""

import ctypes
import json
import math
import os
import time

import numpy as np
import pytest

from cktune import Dispatcher, Problem, Ranking
from cktune.kernels.candidate import Candidate
from cktune.model.origin import Origin
from cktune.providers import registry
from cktune.providers.library_call import LibraryCall
from cktune.providers.provider import Provider
from cktune.runtime.executable import Executable
from tests.faulty import Faulty, use_kernels
from tests.support import assert_computes, cli

PROBLEM, WORKLOAD = Problem(12, 8, 16, "fp32"), "12x8x16,dtype=fp32"


class Toy(Provider):
    """A library whose kernels are numbered: 0 is wrong, 1 is quick, and 2 is slow."""

    origin = Origin("toy", is_library=True, screened_in_bulk=True, ids_outlive_upgrades=False)

    def versions(self, device):
        return {"build": os.environ.get("TOY_BUILD", "a")}

    def resolve(self, kernel_id, arch):
        known = kernel_id in ("toy:0", "toy:1", "toy:2")
        return ToyKernel(kernel_id, arch, self.origin) if known else None

    def discover(self, problem, device, alignments):
        return [self.resolve(f"toy:{number}", device.model.arch) for number in range(3)]


class ToyKernel(LibraryCall):
    def why_not(self, problem):
        is_plain = problem == Problem(*problem.product[:3], "fp32")
        return None if is_plain else "it takes only plain fp32 GEMMs"

    def executable(self, problem, device, alignments):
        m, n, k = problem.m, problem.n, problem.k

        def launch(addresses, stream):
            a, b, c = map(matrix_at, addresses, [(m, k), (n, k), (m, n)])
            if self.id == "toy:0":
                c[...] = 0
                return
            np.matmul(a, b.T, out=c)
            if self.id == "toy:2":
                time.sleep(0.003)

        return Executable([launch])


def matrix_at(address, shape):
    memory = (ctypes.c_float * (shape[0] * shape[1])).from_address(address)
    return np.frombuffer(memory, np.float32).reshape(shape)


@pytest.fixture(autouse=True)
def _toy(monkeypatch):
    monkeypatch.setenv("TOY_BUILD", "a")
    registry.register(toy := Toy())
    yield
    registry.providers().remove(toy)


OURS = Faulty(1, before="usleep(1000)")
BOTH = "--device=cpu", "--provider=cktune", "--provider=toy"


@pytest.fixture
def benched(capsys, monkeypatch, tmp_path):
    """The ranking's path, and the output of the run that made it."""
    use_kernels(monkeypatch, OURS)
    done = cli(capsys, "bench", WORKLOAD, *BOTH, "-o", tmp_path / "r.json", "--json")
    assert done.code == 0, done.err
    return tmp_path / "r.json", done.json


def test_its_best_right_kernel_is_ranked_reported_and_dispatched(capsys, monkeypatch, benched):
    path, document = benched
    ours, *theirs = document["results"]
    assert (ours["provider"], ours["vendor_time_us"]) == ("cktune", theirs[0]["time_us"])
    assert [(row["kernel"], row["provider"], row["status"]) for row in theirs] == [
        ("toy:1", "toy", "ok"),
        ("toy:2", "toy", "ok"),
        ("toy:0", "toy", "wrong"),
    ]
    assert document["vendor_ratio_geomean"] == pytest.approx(ours["vendor_ratio"])
    assert Ranking.load(path).measured(PROBLEM) == ["toy:1", OURS.id]
    (record,) = map(json.loads, next(path.with_suffix(".records").glob("*.jsonl")).open())
    assert (record["version"], record["versions"]) == (2, {"toy": {"build": "a"}})
    assert json.loads(path.read_text())["version"] == 2
    assert cli(capsys, "report", path, "--json").json["results"][0]["provider"] == "toy"
    assert "provider toy" in cli(capsys, "doctor", "--device=cpu").out

    dispatcher = Dispatcher.from_ranking(path)
    assert dispatcher.select_kernel(PROBLEM).id == "toy:1"
    assert_computes(dispatcher.run, PROBLEM)

    # A run without the provider leaves its winner in place, with the version that it needs.
    cli(capsys, "bench", WORKLOAD, "--device=cpu", "--no-vendor", "-o", path)
    assert Dispatcher.from_ranking(path).select_kernel(PROBLEM).id == "toy:1"
    monkeypatch.setenv("TOY_BUILD", "b")
    selection = Dispatcher.from_ranking(path).explain(PROBLEM)
    assert selection.kernel.id == OURS.id
    assert "another version of toy" in dict(selection.skipped)["toy:1"]


def test_the_gate_judges_what_the_dispatcher_would_run(capsys, monkeypatch, tmp_path, benched):
    (path, _), baseline = benched, tmp_path / "baseline.json"
    options = "--device=cpu", "--json"
    done = cli(capsys, "gate", "record", WORKLOAD, "--ranking", path, "-o", baseline, *options)
    assert [(row["kernel"], row["provider"]) for row in done.json["results"]] == [("toy:1", "toy")]
    check = "gate", "check", baseline, "--threshold=200%", *options
    assert cli(capsys, *check).code == 0
    assert cli(capsys, "gate", "check", baseline, "--static").code == 0

    path.write_text(path.read_text().replace("toy:1", "toy:2"))
    done = cli(capsys, *check)
    assert (done.code, done.json["verdict"]) == (1, "slower")

    monkeypatch.setenv("TOY_BUILD", "b")
    done = cli(capsys, *check)
    assert (done.code, "build was a and is now b" in " ".join(done.err.split())) == (4, True)


def test_it_is_listed_verified_tuned_and_gated_by_name(capsys, tmp_path):
    alone = "--provider=toy", "--json"
    listed = cli(capsys, "list", "--arch=cpu", "--problem", WORKLOAD, *alone).json["kernels"]
    assert [row["id"] for row in listed] == ["toy:0", "toy:1", "toy:2"]
    alone = "--device=cpu", *alone
    done = cli(capsys, "verify", WORKLOAD, *alone)
    assert (done.code, [row["status"] for row in done.json["results"]]) == (
        1,
        ["ok", "ok", "wrong"],
    )
    assert "--kernel=toy:0" in done.json["results"][2]["reproduce"]
    done = cli(capsys, "tune", WORKLOAD, "-o", tmp_path / "r.json", *alone)
    assert (done.code, done.json["winners"][0]["kernel"]) == (0, "toy:1")
    done = cli(capsys, "gate", "record", WORKLOAD, "-o", tmp_path / "baseline.json", *alone)
    assert done.json["results"][0]["kernel"] == "toy:1"
    done = cli(capsys, "gate", "check", tmp_path / "baseline.json", "--threshold=200%", "--json")
    assert (done.code, done.json["results"][0]["kernel"]) == (0, "toy:1")


class CompiledLibrary(Provider):
    """A library of source, which is worth compiling only if it is named or the budget is long."""

    origin = Origin("headers", is_library=True)

    def joins(self, named, budget_seconds=math.nan):
        return self.name in named or (not named and budget_seconds >= 3600)

    def resolve(self, kernel_id, arch):
        return Instance(kernel_id, arch)

    def candidates(self, problem, target):
        return [Instance(name, target.arch) for name in ("headers:sound", "headers:broken")]


class Instance(Candidate):
    origin = CompiledLibrary.origin

    def __init__(self, kernel_id, arch):
        self.id, self.name, self.arch = kernel_id, kernel_id, arch
        self._kernel = Faulty(2, before="nonsense" if kernel_id == "headers:broken" else "")

    def why_not(self, problem):
        return self._kernel.why_not(problem)

    def source(self, problem=None):
        return self._kernel.source(problem)

    def build(self, problem, alignments, code):
        return self._kernel.build(problem, alignments, code)


def test_a_library_of_source_is_compiled_by_the_pool_and_gated_with_its_code(capsys, tmp_path):
    registry.register(library := CompiledLibrary())
    try:
        assert (library in registry.chosen((), 600), library in registry.chosen((), 7200)) == (0, 1)
        ranking, baseline = tmp_path / "r.json", tmp_path / "baseline.json"
        for command in ("tune", "bench"):
            options = "--device=cpu", "--provider=headers", "-o", ranking, "--json"
            rows = cli(capsys, command, WORKLOAD, *options).json["results"]
            assert [(row["provider"], row["status"]) for row in rows] == [
                ("headers", "ok"),
                ("headers", "compile_error"),
            ]
        dispatcher = Dispatcher.from_ranking(ranking)
        assert dispatcher.select_kernel(PROBLEM).id == "headers:sound"
        assert_computes(dispatcher.run, PROBLEM)
        cli(
            capsys, "gate", "record", WORKLOAD, "--ranking", ranking, "-o", baseline, "--device=cpu"
        )
        assert json.loads(baseline.read_text())["code"]
        assert cli(capsys, "gate", "check", baseline, "--threshold=200%").code == 0
    finally:
        registry.providers().remove(library)
