"""`report`, `bench` and `tune` claim no more than the samples show."""

import json
import shutil
from dataclasses import replace

import pytest
from rich.console import Console

from cktune import Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.model.records import IMPORTED, METHOD, VENDOR, Stage
from cktune.report import results, tables
from cktune.tuning.records import RecordWriter, read_records, records_beside
from tests.own_kernels import write_set
from tests.report.test_report import record, store, timed
from tests.support import RELEASED, cli

ON_CPU = "--dtype=fp32", "--device=cpu"


def with_ratios(stored, low, high):
    """The record, with samples of the vendor's that give its speed-up this interval."""
    ours, (vendor,) = stored.best.time_us, stored.vendor
    samples = ours * low, *[vendor.time_us] * 5, ours * high
    return replace(stored, vendor=(replace(vendor, samples_us=samples),))


NOISY = with_ratios(record("noisy", 1, 10, 100, 227), 0.05, 16.7)
WIN = with_ratios(record("win", 2, 10, 50, 100), 1.6, 2.5)
LOSS = with_ratios(record("loss", 3, 10, 200, 100), 0.4, 0.8)


def store_with_kernels_first(path, *records):
    """As where the vendor cannot be dispatched, or in a ranking that went by medians alone."""
    writer, entries = RecordWriter(records_beside(path)), []
    for each in records:
        writer.append(each)
        times = {"mine": each.best.time_us, VENDOR: each.vendor[0].time_us}
        entries.append(RankingEntry(each.name, each.problem, each.method, times))
    path.write_text(Ranking(records[0].environment.device, entries).text())
    return path


def headline(capsys, ranking):
    return cli(capsys, "report", ranking).out.splitlines()[0]


def markdown(capsys, ranking):
    assert cli(capsys, "report", ranking, "-o", ranking.with_suffix(".md")).code == 0
    return ranking.with_suffix(".md").read_text()


def test_a_speed_up_whose_interval_holds_1_is_a_tie_and_saves_nothing(capsys, tmp_path):
    ranking = store_with_kernels_first(tmp_path / "r.json", NOISY)
    done = cli(capsys, "report", ranking, "--json").json
    assert (done["saved_us"], done["results"][0]["saved_us"]) == (0, 0)
    assert headline(capsys, ranking) == "No clear saving in GEMM time (range -1,900.0% to 94.0%)."
    page = markdown(capsys, ranking)
    assert "faster on 0, tied on 1 and slower on 0 of 1" in page
    assert ("| tie | 0.050 to 16.700 |" in page, "2.27x" in page) == (True, False)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (WIN, "Tuning saves 50.0% of your GEMM time (range 37.5% to 60.0%)."),
        (
            LOSS,
            "These kernels take 100.0% more GEMM time than the vendor library "
            "(range 25.0% to 150.0%).",
        ),
        (
            replace(WIN, count=1),
            "Unweighted: 2.00x the vendor library's speed (range 1.60x to 2.50x).",
        ),
        (
            replace(NOISY, count=1),
            "Unweighted: no clear difference from the vendor library's speed "
            "(range 0.05x to 16.70x).",
        ),
    ],
)
def test_the_headline_has_a_range(capsys, tmp_path, stored, expected):
    assert headline(capsys, store_with_kernels_first(tmp_path / "r.json", stored)) == expected


def test_a_problem_that_the_vendor_serves_adds_nothing_to_the_range(capsys, tmp_path):
    done = cli(capsys, "report", store(tmp_path / "r.json", WIN, LOSS), "--json").json
    assert (done["saved_us"], done["saved_range_us"]) == (500, [375, 600])
    assert [row["vendor_result"] for row in done["results"]] == ["win", "loss"]
    assert headline(capsys, store(tmp_path / "s.json", LOSS)).startswith("Tuning saves none")


def test_without_records_no_win_is_claimed_and_failures_are_unknown(capsys, tmp_path):
    ranking = store(tmp_path / "r.json", WIN)
    shutil.rmtree(records_beside(ranking))
    page = markdown(capsys, ranking)
    for words in ("no range", "faster on 0,", "1 have no interval", "Failures\n\nNot known"):
        assert words in page


def summary(*records):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(tables.bench_table(records, 1))
    return capture.get()


def test_the_summary_of_a_run_counts_ties_as_ties():
    text = summary(NOISY, WIN, LOSS)
    assert "faster on 1, tied on 1 and slower on 1 of 3" in text
    assert (" tie " in text, "2.27x" in text, "no clear difference" in text) == (True, False, True)
    assert "geometric mean 2.000x (range 1.600x to 2.500x)" in summary(WIN)
    document = results.document(WIN.environment.device, [NOISY, WIN, LOSS])
    outcomes = [row["vendor_result"] for row in document["results"]]
    assert outcomes == ["tie", "win", "loss", None, None, None]  # The library's own rows are last.


@pytest.mark.parametrize("other", [IMPORTED, "an-older-method"])
def test_times_of_two_methods_are_never_pooled(capsys, tmp_path, other):
    ranking = store(tmp_path / "r.json", WIN, replace(record("old", 4, 10, 1, 900), method=other))
    done = cli(capsys, "report", ranking, "--json").json
    assert (done["vendor_time_us"], done["saved_us"], done["method"]) == (1000, 500, METHOD)
    assert [(row["method"], row["time_us"]) for row in done["results"]] == [
        (METHOD, 50),
        (other, None),
    ]
    page = markdown(capsys, ranking)
    assert "on 1 of 2 problems" in page
    assert f"1 problem timed by `{other}`" in page
    assert "measured elsewhere" not in page


