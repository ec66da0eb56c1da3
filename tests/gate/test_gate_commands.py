"""`gate record` and `gate check` on the CPU. The threshold is wide, so noise decides nothing."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from cktune import Kernel, KernelKeyBuilder, Problem
from cktune.gate.baseline import Baseline
from cktune.model.plan import LaunchPlan
from cktune.model.source import CodeObject
from tests.own_kernels import host_source, write_set
from tests.support import CPU, ROOT, cli, cpu_kernel, python

SLOW_ON_M_16 = "if (m == 16) usleep(3000)"
NAME = "[bold]a|b`<img>@x\x1b]"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    (folder / "shapes.csv").write_text(f"name,m,n,k\n{NAME},16,32,32\nother,24,32,32\n")
    options = "--dtype=fp32", "--device=cpu", "--set", write_set(folder), "-o", folder / "b.json"
    done = python("-m", "cktune", "gate", "record", folder / "shapes.csv", *options)
    assert done.code == 0, done.err
    return folder


@pytest.fixture
def baseline(recorded, tmp_path):
    """A copy, over the source as it was recorded."""
    write_set(recorded)
    (copy := tmp_path / "b.json").write_bytes((recorded / "b.json").read_bytes())
    return copy


def check(capsys, path, *options):
    return cli(capsys, "gate", "check", path, "--threshold=200%", "--json", *options)


def verdicts(done):
    return done.code, [result["verdict"] for result in done.json["results"]]


def test_an_unchanged_build_is_timed_and_passes(baseline, capsys):
    done = check(capsys, baseline)
    assert (*verdicts(done), done.json["verdict"]) == (0, ["same", "same"], "same")
    for result in done.json["results"]:
        assert result["interval"][0] < result["ratio"] < result["interval"][1]
    assert cli(capsys, "compare", baseline, baseline, "--threshold=900%").code == 0


def test_checks_say_where_and_when_they_ran_and_make_a_trend(
    recorded, baseline, capsys, monkeypatch
):
    monkeypatch.chdir(baseline.parent)
    git = "git", "-c", "user.name=n", "-c", "user.email=n@example.invalid"
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "First"], check=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    before = check(capsys, baseline)
    assert (before.json["commit"], before.json["device"]["arch"]) == (head, CPU)
    write_set(recorded, host_source(before=SLOW_ON_M_16))
    after = check(capsys, baseline, "--commit=v2")
    (baseline.parent / "z.json").write_text(before.out)
    (baseline.parent / "a.json").write_text(after.out)
    slowed = cli(capsys, "trend", "a.json", "z.json", "--json").json["results"][0]
    assert (slowed["name"], slowed["verdict"]) == (NAME, "slower")
    assert (slowed["steps"][-1]["commit"], slowed["steps"][-1]["previous"]["commit"]) == (
        "v2",
        head,
    )


def test_an_edit_that_slows_one_problem_fails_in_every_report(recorded, baseline, capsys):
    write_set(recorded, host_source(before=SLOW_ON_M_16))
    page, junit = baseline.with_suffix(".md"), baseline.with_suffix(".xml")
    done = check(capsys, baseline, "--markdown", page, "--junit", junit)
    assert verdicts(done) == (1, ["slower", "same"])
    cases = ElementTree.parse(junit).iter("testcase")
    assert [(case.get("name"), case.find("failure") is not None) for case in cases] == [
        (NAME.replace("\x1b", r"\x1b"), True),
        ("other", False),
    ]
    (row,) = (line for line in page.read_text().splitlines() if "| slower |" in line)
    assert (row.count("|"), {*"[]`@\x1b"} & {*row}, "<img" in row) == (8, set(), False)
    shown = cli(capsys, "gate", "check", baseline, "--threshold=200%", "--accept", NAME)
    assert (shown.code, "slower but accepted" in shown.out) == (0, True)
    assert ("[bold]a|b" in shown.out, "\x1b" in shown.out + shown.err) == (True, False)


@pytest.mark.parametrize(
    ("edit", "verdict"),
    [
        ({"text": host_source(after="if (m == 16) c[5] += 1")}, "wrong"),
        ({"text": host_source(after="if (m == 16) abort()")}, "broken"),
        ({"constraints": "m > 16"}, "missing"),
    ],
)
def test_a_fault_fails_even_when_accepted_and_spares_the_rest(
    recorded, baseline, capsys, edit, verdict
):
    write_set(recorded, **edit)
    assert verdicts(check(capsys, baseline, "--accept=*")) == (1, [verdict, "same"])


def test_a_kernel_that_no_longer_compiles_fails_with_or_without_a_device(
    recorded, baseline, capsys
):
    write_set(recorded, host_source(before="nonsense()"))
    assert verdicts(check(capsys, baseline)) == (1, ["broken", "broken"])
    assert verdicts(check(capsys, baseline, "--static")) == (1, ["broken"])


def test_a_wrong_kernel_among_the_replacements_fails(recorded, baseline, capsys):
    write_set(recorded, host_source(depth="k - SHORT"), constants={"SHORT": [0, 1]})
    assert verdicts(check(capsys, baseline)) == (1, ["wrong", "wrong"])


def test_a_check_follows_todays_ranking(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = cpu_kernel().id, cpu_kernel(tile=(48, 64, 64)).id
    shapes, options = ["8x8x8", "16x8x8"], ["--dtype=fp32", "--device=cpu"]
    cli(capsys, "bench", *shapes, *options, "--no-vendor", "--kernel", first, "-o", "r.json")
    cli(
        capsys,
        "gate",
        "record",
        *shapes,
        *options,
        "--ranking",
        tmp_path / "r.json",
        "-o",
        "b.json",
    )
    assert Baseline.load(tmp_path / "b.json").choice.ranking == "r.json"
    ranking = json.loads((tmp_path / "r.json").read_text().replace(first, second))
    (tmp_path / "r.json").write_text(json.dumps(ranking | {"entries": ranking["entries"][:1]}))
    done = check(capsys, "b.json")
    assert verdicts(done) == (1, ["same", "missing"])
    assert [done.json["results"][0][key] for key in ("baseline_kernel", "kernel")] == [
        first,
        second,
    ]


def test_an_unlike_device_and_a_stored_kernel_that_cannot_load_exit_4(baseline, capsys):
    stored = Baseline.load(baseline)
    unlike = replace(stored.environment.device, compute_units=999)
    replace(stored, environment=replace(stored.environment, device=unlike)).save(baseline)
    done = check(capsys, baseline)
    assert (done.code, "999 compute units" in done.err) == (4, True)
    assert cli(capsys, "gate", "record", "8x8x8", "--device=cpu", "-o", baseline).code == 4
    foreign = []
    for entry in stored.entries:
        program = replace(entry.compiled, code=CodeObject(b"\x7fELF for another"))
        foreign.append(replace(entry, contender=replace(entry.contender, program=program)))
    replace(stored, entries=tuple(foreign)).save(baseline)
    done = check(capsys, baseline)
    assert (done.code, "Cannot load" in done.err) == (4, True)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "not a valid baseline"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "Upgrade cktune"),
        (lambda text: text.replace('"value": 24', '"value": 23'), "entry of 'other' is damaged"),
        (lambda text: text.replace('"m": 24', '"m": 23'), "entry of 'other' is damaged"),
        (lambda text: text[:-99] + text[-99:].swapcase(), "the code of"),
        (lambda text: json.dumps(json.loads(text) | {"problems": []}), "nothing to check"),
        (lambda text: '{"format": "cktune-ranking"}', "not a cktune-baseline"),
    ],
)
def test_a_damaged_or_newer_baseline_exits_2_and_is_not_written_over(
    baseline, capsys, damage, cause
):
    baseline.write_text(text := damage(baseline.read_text()))
    done = check(capsys, baseline)
    assert (done.code, cause in done.err) == (2, True), done.err
    assert cli(capsys, "gate", "record", "8x8x8", "--device=cpu", "-o", baseline).code == 2
    assert baseline.read_text() == text


def test_a_failed_recording_leaves_the_old_baseline(baseline, tmp_path, capsys):
    before, wrong = baseline.read_text(), write_set(tmp_path, host_source(depth="k - 1"))
    options = "--dtype=fp32", "--device=cpu", "--set", wrong, "-o", baseline
    done = cli(capsys, "gate", "record", "16x32x32", "24x32x32", *options)
    assert (done.code, "no working kernel" in done.err, baseline.read_text()) == (1, True, before)


@pytest.mark.parametrize(
    "option", ["--threshold=0", "--threshold=0.5", "--threshold=x", "--junit="]
)
def test_a_bad_option_exits_2(baseline, capsys, option):
    given = option + str(baseline) * option.endswith("=")
    assert cli(capsys, "gate", "check", baseline, given).code == 2


def test_a_plan_with_tensor_maps_reads_back_equal():
    key = KernelKeyBuilder().tile(128, 256, 64).cluster(2, 1).build("sm90")
    plan = Kernel(key).plan(Problem(1000, 4096, 512, batch=2, alpha=0.1))
    assert LaunchPlan.from_json(json.loads(json.dumps(plan.to_json()))) == plan


@pytest.mark.parametrize(("labelled", "code"), [("false", 1), ("true", 0)])
def test_the_example_workflow_judges_by_the_target_branch(recorded, baseline, labelled, code):
    workflow = (ROOT / "examples/gate.yml").read_text()
    step = re.search(r"git show.*?gate\.xml", workflow, re.DOTALL)[0]
    script = f"""set -e
        cktune() {{ "{sys.executable}" -m cktune "$@" --threshold=200%; }}
        git init -q && git add b.json && git -c user.name=t -c user.email=t commit -qm baseline
        echo damaged > b.json
        {step}"""
    write_set(recorded, host_source(before=SLOW_ON_M_16))
    folder, summary = baseline.parent, baseline.with_name("summary.md")
    names = {"TARGET": "HEAD", "BASELINE": "b.json", "ACCEPTED": labelled, "PYTHONPATH": str(ROOT)}
    names |= {"RUNNER_TEMP": str(folder), "GITHUB_STEP_SUMMARY": str(summary)}
    done = subprocess.run(["bash", "-c", script], cwd=folder, env=os.environ | names)
    assert (done.returncode, "| slower" in summary.read_text()) == (code, True)
