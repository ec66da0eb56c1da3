"""Files stored by cktune 0.1.0 open whole. README.md says how each was made."""

import gzip
import json
import platform
import shutil

import pytest
import typer

from cktune import Kernel, KernelKey, KernelSet, Ranking, Registry
from cktune.cli.app import app
from cktune.gate.baseline import Baseline
from cktune.model.plan import LaunchPlan
from cktune.model.problems import read_problem
from cktune.model.source import CodeObject
from cktune.runtime.discovery import open_device
from cktune.runtime.program import CompiledProgram
from cktune.tuning.records import read_records
from tests.support import RELEASED, cli

RANKINGS = "h100", "h100_no_pdl", "cpu", "imported"
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored code is x86-64")


def text_of(path):
    data = path.read_bytes()
    return (gzip.decompress(data) if path.suffix == ".gz" else data).decode()


def json_lines(path):
    return [json.loads(line) for line in text_of(path).splitlines()]


def assert_keeps(stored, rewritten, where="the document"):
    """Every stored value is in what today's cktune writes back, which may have further keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in rewritten, f"{where} lost {key!r}"
            assert_keeps(value, rewritten[key], f"{where}[{key!r}]")
    elif isinstance(stored, list):
        assert len(rewritten) == len(stored), where
        for index, value in enumerate(stored):
            assert_keeps(value, rewritten[index], f"{where}[{index}]")
    else:
        assert rewritten == stored, where


@pytest.mark.parametrize("name", RANKINGS)
def test_a_ranking_opens_whole(name):
    path = RELEASED / f"{name}.json"
    assert_keeps(json.loads(path.read_text()), json.loads(Ranking.load(path).text()))


def test_a_fitted_ranking_opens_whole_and_picks_the_same_kernels(fitted_h100_ranking):
    ranking = Ranking.load(fitted_h100_ranking)
    assert_keeps(json.loads(fitted_h100_ranking.read_text()), json.loads(ranking.text()))
    for stored in json_lines(RELEASED / "fitted_picks.jsonl"):
        assert ranking(read_problem(stored["problem"]))[:3] == stored["ids"]


@pytest.mark.parametrize("name", RANKINGS)
def test_records_open_whole(name):
    folder = RELEASED / f"{name}.records"
    stored = [line for path in sorted(folder.iterdir()) for line in json_lines(path)]
    assert stored
    assert_keeps(stored, [record.to_json() for record in read_records(folder)])


@pytest.mark.parametrize("name", RANKINGS)
def test_the_commands_take_a_ranking_and_its_records(capsys, tmp_path, name):
    path = RELEASED / f"{name}.json"
    count = len(json.loads(path.read_text())["entries"])
    reported = cli(capsys, "report", path, "--json").json["results"]
    assert [bool(row["time_us"] and row["vendor_time_us"]) for row in reported] == [True] * count
    compared = cli(capsys, "compare", path, path.with_suffix(".records"), "--json")
    assert (compared.code, len(compared.json["results"])) == (0, count)
    merged = cli(capsys, "merge", path.with_suffix(".records"), "-o", tmp_path / "r.json", "--json")
    assert (merged.code, merged.json["problems"]) == (0, count)


@pytest.mark.parametrize("name", ["timed_baseline.json", "static_baseline.json"])
def test_a_baseline_opens_whole(tmp_path, name):
    Baseline.load(RELEASED / name).save(tmp_path / name)
    stored, rewritten = (json.loads((folder / name).read_text()) for folder in (RELEASED, tmp_path))
    # Another zlib may compress the code to other bytes, and loading has checked its digests.
    assert rewritten["code"].keys() == stored.pop("code").keys()
    assert_keeps(stored, rewritten)


@needs_x86
def test_the_gate_runs_a_timed_baselines_code(capsys, monkeypatch, tmp_path):
    stored = json.loads((RELEASED / "timed_baseline.json").read_text())
    stored["environment"]["device"] = vars(open_device("cpu:sse2").model)
    (tmp_path / "baseline.json").write_text(json.dumps(stored))
    monkeypatch.chdir(RELEASED)  # It names its kernel set by a relative path.
    options = "--device=cpu:sse2", "--accept=*", "--threshold=90%", "--json"
    done = cli(capsys, "gate", "check", tmp_path / "baseline.json", *options)
    assert done.code == 0, done.out + done.err
    timed = [row["name"] for row in done.json["results"] if row["baseline_time_us"]]
    assert sorted(timed) == [problem["name"] for problem in stored["problems"]]


def test_a_registry_export_opens_whole():
    text = text_of(RELEASED / "registry.json.gz")
    stored = json.loads(text)
    del stored["metadata"]["timestamp"]
    assert_keeps(stored, json.loads(Registry.from_json(text).export_json()))


@needs_x86
def test_a_bundles_manifest_lets_a_later_export_replace_its_files(capsys, tmp_path):
    bundle = shutil.copytree(RELEASED / "bundle", tmp_path / "bundle")
    ranking = Ranking.load(RELEASED / "cpu.json")
    one_entry = Ranking(ranking.device, [ranking.entries[ranking.problems[1]]])
    (tmp_path / "r.json").write_text(one_entry.text())
    options = "--format=bundle", "--every-m=1", "-o", bundle
    done = cli(capsys, "export", tmp_path / "r.json", *options)
    assert done.code == 0, done.err
    assert text_of(bundle / "contents.txt") != text_of(RELEASED / "bundle/contents.txt")


def test_kernel_sets_declare_the_same_kernels():
    for name, by_arch in json.loads((RELEASED / "set_ids.json").read_text()).items():
        kernel_set = KernelSet.load(RELEASED / "sets" / name)
        assert {arch: [key.id for key in kernel_set.expand(arch)] for arch in by_arch} == by_arch


PLANS = json_lines(RELEASED / "plans.jsonl.gz")


def digest_of(plan):
    return CompiledProgram(CodeObject(b""), plan).digest


def test_a_stored_plan_opens_whole_and_keeps_its_digest():
    for stored in PLANS:
        plan = LaunchPlan.from_json(stored["plan"])
        assert (plan.to_json(), digest_of(plan)) == (stored["plan"], stored["digest"]), stored["id"]


def test_an_id_parses_back_and_its_kernel_still_takes_its_problem():
    for stored in PLANS:
        key = KernelKey.parse(stored["id"], stored["arch"])
        assert key.id == stored["id"]
        assert Kernel(key).why_not(read_problem(stored["problem"])) is None, stored["id"]


def _has_changed(kernel, problem):
    """Convolutions with channels first or odd channels have new passes, or need none. The others
    here take more arguments, to compute again the outputs that a NaN has reached.
    Hopper's tf32 kernels transpose one operand in registers, and not by a pass."""
    if problem.op == "conv" and (not problem.channels_last or problem.c % 8 or problem.k % 8):
        return True
    family, signature = kernel._family.name, kernel.key.signature
    if family == "hopper":
        return signature.op == "conv" or (signature.dtype == "tf32" and signature.layout != "rcr")
    return family == "patch" and signature.direction == "bwd_weight"


def _without_transposing_grids(plan):
    """That pass now shares its work among its threads in another way."""
    launches = [x | {"blocks": 0} if x.get("entry") == "transpose" else x for x in plan["launches"]]
    return plan | {"launches": launches}


def test_a_kernel_is_launched_as_it_was():
    """A new plan makes a kernel's stored times stale, so only a change to the kernel may bring one.

    Such a change leaves its family out of this test. A refactoring never does.
    """
    for stored in PLANS:
        kernel = Kernel(KernelKey.parse(stored["id"], stored["arch"]))
        problem = read_problem(stored["problem"])
        if not _has_changed(kernel, problem):
            plans = kernel.plan(problem).to_json(), stored["plan"]
            today, released = map(_without_transposing_grids, plans)
            assert today == released, stored["id"]


def test_every_command_keeps_its_options():
    for name, options in json.loads((RELEASED / "options.json").read_text()).items():
        command = typer.main.get_command(app)
        for word in name.split():
            command = command.commands[word]
        today = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert set(options) <= today, name
