"""`cktune.torch.tune`. The search and the clock are scripted, except in the last two tests."""

import math
import subprocess

import pytest

from cktune import InputError, Ranking
from cktune.runtime.executable import Executable
from cktune.workloads.reader import read_workloads
from tests.pytorch.samples import (
    PLAIN,
    K,
    layer_problem,
    patch_always,
    ranking_of,
    taken,
    torch,
    whole,
    whole_layer,
)

ck = pytest.importorskip("cktune.torch")
nn = torch.nn

PROBLEM = layer_problem(8)


@pytest.fixture
def model():
    return nn.Sequential(whole_layer(bias=False), nn.Dropout()).requires_grad_(False)


@pytest.fixture
def tune(model, monkeypatch, tmp_path):
    """Takes the milliseconds of the default patch and of `always`. The unpatched model takes 10."""
    from cktune.torch import tuning

    x = whole(8, K)

    def run():
        y = model(x)
        return {"y": y, "attention": [y[None] @ y[None].mT]}

    def tune(default_ms, always_ms, winner=PLAIN):
        def search(workload, path, budget, device):
            workload.save(shapes := tmp_path / "shapes.csv")
            problems = [item.problem for item in read_workloads([str(shapes)])]
            path.write_text(ranking_of(dict.fromkeys(problems, winner)).text())

        def times(sides, devices, rounds, seconds):
            return [each * rounds for each in ([10, 10], default_ms, always_ms)]

        monkeypatch.setattr(tuning, "search", search)
        monkeypatch.setattr(tuning, "interleaved_times", times)
        return ck.tune(model, run, ranking=tmp_path / "ranking.json")

    return tune


@pytest.mark.parametrize(
    ("default_ms", "always_ms", "patched", "always", "speedup"),
    [
        ([10, 10], [11, 11], False, False, 1),
        ([8, 10.5], [8, 10.5], False, False, 1),
        ([10, 10], [8, 8], True, True, 1.25),
        ([8, 8], [7, 9], True, False, 1.25),
        ([8, 8], [5, 5], True, True, 2),
    ],
)
def test_the_patch_is_kept_only_where_it_is_clearly_faster(
    model, tune, default_ms, always_ms, patched, always, speedup
):
    result = tune(default_ms, always_ms)
    assert (result.patched, result.always, result.speedup) == (patched, always, speedup)
    assert result.problems == {PROBLEM: 1}
    assert [each.error for each in result.comparisons.values()] == [0, 0]
    assert str(result).startswith("Patched" if patched else "Not patched")
    assert (type(model[0]) is not nn.Linear) == patched
    if always:
        before = taken(model)[PROBLEM, PLAIN]
        model(whole(8, K))
        assert taken(model) == {(PROBLEM, PLAIN): before + 1}


def test_a_faster_patch_with_wrong_outputs_is_dropped(model, tune, monkeypatch):
    def with_b_for_a(executable, addresses, stream, launch=Executable.launch):
        launch(executable, (addresses[1], *addresses[1:]), stream)

    monkeypatch.setattr(Executable, "launch", with_b_for_a)
    result = tune([5, 5], [5, 5])
    assert "outputs differ" in result.reason
    assert type(model[0]) is nn.Linear


def test_where_the_vendor_wins_nothing_is_timed(model, tune):
    result = tune([5, 5], [5, 5], winner="vendor")
    assert (result.patched, result.comparisons) == (False, {})
    assert type(model[0]) is nn.Linear


def test_outputs_are_compared_in_every_kind_of_value():
    from cktune.torch.comparing import relative_error

    for expected, found, error in (
        ([3e30, 4e30, -math.inf, math.nan], [3e30, 3e30, -math.inf, math.nan], 0.2),
        ([1.0, 2.0], [1.0, math.nan], math.inf),
        ([1.0, math.inf], [1.0, 2.0], math.inf),
        ([0.0], [1.0], math.inf),
        ([1, 2, 3, 4], [1, 2, 3, 5], 0.25),
        ([1.0], [1.0, 1.0], math.inf),
    ):
        assert relative_error([torch.tensor(expected)], [torch.tensor(found)]) == pytest.approx(
            error
        )


def test_mistakes_are_named_and_leave_the_model_as_it_was(model, tmp_path):
    x, counter, path = whole(8, K), iter(range(1, 100)), tmp_path / "ranking.json"
    patch_always(model, ranking_of({PROBLEM: PLAIN}))
    for message, run, options in (
        ("not a Tensor", x, {}),
        ("called no layer", lambda: x, {}),
        ("returned no tensor", lambda: model(x).sum().item(), {}),
        ("the same each time", lambda: model(x) * next(counter), {}),
        ("rounds is 2", lambda: model(x), {"rounds": 2}),
        ("tolerance is nan", lambda: model(x), {"tolerance": math.nan}),
        ("needs a model on a GPU", lambda: model(x), {"graph": True}),
        ("budget is 'soon'", lambda: model(x), {"budget": "soon"}),
    ):
        with pytest.raises(InputError, match=message):
            ck.tune(model, run, ranking=path, **options)
    assert not path.exists()
    model(x)
    assert taken(model) == {(PROBLEM, PLAIN): 1}


def test_a_real_search_writes_the_ranking(model, tmp_path, monkeypatch):
    def among_one_kernel(command, run=subprocess.run, **options):
        is_search = command[1:4] == ["-m", "cktune", "tune"]
        return run([*command, f"--set={kernels}"] if is_search else command, **options)

    kernels = tmp_path / "kernels.toml"
    kernels.write_text('[[kernels]]\ndtype = "fp32"\nlayout = "rcr"\ntile = "48x64x32"\n')
    monkeypatch.setattr(subprocess, "run", among_one_kernel)
    x, path = whole(8, K), tmp_path / "ranking.json"
    expected = model.eval()(x)
    result = ck.tune(model, lambda: model(x), ranking=path, rounds=6)
    assert Ranking.load(path).problems == list(result.problems) == [PROBLEM]
    assert torch.equal(model(x), expected)
