"""`report`, on made-up records whose sums are easy to follow, and on an H100's."""

import statistics
from dataclasses import replace

import pytest

import cktune
from cktune import Problem
from cktune.dispatch.ranking import merge_into
from cktune.model.arch import DeviceModel, Roofline
from cktune.model.records import (
    METHOD,
    VENDOR,
    Environment,
    Measurement,
    Record,
    Stage,
    Status,
    now,
)
from cktune.tuning.records import RecordWriter, read_records, records_beside
from tests.support import RELEASED, cli

H100_RUN = RELEASED / "h100.json"
ODD_NAME = '</script><a href="//x.invalid">|`[b]</a>'
ODD_REASON = "<img src=x onerror=alert(1)>\n[link](x)"


def timed(kernel, time):
    return Measurement(kernel, Status.OK, stage=Stage.FINAL, samples_us=(time,) * 7, time_us=time)


def record(name, m, count, ours, vendor, *failures):
    environment = Environment(DeviceModel("H100", "sm90", 132), "CUDA 13", "NVRTC", "cuBLAS", "0")
    own, theirs = ([timed(k, t)] if t else [] for k, t in (("mine", ours), (VENDOR, vendor)))
    head = name, count, Problem(m, 64, 64), environment, now()
    return Record(*head, (*own, *failures), (*theirs,), True, METHOD, roofline=Roofline(1e12, 1e11))


def store(path, *records):
    writer = RecordWriter(records_beside(path))
    for each in records:
        writer.append(each)
        merge_into(path, each)
    return path


@pytest.fixture
def ranking(tmp_path):
    """The vendor takes 10 x 10 + 50 + 5 x 10 = 200 µs. Two problems gain 30, and one loses 10."""
    return store(
        tmp_path / "r.json",
        record(ODD_NAME, 1, 10, 8, 10, Measurement("broken", Status.WRONG, ODD_REASON)),
        record("rare", 2, 1, 40, 50),
        record("loser", 3, 5, 12, 10),
        record("alone", 4, 99, 7, None),
        record("refused", 5, 9, None, None, Measurement("mine", Status.UNSUPPORTED, "too odd")),
    )


def test_the_saving_is_weighted_by_count_and_a_loss_is_shown_but_not_taken(capsys, ranking):
    done = cli(capsys, "report", ranking, "--json").json
    assert (done["weighted"], done["vendor_time_us"], done["saved_us"]) == (True, 200, 30)
    assert [row["saved_us"] for row in done["results"]] == [None, 20, 10, 0, None]
    said = cli(capsys, "report", ranking).out
    for words in ("saves 15.0%", "without that the saving is 10.0%", "2 problems with no vendor"):
        assert words in said


def test_with_no_counts_it_says_unweighted_and_gives_no_total(capsys):
    done, said = (
        cli(capsys, "report", H100_RUN, "--json").json,
        cli(capsys, "report", H100_RUN).out,
    )
    assert (done["weighted"], done["vendor_time_us"], done["saved_us"]) == (False, None, None)
    assert (said.startswith("Unweighted: "), "saves" in said) == (True, False)
    ratios = [
        stored.default_call_us(Stage.FINAL) / stored.best.time_us
        for stored in read_records(records_beside(H100_RUN))
    ]
    assert done["vendor_ratio_geomean"] == pytest.approx(statistics.geometric_mean(ratios), 1e-3)


def test_a_workload_brings_its_own_problems_and_counts(capsys, ranking):
    workload = "--workload=2x64x64,count=3", "--workload=9x9x9"
    done = cli(
        capsys, "report", ranking, *workload, "--json", "-o", ranking.with_suffix(".md")
    ).json
    assert (done["vendor_time_us"], done["saved_us"]) == (150, 30)
    assert "the ranking has no entry for it" in ranking.with_suffix(".md").read_text()


def test_a_vendor_that_cannot_be_dispatched_does_not_hide_a_loss(capsys, tmp_path):
    stand_in = replace(record("one", 1, 2, 15, 10), vendor_is_exact=False)
    said = cli(capsys, "report", store(tmp_path / "r.json", stand_in)).out
    headline = said.splitlines()[0]
    assert ("take 50.0% more" in headline, "another data type" in headline) == (True, True)


