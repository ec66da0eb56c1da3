"""Kernels, problems and libraries that are added or changed after the recording."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.own_kernels import host_source, write_set
from tests.support import cli, python

WRONG, NOT_CODE = host_source(depth="k - 1"), host_source(before="nonsense()")
OPTIONS = "--dtype=fp32", "--set=mine.toml"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Baselines of one kernel on one problem. Their paths are relative, so copies of it work."""
    folder = tmp_path_factory.mktemp("gated")
    write_set(folder, host_source(after="if (m == 13) c[0] += 1"), constraints="m < 999")
    (folder / "shapes.csv").write_text("name,m,n,k\nfirst,16,32,32\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for command in (
            "gate record shapes.csv --device=cpu -o timed.json",
            "gate record shapes.csv --static --arch=cpu -o static.json",
            "bench shapes.csv --device=cpu --no-vendor -o ranking.json",
            "gate record shapes.csv --device=cpu --ranking=ranking.json -o ranked.json",
        ):
            done = python("-m", "cktune", *command.split(), *OPTIONS)
            assert done.code == 0, done.err
    for name in ("timed", "static"):  # As stored by a release that wrote no `gated` section.
        document = json.loads((folder / f"{name}.json").read_text())
        document.pop("gated", None)
        (folder / f"bare_{name}.json").write_text(json.dumps(document))
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(recorded, tmp_path / "copy"))


def add_kernel(text=None, **fields):
    table = write_set(Path(), text, "added.cpp", name="added", **fields).read_text()
    with Path("mine.toml").open("a") as file:
        file.write(table)


def add_problem(m):
    with Path("shapes.csv").open("a") as file:
        file.write(f"second,{m},32,32\n")


def check(capsys, arguments):
    done = cli(capsys, "gate", "check", *arguments.split(), "--threshold=900%", "--json")
    assert done.out, done.err
    changed = {r["name"]: r["verdict"] for r in done.json["results"] if r["verdict"] != "same"}
    return done.code, changed, " ".join(done.json["notes"])


def record(capsys, *arguments):
    return cli(capsys, "gate", "record", *arguments, *OPTIONS)


@pytest.mark.parametrize(
    ("baseline", "text", "verdict"),
    [
        ("timed.json", WRONG, "wrong"),
        ("timed.json", host_source(after="abort()"), "broken"),
        ("timed.json", host_source(after="if (calls % 50 == 0) c[0] += 1"), "wrong"),
        ("timed.json", NOT_CODE, "broken"),
        ("timed.json --static", NOT_CODE, "broken"),
        ("ranked.json", WRONG, "wrong"),
        ("static.json", NOT_CODE, "broken"),
        ("bare_timed.json", WRONG, "wrong"),
        ("bare_static.json", NOT_CODE, "broken"),
    ],
    ids=range(9),
)
def test_a_faulty_new_kernel_fails_even_when_accepted(capsys, baseline, text, verdict):
    add_kernel(text)
    assert check(capsys, f"{baseline} --accept=*")[:2] == (1, {"user_added_fp32_rcr": verdict})


@pytest.mark.parametrize("baseline", ["timed.json", "static.json", "bare_timed.json"])
def test_a_sound_new_kernel_passes_and_is_named(capsys, baseline):
    add_kernel()
    code, changed, notes = check(capsys, baseline)
    assert (code, changed, "user_added_fp32_rcr" in notes) == (0, {}, True)


@pytest.mark.parametrize(
    ("text", "constraint", "verdict"), [(WRONG, "m > 99", "wrong"), (NOT_CODE, "m == 7", "broken")]
)
def test_a_new_kernel_that_runs_no_gated_problem_is_tried_too(capsys, text, constraint, verdict):
    add_kernel(text, constraints=constraint)
    assert check(capsys, "timed.json")[:2] == (1, {"user_added_fp32_rcr": verdict})


@pytest.mark.parametrize(
    ("baseline", "m", "code", "verdict"),
    [
        ("timed.json --strict", 24, 0, "new"),
        ("timed.json", 13, 1, "wrong"),
        ("timed.json", 1000, 1, "missing"),
        ("ranked.json", 13, 1, "wrong"),
        ("static.json", 24, 0, "new"),
        ("bare_timed.json --workload=shapes.csv --dtype=fp32", 13, 1, "wrong"),
    ],
)
def test_a_new_problem_is_verified_and_listed(capsys, baseline, m, code, verdict):
    add_problem(m)
    assert check(capsys, baseline)[:2] == (code, {"second": verdict})