def test_the_vendors_time_from_another_run_is_not_compared(capsys, tmp_path):
    ranking = store(tmp_path / "r.json", replace(LOSS, method="an-older-method"))
    store(ranking, replace(record("loss", 3, 10, 20, None), timestamp="9999"))
    (row,) = cli(capsys, "report", ranking, "--json").json["results"]
    assert (row["time_us"], row["vendor_time_us"]) == (20, None)


def test_a_leader_that_todays_method_has_not_timed_claims_nothing(capsys, tmp_path):
    entry = RankingEntry("kept", WIN.problem, METHOD, {"user_kept": 0.0, "mine": 50, VENDOR: 100})
    ranking = store(tmp_path / "r.json", WIN)
    ranking.write_text(Ranking(WIN.environment.device, [entry]).text())
    done = cli(capsys, "report", ranking, "--json").json
    assert (done["saved_us"], done["results"][0]["time_us"]) == (None, None)


def test_the_report_describes_the_method_that_its_figures_are_by(capsys, tmp_path):
    assert cli(capsys, "report", RELEASED / "h100.json", "-o", tmp_path / "old.md").code == 0
    page = (tmp_path / "old.md").read_text()
    assert ("`graph-rotating-1`" in page, "back to back" in page) == (True, True)
    assert ("subtracted" in page, "measured elsewhere" in page) == (False, False)
    page = markdown(capsys, store(tmp_path / "today.json", WIN))
    assert (f"`{METHOD}`" in page, "subtracted" in page) == (True, True)
    assert "back to back" not in page
    imported = store(tmp_path / "imported.json", replace(WIN, method=IMPORTED))
    page = markdown(capsys, imported)
    assert ("measured elsewhere" in page, "fp64 reference" in page) == (True, False)


def test_problems_that_the_budget_never_reached_are_listed(capsys, tmp_path):
    ranking, workload = tmp_path / "r.json", ("8x8x8,count=2", "64x64x64,count=2")
    options = "--set", write_set(tmp_path), "--budget=0.01s", "-o", ranking
    tuned = cli(capsys, "tune", *workload, *ON_CPU, *options)
    assert "1 problem was not started: 8x8x8." in tuned.out
    assert ("timeout" in tuned.out, "no kernel ran it" in tuned.out) == (False, False)
    page = markdown(capsys, ranking)
    assert ("| not_started |" in page, "None were recorded" in page) == (True, False)
    assert "on 1 of 2 problems" in page.splitlines()[0]

    merged = tmp_path / "merged.json"
    assert cli(capsys, "merge", ranking, "-o", merged).code == 0
    assert cli(capsys, "report", merged, "--json").json["not_reached"] == ["8x8x8"]

    (saved,) = records_beside(ranking).glob("*.workload.json")
    assert len(json.loads(saved.read_text())["problems"]) == 2
    saved.write_text("{")
    damaged = cli(capsys, "report", ranking)
    assert (damaged.code, saved.name in damaged.err) == (0, True)


def test_problems_after_an_interrupted_bench_are_listed_until_they_are_measured(
    capsys, monkeypatch, tmp_path
):
    def save_and_interrupt(writer, finished):
        append(writer, finished)
        if finished.problem.m == 16:
            raise KeyboardInterrupt

    append, ranking = RecordWriter.append, tmp_path / "r.json"
    options = *ON_CPU, "--no-vendor", "--set", write_set(tmp_path), "-o", ranking
    with monkeypatch.context() as patch:
        patch.setattr(RecordWriter, "append", save_and_interrupt)
        assert cli(capsys, "bench", "8x8x8", "16x8x8", "24x8x8", *options).code == 130
    assert len(list(read_records(records_beside(ranking)))) == 2
    assert cli(capsys, "report", ranking, "--json").json["not_reached"] == ["24x8x8"]
    assert cli(capsys, "bench", "24x8x8", *options).code == 0
    assert cli(capsys, "report", ranking, "--json").json["not_reached"] == []


def test_a_search_that_was_killed_before_its_final_is_listed(capsys, tmp_path):
    screened = replace(timed("mine", 5), stage=Stage.SCREEN)
    checkpoint = replace(record("killed", 9, 1, None, None), measurements=(screened,))
    page = markdown(capsys, store(tmp_path / "r.json", WIN, checkpoint))
    assert "its run stopped before the final timing" in page


def test_another_librarys_win_is_saved_time_and_no_speed_up_of_ours(capsys, tmp_path):
    (baseline,) = WIN.vendor  # The default call takes 100, and our kernel 50.
    samples = tuple(sample / 4 for sample in baseline.samples_us)
    faster = replace(baseline, kernel="cublaslt:x", provider="cublaslt", samples_us=samples)
    store(tmp_path / "r.json", replace(WIN, vendor=(baseline, replace(faster, time_us=25))))
    document = cli(capsys, "report", tmp_path / "r.json", "--json").json
    (row,) = document["results"]
    assert (row["winner"], row["provider"], row["kernel"]) == ("cublaslt:x", "cublaslt", "mine")
    assert document["saved_us"] == 0.75 * document["vendor_time_us"]
    assert document["vendor_ratio_geomean"] == pytest.approx(2)
