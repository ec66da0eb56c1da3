"""The dispatcher, `cktune.torch` and a bundle make one choice, on sizes that nobody tuned."""

import pytest

from cktune import Dispatcher, Problem
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.model.records import METHOD, VENDOR
from cktune.runtime.discovery import open_device
from tests.export.bundle.probe_requests import request
from tests.export.bundle.programs import PLAIN, SPLIT, export, ranking_of
from tests.support import cpu_kernel

N, K = 70, 45
SMALL = cpu_kernel(tile=(12, 32, 32))
TIMES_US = {
    2: {SMALL.id: 1.0, VENDOR: 1.5},
    16: {PLAIN.id: 2.0, VENDOR: 2.6},
    64: {VENDOR: 4.0, SMALL.id: 5.0},
    128: {SMALL.id: 9.0, VENDOR: 10.0},
    256: {SPLIT.id: 17.0, VENDOR: 21.0},
}
UNTUNED = [Problem(m, N, K, "fp32") for m in range(1, 256) if m not in TIMES_US]


@pytest.fixture(scope="module")
def ranking():
    """Its heuristic knows only PLAIN, so the other two come in as winners of nearby sizes."""
    ranking = ranking_of(open_device("cpu").model, {}, [PLAIN])
    for m, times in TIMES_US.items():
        problem = Problem(m, N, K, "fp32")
        ranking.entries[problem] = RankingEntry(str(problem), problem, METHOD, times)
    return ranking


def dispatched(ranking):
    dispatcher = Dispatcher(device="cpu")
    dispatcher.set_heuristic(ranking)
    return [dispatcher.select_kernel(problem).id for problem in UNTUNED]


def test_pytorch_takes_what_the_dispatcher_takes(ranking, monkeypatch):
    torch = pytest.importorskip("torch", reason="compares with cktune.torch")
    from cktune.torch import calls, linear, prepare, router

    monkeypatch.setattr(router, "_routers", {router.SHARED: router.Router()})
    prepare(ranking)
    for problem in UNTUNED:
        linear(torch.ones(problem.m, K), torch.ones(N, K))
    taken = {row.problem: row.kernel or VENDOR for row in calls()}
    expected = dispatched(ranking)
    assert {VENDOR, SMALL.id, PLAIN.id, SPLIT.id} == set(expected)
    assert [taken[problem] for problem in UNTUNED] == expected


def test_a_bundle_takes_what_a_dispatcher_with_no_library_takes(
    ranking, ask, tmp_path, monkeypatch
):
    monkeypatch.setattr("cktune.providers.default_call._libraries", lambda device: [])
    expected = dispatched(ranking)
    assert {SMALL.id, PLAIN.id, SPLIT.id} == set(expected)
    bundle = export(ranking, tmp_path / "bundle")
    assert ask(bundle, [request("select", problem) for problem in UNTUNED]) == expected
