"""`tune --dry-run --arch`, which plans for a GPU that is not here."""

import shutil

import pytest

from cktune import Ranking
from tests.support import RELEASED, cli, python


@pytest.mark.parametrize(
    ("product", "arch", "units"), [("H100", "sm90", 132), ("MI300X", "gfx942", 304)]
)
def test_it_needs_no_gpu_and_no_compiler_and_writes_nothing(tmp_path, product, arch, units):
    bare = {"PATH": "", "ROCM_PATH": str(tmp_path), "CKTUNE_CACHE_DIR": str(tmp_path / "cache")}
    workload = "16x4096x4096", "4096x4096x4096"
    options = "--dry-run", "--arch", product, "--budget=60s", "-o", tmp_path / "r.json", "--json"
    done = python("-m", "cktune", "tune", *workload, *options, **bare)
    assert (done.json["device"]["arch"], done.json["device"]["compute_units"]) == (arch, units)
    large, small = done.json["plan"]
    assert (large["name"], 90 < large["estimate_us"] < 200) == (workload[1], True)
    assert (small["candidates"] > 10, large["budget_s"] > small["budget_s"]) == (True, True)
    assert large["budget_s"] + small["budget_s"] == pytest.approx(60)
    assert not list(tmp_path.iterdir())


def test_it_plans_for_the_device_of_an_existing_ranking(capsys, tmp_path):
    ranking = shutil.copy(RELEASED / "h100.json", tmp_path)
    plan = "tune", "64x64x64", "--dry-run", "--json", "-o", ranking
    assert cli(capsys, *plan, "--arch=sm90").json["device"] == vars(Ranking.load(ranking).device)
    assert cli(capsys, *plan, "--arch=gfx942").code == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o r.json --arch=sm90", "only with --dry-run"),
        ("--dry-run --arch=sm90 --device=cpu", "in place of --device"),
        ("--dry-run --arch=sm99", "Did you mean sm90"),
        ("--device=cpu", "-o ranking.json"),
    ],
)
def test_options_that_do_not_go_together_exit_2(capsys, monkeypatch, tmp_path, options, message):
    monkeypatch.chdir(tmp_path)
    done = cli(capsys, "tune", "8x8x8", *options.split())
    assert (done.code, message in done.err) == (2, True)
