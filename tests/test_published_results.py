"""What `results/` publishes is consistent. No other test reads that folder."""

import statistics

import pytest

from benchmarks.own_speedups import speedups
from benchmarks.training_sweep import representative
from cktune.dispatch.ranking import Ranking, merge_into, shipped_ranking
from cktune.kernels.key import KernelKey
from cktune.tuning.fitting import efficiency
from cktune.tuning.records import read_records, records_beside
from cktune.tuning.timings import timings_of
from tests.support import ROOT

RESULTS = ROOT / "results"


@pytest.fixture(scope="module")
def swept():
    return [x for card in ("h200", "h100") for x in read_records(RESULTS / card / "sweeps")]


def measured_rankings():
    paths = [path for path in RESULTS.glob("*/*.json") if not path.name.startswith("shipped")]
    assert paths
    return paths


def test_the_published_rankings_follow_from_the_published_records(tmp_path):
    for published in measured_rankings():
        rebuilt = tmp_path / f"{published.parent.name}-{published.name}"
        for record in read_records(records_beside(published)):
            merge_into(rebuilt, record)
        assert rebuilt.read_text() == published.read_text()


def test_the_shipped_entries_are_published_ones_and_their_ids_parse():
    published = [
        entry for path in measured_rankings() for entry in Ranking.load(path).entries.values()
    ]
    shipped = shipped_ranking("sm90").entries.values()
    assert shipped
    for entry in shipped:
        assert entry in published
        for name in entry.without_libraries:
            assert KernelKey.parse(name, "sm90").id == name


def test_the_random_problems_were_not_fitted_on_and_count_by_their_latest_records(swept):
    untuned, tuned = (
        list(read_records(RESULTS / f"h100/{name}.records")) for name in ("random", "random_worst")
    )
    before, after = speedups(untuned), speedups([*tuned, *untuned])
    assert after == before | speedups(tuned) != before
    assert not before.keys() & shipped_ranking("sm90").entries.keys()
    fitted_on = {representative(record.problem) for record in swept}
    assert not fitted_on & set(map(representative, before))


def test_the_shipped_heuristic_agrees_with_the_published_records(swept):
    timings = timings_of(swept[::8])
    efficiencies = list(efficiency(shipped_ranking("sm90").model, timings))
    assert len(efficiencies) > 1000
    assert statistics.mean(efficiencies) > 0.96
    assert statistics.quantiles(efficiencies, n=100)[0] > 0.8
