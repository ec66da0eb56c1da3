"""Folders of records that hold damage, stray files, or the times of several methods."""

import gzip
import json
import tracemalloc
from dataclasses import replace

import pytest

from cktune import InputError, NotComparableError, Problem, Ranking
from cktune.dispatch.ranking import merge_into
from cktune.model.arch import DeviceModel
from cktune.model.records import (
    BACK_TO_BACK,
    METHOD,
    Environment,
    Measurement,
    Record,
    Stage,
    Status,
)
from cktune.tuning import merging
from cktune.tuning.records import RecordWriter, read_like, read_records
from cktune.tuning.timings import timings_of
from tests.support import CPU, cli, cpu_kernel

DEVICE = DeviceModel("test", CPU, 2)
FIRST, SECOND = cpu_kernel().id, cpu_kernel(tile=(48, 64, 64)).id
APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        \n\xff\xfe"


def timed(kernel, time_us):
    return Measurement(kernel, Status.OK, None, None, Stage.FINAL, 1, (time_us,) * 7, time_us)


def record(m=8, method=METHOD, timestamp="2", time_us=10.0):
    environment = Environment(DEVICE, "", "", "NumPy", "0.1")
    kernels = timed(FIRST, time_us), timed(SECOND, 2 * time_us)
    problem, vendor = Problem(m, 8, 8, "fp32"), (timed("vendor", 5.0),)
    return Record(f"p{m}", 1, problem, environment, timestamp, kernels, vendor, True, method)


def line(stored, **changes):
    return json.dumps(stored.to_json() | changes).encode() + b"\n"


def store(folder, *records):
    writer = RecordWriter(folder)
    for each in records:
        writer.append(each)
    return writer.path


@pytest.mark.parametrize(
    "damage",
    [
        line(record())[:90] + b"\n",
        b"\x00\xff\x00\n",
        b"[1]\n",
        b"[" * 100_000 + b"\n",
        line(record(), problem=None),
        line(record(), count="many"),
        line(record()).replace(b"[10.0,", b'["10.0",'),
        line(record()).replace(b"[10.0,", b"[NaN,"),
        line(record()).replace(b'"NumPy"', b"1"),
    ],
    ids=range(9),
)
def test_a_damaged_line_costs_only_itself_and_is_named(tmp_path, damage):
    (tmp_path / "a.jsonl").write_bytes(line(record(1)) + damage + line(record(2)))
    with pytest.warns(UserWarning, match=r"a\.jsonl, line 2.*skipped"):
        assert list(read_records(tmp_path)) == [record(1), record(2)]


def test_a_cut_gzip_file_keeps_its_whole_lines_and_the_other_files(tmp_path):
    whole, cut = (gzip.compress(line(record(m))) for m in (1, 2))
    (tmp_path / "a.jsonl.gz").write_bytes(whole + cut[:40])
    (tmp_path / "b.jsonl").write_bytes(line(record(3)))
    with pytest.warns(UserWarning, match=r"a\.jsonl\.gz, after line 1, cannot be read"):
        assert list(read_records(tmp_path)) == [record(1), record(3)]


