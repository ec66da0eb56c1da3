"""`trend`, on histories whose true changes are known."""

import hashlib
import json
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from benchmarks import trend_trials
from cktune import Problem
from cktune.dispatch.ranking import merge_into
from cktune.gate.trend import RISK, trend_of
from cktune.gate.verdicts import Finding, Outcome, Verdict
from cktune.model.arch import DeviceModel
from cktune.model.records import BACK_TO_BACK, METHOD
from cktune.report import gate
from cktune.tuning.records import RecordWriter
from tests.report.test_report import ODD_NAME, record
from tests.support import RELEASED, cli

H100, A100 = DeviceModel("H100", "sm90", 132), DeviceModel("A100", "sm80", 108)
FLAT, STEPPED = [100.0] * 50, [100.0] * 31 + [104.0] * 19


def commit(run):
    return hashlib.sha1(str(run).encode()).hexdigest()


def moment(run):
    return (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=run)).isoformat()


def gate_checks(folder, times, baselines=None, seed=0, noise=0.01, drift=0.04, **facts):
    """A file for each check, on a machine that drifts. Their names are in no order.

    `times` has each problem's true times, by name. Equal times are of the same code.
    """
    chance = random.Random(seed)
    folder.mkdir(exist_ok=True)
    for run, todays in enumerate(zip(*times.values(), strict=True)):
        machine, findings = chance.lognormvariate(0, drift), []
        for m, (name, time) in enumerate(zip(times, todays, strict=True), start=1):
            baseline = baselines[run] if baselines else 100.0
            sides = {"kernel": "k", "baseline_kernel": "k"}
            sides |= {"digest": str(time), "baseline_digest": str(baseline)}
            sides["time_us"] = time * machine * chance.lognormvariate(0, noise)
            sides["baseline_time_us"] = baseline * machine
            findings.append(Finding(name, Verdict.SAME, Problem(m, 64, 64), **sides))
        outcome = Outcome("", "sm90", tuple(findings), 0.03, device=H100, method=METHOD)
        outcome = replace(outcome, **{"timestamp": moment(run), "commit": commit(run)} | facts)
        (folder / f"{commit(run)}.json").write_text(json.dumps(gate.document(outcome)))
    return folder


def results(capsys, *paths):
    done = cli(capsys, "trend", *paths, "--json")
    assert done.code == 0, done.err
    return done.json["results"]