def test_a_baseline_is_checked_without_its_workload_or_its_ranking_and_says_so(capsys):
    for name in ("shapes.csv", "ranking.json"):
        Path(name).unlink()
    for baseline, note in [
        ("timed.json", "shapes.csv is not here"),
        ("bare_timed.json", "does not name its workload"),
        ("ranked.json --static", "ranking.json is not here"),
    ]:
        code, changed, notes = check(capsys, baseline)
        assert (code, changed, note in notes) == (0, {}, True)


def test_a_kernel_that_was_already_broken_is_excused_until_it_is_wrong(capsys):
    add_kernel(NOT_CODE)
    assert record(capsys, "shapes.csv", "--device=cpu", "-o", "timed.json").code == 0
    assert check(capsys, "timed.json")[:2] == check(capsys, "timed.json --static")[:2] == (0, {})
    Path("added.cpp").write_text(WRONG)
    assert check(capsys, "timed.json")[:2] == (1, {"user_added_fp32_rcr": "wrong"})


def test_a_set_with_a_wrong_kernel_is_not_recorded(capsys):
    add_kernel(WRONG)
    done = record(capsys, "shapes.csv", "--device=cpu", "-o", "new.json")
    assert (done.code, "user_added" in done.err, Path("new.json").exists()) == (1, True, False)


def test_only_a_repeat_of_a_recording_may_drop_what_it_gated(capsys):
    before = Path("timed.json").read_text(), Path("static.json").read_text()
    assert record(capsys, "8x8x8", "--device=cpu", "-o", "timed.json").code == 2
    other = "--static", "--arch=cpu", "--dtype=fp32", "-o", "static.json"
    assert cli(capsys, "gate", "record", *other).code == 2
    assert (Path("timed.json").read_text(), Path("static.json").read_text()) == before
    Path("shapes.csv").write_text("m,n,k\n8,8,8\n")
    assert record(capsys, "shapes.csv", "--device=cpu", "-o", "timed.json").code == 0


def test_a_baseline_of_another_timing_method_is_timed_again_and_has_no_drift(capsys):
    document = json.loads(Path("timed.json").read_text())
    document["method"], document["problems"][0]["samples_us"] = "earlier", [1e-3]
    Path("earlier.json").write_text(json.dumps(document))
    done = cli(capsys, "gate", "check", "earlier.json", "--threshold=900%", "--json")
    (result,) = done.json["results"]
    assert (done.code, result["verdict"]) == (0, "same")
    assert (result["drift"], done.json["drift"]) == (None, None)
    assert cli(capsys, "compare", "earlier.json", "timed.json").code == 4


@pytest.mark.parametrize(("kind", "code"), [("static", 1), ("shared", 4), ("header", 1)])
def test_a_change_in_a_library_of_the_users_does_not_pass_unseen(capsys, kind, code):
    def build(extra):
        Path("extra.h").write_text(f"float extra() {{ return {extra}; }}")
        compiler = ["c++", "-fPIC", "-x", "c++", "extra.h"]
        if kind == "shared":
            subprocess.run([*compiler, "-shared", "-o", "libextra.so"], check=True)
        elif kind == "static":
            subprocess.run([*compiler, "-c", "-o", "extra.o"], check=True)
            subprocess.run(["ar", "rcs", "libextra.a", "extra.o"], check=True)

    here = Path.cwd()
    head, flags = "float extra();", [f"-L{here}", "-lextra", f"-Wl,-rpath,{here}"]
    if kind == "header":
        head, flags = "#include <extra.h>", ["-isystem", str(here)]
    write_set(here, head + host_source(after="c[0] += extra()"), flags=flags)
    build(0)
    assert record(capsys, "shapes.csv", "--device=cpu", "-o", "timed.json").code == 0
    assert check(capsys, "timed.json")[:2] == (0, {})
    build(1)
    done = cli(capsys, "gate", "check", "timed.json")
    assert (done.code, "libextra.so has changed" in done.err) == (code, kind == "shared")