def test_commands_pass_over_stray_files_and_damage_and_say_which(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    merge_into(tmp_path / "r.json", record())
    store(folder := tmp_path / "r.records", record())
    (folder / "._x.jsonl").write_bytes(APPLE_DOUBLE)
    (folder / "torn.jsonl").write_bytes(b'{"format": "cktune-rec\n')
    for command in (
        "report r.json",
        "merge r.records -o merged.json",
        "tune 8x8x8 --dtype=fp32 --device=cpu --records r.records -o new.json --dry-run",
    ):
        done = cli(capsys, *command.split())
        assert done.code == 0, done.err
        assert ("._x.jsonl" in done.err, "torn.jsonl, line 1" in done.err) == (True, True)
    assert not (tmp_path / "merged.records/._x.jsonl").exists()


def test_compare_does_not_pass_on_part_of_a_run(tmp_path, capsys):
    with store(tmp_path / "old", record(1)).open("ab") as file:
        file.write(line(record(2))[:90] + b"\n")
    store(tmp_path / "new", record(1), record(2, time_us=99.0))
    done = cli(capsys, "compare", tmp_path / "old", tmp_path / "new")
    assert (done.code, "line 2" in done.err) == (2, True)


def test_a_record_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(line(record(), version=99))
    with pytest.raises(InputError, match="Upgrade cktune"):
        list(read_records(tmp_path))


def test_an_overlong_line_is_skipped_without_being_held_in_memory(tmp_path):
    long_line = gzip.compress(b"x" * (1 << 20)) * 200
    (tmp_path / "a.jsonl.gz").write_bytes(long_line + gzip.compress(b"\n" + line(record())))
    tracemalloc.start()
    try:
        with pytest.warns(UserWarning, match="line 1 has over 16,777,216 bytes"):
            assert list(read_records(tmp_path)) == [record()]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 64 << 20


def test_a_file_of_endless_junk_is_given_up(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"\n" * (1 << 20)) * 20)
    with pytest.warns(UserWarning, match="not a file of records"):
        assert list(read_records(tmp_path)) == []


def test_a_record_too_long_to_read_back_is_not_written(tmp_path):
    with pytest.raises(InputError, match="the limit is"):
        store(tmp_path, replace(record(), name="x" * (17 << 20)))
    assert not list(tmp_path.iterdir())


def test_a_search_resumes_only_from_todays_method(tmp_path):
    store(tmp_path, record(1, BACK_TO_BACK), record(2))
    assert read_like(tmp_path, DEVICE) == [record(2)]


def test_an_entry_merged_from_records_has_the_times_of_one_method(tmp_path):
    store(tmp_path, record(method=BACK_TO_BACK, timestamp="1"), replace(record(), vendor=()))
    (entry,) = merging.ranking_of(tmp_path).entries.values()
    assert (entry.method, entry.times_us) == (METHOD, {"vendor": 0, FIRST: 10, SECOND: 20})


def test_a_fit_takes_the_times_of_one_method_and_the_faults_of_all():
    earlier = [record(m, BACK_TO_BACK, "1") for m in (1, 2)]
    wrong = Measurement(SECOND, Status.WRONG, "why")
    today = replace(record(1), measurements=(timed(FIRST, 77.0), wrong))
    with pytest.warns(UserWarning, match=f"by {BACK_TO_BACK}, and not .* by {METHOD}"):
        method, comparable = merging.one_method([*earlier, today])
    times = list(timings_of(comparable).values())
    assert (method, times) == (BACK_TO_BACK, [{FIRST: 10}, {FIRST: 10, SECOND: 20}])
    with pytest.raises(NotComparableError):
        merging.one_method([today, record(method="tile_engine")])


def test_a_fit_on_earlier_records_keeps_an_entry_of_todays_method(tmp_path, capsys):
    pytest.importorskip("sklearn", reason="needs the fit extra")
    merge_into(ranking := tmp_path / "r.json", record())
    store(tmp_path / "old", record(method=BACK_TO_BACK, time_us=1.0))
    assert cli(capsys, "fit", tmp_path / "old", "-o", ranking).code == 0
    (entry,) = Ranking.load(ranking).entries.values()
    assert (entry.method, entry.times_us[FIRST]) == (METHOD, 10)


def test_compare_passes_over_a_ranked_kernel_that_has_no_time(tmp_path, capsys):
    merge_into(ranking := tmp_path / "r.json", record(method=BACK_TO_BACK))
    merge_into(ranking, replace(record(), vendor=()))
    done = cli(capsys, "compare", ranking, ranking, "--threshold=50%", "--json")
    assert (done.code, done.json["results"][0]["time_us"]) == (0, 10)
