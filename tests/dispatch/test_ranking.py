import csv
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from cktune import Dispatcher, InputError, NotComparableError, Problem, Ranking
from cktune.dispatch.ranking import merge_into
from cktune.export.csv_table import as_csv
from cktune.model.arch import DeviceModel
from cktune.model.records import Environment, Measurement, Record, Stage, Status
from cktune.runtime.discovery import open_device
from cktune.tuning.records import RecordWriter, read_records
from tests.support import assert_computes, cpu_kernel

HERE, PROBLEM, KERNEL = (
    open_device("cpu").model,
    Problem(20, 30, 40, "fp32", alpha=2, beta=1),
    cpu_kernel(),
)


def record(problem=PROBLEM, device=HERE, vendor_us=3.0, exact=True):
    def timed(name, time):
        return (Measurement(name, Status.OK, stage=Stage.FINAL, samples_us=(time,), time_us=time),)

    environment = Environment(device, "driver", "compiler", "vendor", "0")
    return Record(
        "p",
        1,
        problem,
        environment,
        "now",
        timed(KERNEL.id, 2.0),
        timed("vendor", vendor_us),
        exact,
        "m",
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ranking.json"


@pytest.mark.parametrize(
    ("vendor_us", "exact", "winner"),
    [(3.0, True, KERNEL.id), (2.0, True, "vendor"), (1.0, False, KERNEL.id)],
)
def test_the_vendor_is_dispatched_unless_ours_beat_it(path, vendor_us, exact, winner):
    merge_into(path, record(vendor_us=vendor_us, exact=exact))
    dispatcher = Dispatcher.from_ranking(path)
    selection = dispatcher.explain(PROBLEM)
    assert (selection.kernel.id, selection.source) == (winner, "exact")
    assert_computes(dispatcher.run, PROBLEM)


def test_without_the_vendor_library_the_next_entry_runs(path, monkeypatch):
    merge_into(path, record(vendor_us=1.0))
    monkeypatch.setattr("cktune.providers.default_call._libraries", lambda device: [])
    assert Dispatcher.from_ranking(path).select_kernel(PROBLEM).id == KERNEL.id


def test_concurrent_writers_lose_nothing_and_the_file_is_sorted(path):
    problems = [Problem(m, 8, 8) for m in range(40, 0, -1)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda problem: merge_into(path, record(problem)), problems))
    assert Ranking.load(path).problems == problems[::-1]


def test_an_unlike_device_is_refused_for_merging_and_warned_of_for_dispatch(path):
    merge_into(path, record(device=replace(HERE, compute_units=999)))
    before = path.read_bytes()
    with pytest.raises(NotComparableError, match="999 compute units"):
        merge_into(path, record())
    assert path.read_bytes() == before
    with pytest.warns(UserWarning, match="may not be the fastest") as warned:
        assert_computes(Dispatcher.from_ranking(path).run, PROBLEM)
    assert len(warned) == 1


def test_another_architecture_is_refused(path):
    merge_into(path, record(device=DeviceModel("H100", "sm90", 132)))
    with pytest.raises(NotComparableError, match="sm90"):
        Dispatcher.from_ranking(path, device="cpu")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "not a valid ranking"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "Upgrade cktune"),
        (lambda text: text.replace('"m": 20', '"m": "x"'), "whole number"),
        (lambda text: json.dumps({"mine": 1}), "not a cktune-ranking"),
    ],
)
def test_a_damaged_newer_or_foreign_file_is_left_whole(path, damage, message):
    merge_into(path, record())
    path.write_text(before := damage(path.read_text()))
    with pytest.raises(InputError, match=message):
        merge_into(path, record())
    assert path.read_text() == before


def test_records_read_back_and_a_torn_last_line_costs_only_itself(tmp_path):
    writer = RecordWriter(tmp_path)
    writer.append(record())
    with writer.path.open("a") as file:
        file.write('{"format": "cktune-rec')
    with pytest.warns(UserWarning, match="line 2 is unfinished"):
        assert list(read_records(tmp_path)) == [record()]


def test_a_ranked_kernel_that_is_later_caught_out_leaves_the_ranking(path):
    merge_into(path, record())
    merge_into(path, replace(record(), measurements=(Measurement(KERNEL.id, Status.WRONG, "why"),)))
    assert Ranking.load(path)(PROBLEM) == ["vendor"]


def test_a_run_that_did_not_time_the_vendor_does_not_displace_it(path):
    merge_into(path, record(vendor_us=1.0))
    merge_into(path, replace(record(), vendor=()))
    assert Ranking.load(path)(PROBLEM) == ["vendor", KERNEL.id]


@pytest.mark.parametrize("own_kernel_runs", [True, False])
@pytest.mark.parametrize("excused", [True, False])
def test_a_vendor_that_is_proven_wrong_loses_its_lead(path, excused, own_kernel_runs):
    merge_into(path, record(vendor_us=1.0))
    failed = replace(record(), vendor=(Measurement("vendor", Status.WRONG, excused=excused),))
    if not own_kernel_runs:
        failed = replace(failed, measurements=(Measurement("other", Status.WRONG),))
    merge_into(path, failed)
    assert Ranking.load(path)(PROBLEM) == (["vendor", KERNEL.id] if excused else [KERNEL.id])


@pytest.mark.parametrize(
    ("vendor_us", "order"),
    [(1.0, ["vendor", "user_mine", KERNEL.id]), (3.0, [KERNEL.id, "vendor", "user_mine"])],
)
def test_a_users_kernel_behind_the_vendor_survives_a_run_without_its_set(path, vendor_us, order):
    first = record(vendor_us=1.0)
    mine = replace(first.measurements[0], kernel="user_mine")
    merge_into(path, replace(first, measurements=(mine,)))
    merge_into(path, record(vendor_us=vendor_us))
    assert Ranking.load(path)(PROBLEM) == order


def test_a_kernel_with_no_time_has_an_empty_cell_in_the_csv(path):
    merge_into(path, record(vendor_us=1.0))
    merge_into(path, replace(record(), vendor=(), method="another"))
    rows = csv.DictReader(as_csv(Ranking.load(path)).splitlines())
    assert {row["kernel"]: row["time_us"] for row in rows} == {"vendor": "", KERNEL.id: "2.0"}


def test_problems_that_differ_in_one_field_have_entries_of_their_own(path):
    changes = {}, {"b_dtype": "bf8"}, {"lda": 80}, {"scale": "row"}, {"out_dtype": "bf16"}
    problems = [Problem(64, 64, 64, "fp8", batch=2, **c) for c in (*changes, {"broadcast": "b"})]
    for problem in problems:
        merge_into(path, replace(record(), problem=problem))
    assert set(Ranking.load(path).problems) == set(problems)
    assert len(set(problems)) == 6