def test_a_speed_up_from_unsteady_rounds_is_called_uncertain(capsys, ranking):
    assert "uncertain" not in cli(capsys, "report", ranking).out
    unsteady = replace(timed(VENDOR, 10), samples_us=(10, 90) * 3 + (10,))
    store(ranking, replace(record("busy", 6, 1, 8, 10), vendor=(unsteady,)))
    assert "as on a busy device: 1 problem." in cli(capsys, "report", ranking).out


def test_a_later_run_replaces_counts_and_clears_failures(capsys, ranking):
    later = replace(record("fixed", 1, 20, 8, 10, timed("broken", 9)), timestamp="9999")
    store(ranking, later)
    done = cli(capsys, "report", ranking, "--json", "-o", ranking.with_suffix(".md"))
    assert (done.json["saved_us"], "broken" in ranking.with_suffix(".md").read_text()) == (
        50,
        False,
    )


def test_in_markdown_users_text_stays_text(capsys, ranking):
    from markdown_it import MarkdownIt

    cli(capsys, "report", ranking, "-o", page := ranking.with_suffix(".md"))
    html = MarkdownIt().enable("table").render(page.read_text())
    assert [tag for tag in ("<a", "<img", "</script") if tag in html] == []
    rows = html.split("<table>")[1].split("<tr>")[2:]
    assert [row.count("<td") for row in rows] == [10] * 5
    assert ("&lt;img src=x" in html, "too odd" in html) == (True, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("r.json -o r.json", "must end in"),
        ("r.json -o r.json/r.md", "Cannot write"),
        ("r.json --records absent", "cannot be read"),
        ("r.json --dtype bf16", "--workload"),
        ("absent.json", "No such file"),
    ],
)
def test_bad_input_exits_2(capsys, monkeypatch, ranking, arguments, message):
    monkeypatch.chdir(ranking.parent)
    done = cli(capsys, "report", *arguments.split())
    assert (done.code, done.out, message in done.err) == (2, "", True)


def test_records_load_as_a_data_frame(ranking):
    frame = cktune.load_records(ranking)
    assert list(frame["status"]) == ["ok", "wrong", "ok", "ok", "ok", "unsupported"]
    assert (frame["count"] * (frame.vendor_time_us - frame.time_us)).sum() == 20
    assert frame.query("m == 2 and dtype == 'fp16'").samples_us.item() == (40,) * 7


def test_the_page_draws_its_charts_offline_and_fits_a_phone(show, tmp_path):
    records = (record(f"layer_{m}", m, 1, 8 + m / 10, 10) for m in range(1, 61))
    page = show("report", store(tmp_path / "r.json", *records))
    for chart in ("saved", "speedups", "winners"):
        assert page.locator(f"#{chart} .bars .point").count() == 48  # The most, of 60.
    assert page.locator("#roofline .scatterlayer path.point").count() == 120
    assert "cuBLAS" in page.inner_text("#environment")
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390", timeout=10_000)


def test_on_the_page_a_loss_points_left_and_users_text_stays_text(show, ranking):
    page = show("report", ranking)
    *wins, loss = (bar.bounding_box() for bar in page.locator("#speedups .bars .point").all())
    assert loss["x"] + loss["width"] == pytest.approx(wins[0]["x"], abs=1.5)
    assert page.inner_text("h1") == (
        "Tuning saves 15.0% of your GEMM time (range 15.0% to 15.0%), on 3 of 5 problems"
    )
    assert ODD_NAME in page.locator("#saved .ytick text").all_text_contents()
    assert ODD_REASON.replace("\n", "\\n") in page.inner_text("#failures")
    page.locator("#saved .bars .point").first.hover(force=True)
    assert ODD_NAME in page.locator("#saved .hovertext").text_content()
    assert page.locator("a, img").count() == 0


def test_with_no_vendor_the_page_claims_no_saving(show, tmp_path):
    page = show("report", store(tmp_path / "r.json", record("one", 1, 2, 15, None)))
    assert "no saving" in page.inner_text("h1")
    assert [chart.get_attribute("id") for chart in page.locator(".chart").all()] == [
        "winners",
        "roofline",
    ]