@pytest.mark.parametrize("seed", range(5))
def test_a_4_percent_step_in_50_noisy_checks_is_found_and_none_without_one(capsys, tmp_path, seed):
    stepped, flat = results(capsys, gate_checks(tmp_path, {"a": FLAT, "b": STEPPED}, seed=seed))
    assert (flat["name"], flat["verdict"], flat["steps"]) == ("a", "same", [])
    (step,) = stepped["steps"]
    assert (stepped["verdict"], stepped["controlled"]) == ("slower", True)
    assert (step["commit"], step["previous"]["commit"]) == (commit(31), commit(30))
    assert (step["change"], stepped["change"]) == pytest.approx((0.04, 0.04), abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_rankings_need_no_control_and_a_busy_run_is_no_step(capsys, tmp_path, seed):
    chance, paths = random.Random(seed), [tmp_path / f"{run}.json" for run in range(50)]
    for run, path in enumerate(paths):
        busy = 1.2 if run in (9, 40) else 1
        for m, times in ((1, FLAT), (2, STEPPED)):
            time = times[run] * busy * chance.lognormvariate(0, 0.01)
            merge_into(path, record(f"m{m}", m, 1, time, None))
    stepped, flat = results(capsys, *paths)
    assert ([step["file"] for step in stepped["steps"]], flat["steps"]) == ([str(paths[31])], [])
    assert "in the order that you named them" in cli(capsys, "trend", *paths).out


def test_in_records_the_vendor_library_tells_the_machine_from_the_kernel(capsys, tmp_path):
    for run, time in enumerate(STEPPED):
        machine = 1.1 if run >= 12 else 1
        made = replace(record("a", 1, 1, time * machine, 200 * machine), timestamp=moment(run))
        RecordWriter(tmp_path / "r.records").append(made)
    merge_into(tmp_path / "r.json", made)
    (found,) = results(capsys, tmp_path / "r.json", tmp_path / "r.records")
    assert ([step["run"] for step in found["steps"]], len(found["runs"])) == ([31], 50)
    assert found["change"] == pytest.approx(0.04)


def test_two_runs_whose_own_samples_scatter_prove_nothing(capsys, tmp_path):
    verdicts = []
    for folder, spread in ((tmp_path / "steady", 0), (tmp_path / "busy", 0.1)):
        for run, time in enumerate((100, 115)):
            made = record("a", 1, 1, time, 200)
            samples = tuple(time * (1 + spread * place) for place in range(-3, 4))
            own = (replace(made.best, samples_us=samples),)
            RecordWriter(folder).append(replace(made, measurements=own, timestamp=moment(run)))
        verdicts += [found["verdict"] for found in results(capsys, folder)]
    assert verdicts == ["slower", "unsure"]


@pytest.mark.parametrize(
    "times", [[110.0], [100.0, 110.0], [100.0, 100.0, 110.0], [100.0] * 30 + [110.0]]
)
def test_a_clear_step_in_the_latest_check_is_found_at_once(capsys, tmp_path, times):
    (found,) = results(capsys, gate_checks(tmp_path, {"a": times}, noise=0.005))
    assert [step["commit"] for step in found["steps"]] == [commit(len(times) - 1)]


CREEP = [100 * 1.01**run for run in range(1, 21)]


@pytest.mark.parametrize(
    ("baselines", "controlled", "tolerance"),
    [
        pytest.param([100.0] * 20, True, 0.005, id="one baseline"),
        pytest.param([100.0, *CREEP], True, 0.02, id="recorded again after each check"),
        pytest.param(
            [[100.0, *CREEP][run // 4 * 4] for run in range(20)], True, 0.02, id="at times"
        ),
        pytest.param(CREEP, False, 0.04, id="recorded again before each check"),
    ],
)
def test_small_accepted_slowdowns_show_as_their_sum(
    capsys, tmp_path, baselines, controlled, tolerance
):
    drift = 0.04 if controlled else 0.015  # Without a control, the drift is the noise.
    folder = gate_checks(tmp_path, {"a": CREEP}, baselines, noise=0.002, drift=drift)
    (found,) = results(capsys, folder)
    assert (found["verdict"], found["controlled"]) == ("slower", controlled)
    assert found["change"] == pytest.approx(1.01**20 - 1, abs=tolerance)


def test_an_accepted_slowdown_keeps_its_commit_after_the_baseline_is_recorded_again(
    capsys, tmp_path
):
    folder = gate_checks(tmp_path, {"a": STEPPED}, [100.0, *STEPPED], noise=0.003)
    (found,) = results(capsys, folder)
    assert [step["commit"] for step in found["steps"]] == [commit(31)]
    assert found["change"] == pytest.approx(0.04, abs=0.01)


def simulated(times, seeds, **how):
    """Histories at a noise of 1%, whose baseline is recorded again after each check."""
    for seed in range(seeds):
        yield trend_trials.gate_checks(times, 0.01, random.Random(seed), record_every=1, **how)


def test_new_code_of_the_same_speed_is_no_change_though_one_check_links_its_baseline():
    trends = [trend_of(runs, RISK / 50) for runs in simulated(FLAT, 30, change_every=20)]
    assert sum(trend.verdict in (Verdict.SLOWER, Verdict.FASTER) for trend in trends) <= 1


@pytest.mark.parametrize("how", [{"drift": 0.01}, {"change_every": 100}])
def test_a_step_that_only_one_check_has_timed_is_usually_found_at_its_commit(how):
    trends = [trend_of(runs, RISK / 50) for runs in simulated(STEPPED, 30, **how)]
    found = [trend for trend in trends if [step.run for step in trend.steps] == [31]]
    assert len(found) >= 24
    assert all(trend.verdict is not Verdict.SAME for trend in found if trend.steps[0].change > 0.03)


def test_a_step_of_the_machine_is_not_blamed_on_the_commit_of_that_day():
    blamed = 0
    for runs in simulated(FLAT, 30, drift=0.01):
        runs[31:] = [
            run._replace(time_us=run.time_us * 1.04, control_us=run.control_us * 1.04)
            for run in runs[31:]
        ]
        blamed += bool(trend_of(runs, RISK / 50).steps)
    assert blamed <= 2


def test_devices_and_methods_are_never_mixed(capsys, tmp_path):
    folders = [
        gate_checks(tmp_path / "1", {"a": [100.0] * 8}),
        gate_checks(tmp_path / "2", {"a": [200.0] * 8}, [200.0] * 8, device=A100),
        gate_checks(tmp_path / "3", {"a": [80.0] * 8}, [80.0] * 8, method=BACK_TO_BACK),
    ]
    assert [
        (found["device"]["name"], found["method"], len(found["runs"]), found["verdict"])
        for found in results(capsys, *folders)
    ] == [
        ("H100", METHOD, 8, "same"),
        ("A100", METHOD, 8, "same"),
        ("H100", BACK_TO_BACK, 8, "same"),
    ]


def test_files_of_the_first_release_have_a_history(capsys):
    found = results(capsys, RELEASED / "h100.json", RELEASED / "timed_baseline.json")
    assert {each["device"]["arch"] for each in found} == {"sm90", "sse2"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "is not a valid gate output"),
        (lambda text: text.replace('"device"', '"x"'), "does not say its device"),
        (lambda text: text.replace('"advisory": false', '"advisory": true'), "from `compare`"),
        (lambda text: text.replace('"time_us": ', '"time_us": -'), "is not a time"),
        (lambda text: text.replace("2026-01", "January"), "isoformat"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_hides_no_other(capsys, tmp_path, change, message):
    bad = gate_checks(tmp_path, {"a": [100.0] * 3}) / f"{commit(1)}.json"
    bad.write_text(change(bad.read_text()))
    alone = cli(capsys, "trend", bad)
    assert (alone.code, message in alone.err, bad.name in alone.err) == (2, True, True)
    done = cli(capsys, "trend", tmp_path, "--json")
    assert (len(done.json["results"][0]["runs"]), len(done.json["skipped"])) == (2, 1)
    assert message in done.err


def test_the_table_fits_80_columns_and_names_the_commit(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    lines = cli(capsys, "trend", gate_checks(tmp_path, {"a": FLAT, "b": STEPPED})).out.splitlines()
    assert (max(map(len, lines)) <= 80, lines[4].endswith(f"at {commit(31)[:8]}")) == (True, True)
    assert lines[-1] == "2 problems over 50 runs: 1 slower, 1 same."


def test_the_page_draws_each_history_and_users_text_stays_text(show, tmp_path):
    folder = gate_checks(tmp_path / "runs", {"a": FLAT, ODD_NAME: STEPPED}, commit=ODD_NAME)
    page = show("trend", folder)
    assert page.locator("h3").all_inner_texts() == [ODD_NAME, "a"]
    assert page.locator("#chart-0 .scatterlayer path.point").count() == 100
    assert page.locator(".annotation-text").text_content().endswith(f"% at {ODD_NAME}")
    assert page.locator("a, img").count() == 0
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390", timeout=10_000)
