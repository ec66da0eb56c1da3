"""What the ck provider decides without a compiler: ids, refusals, joining and the header."""

import subprocess

import pytest

from cktune import InputError, Problem, Ranking, host
from cktune.dispatch.ranking import editing
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.dispatch.selection import Selector
from cktune.model.arch import DeviceModel
from cktune.model.records import METHOD
from cktune.providers import registry
from cktune.tuning.candidates import KernelChoice
from tests.support import cli

STEM = "fp16_rcr_compv3_cshuffle_intrawave_True_True_True_False"
LARGE, SMALL = f"{STEM}_256x128x32_2x2x1_32x32x16", f"{STEM}_16x64x64_1x4x1_16x16x16"
DEVICE = DeviceModel("MI300X", "gfx942", 304)


@pytest.fixture(autouse=True)
def _ck_is_absent(monkeypatch, tmp_path):
    monkeypatch.setenv("CK_DIR", str(tmp_path / "absent"))


def ranking_of(times_by_problem):
    entries = [RankingEntry("", p, METHOD, times) for p, times in times_by_problem.items()]
    return Ranking(DEVICE, entries)


@pytest.mark.parametrize(
    ("named", "budget", "cores", "joins"),
    [
        (["ck"], 1, 1, True),
        (["cktune"], 86400, 64, False),
        ([], float("nan"), 64, False),
        ([], 600, 2, False),
        ([], 7200, 2, True),
        ([], 600, 64, True),
        ([], 60, 64, False),
    ],
)
def test_it_joins_when_named_or_when_the_budget_covers_its_compiling(
    monkeypatch, named, budget, cores, joins
):
    monkeypatch.setattr(host, "cores", lambda: cores)
    assert ("ck" in [provider.name for provider in registry.chosen(named, budget)]) == joins


def test_an_id_is_cks_identifier_even_where_cktune_has_no_such_kernel():
    only_in_ck = f"{STEM}_64x256x96_1x4x1_4x64x16"
    named = KernelChoice("gfx942").named(f"ck:gemm_universal_{only_in_ck}")
    assert named.id == f"ck:{only_in_ck}"
    with pytest.raises(InputError, match="Not a legal"):
        KernelChoice("gfx942").named(only_in_ck)


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("nonsense", "gfx942"),
        (LARGE, "sm90"),
        (f"{LARGE}_streamk", "gfx942"),
        (f"{LARGE}_splitk0", "gfx942"),
        (LARGE.replace("256x", "0x"), "gfx942"),
        (LARGE.replace("compv3", "multistage"), "gfx942"),
    ],
)
def test_other_ids_name_no_instance(name, arch):
    assert registry.resolve(f"ck:{name}", arch) is None


@pytest.mark.parametrize(
    ("suffix", "problem", "reason"),
    [
        ("", Problem(64, 64, 64, "bf16"), "it computes"),
        ("", Problem(64, 64, 64, batch=2), "has no batch"),
        ("", Problem(64, 64, 64, beta=1), "has no batch"),
        ("", Problem(64, 64, 64, epilogue="relu(acc)"), "has no batch"),
        ("", Problem(64, 64, 64, lda=65), "A's lines"),
        ("", Problem(32768, 32768, 64), "C takes 2 GiB"),
        ("_splitk4", Problem(64, 64, 544), "K must be a multiple of 128"),
        ("_splitk4", Problem(64, 64, 128), "at least 64 deep"),
    ],
)
def test_it_declines_what_ck_would_not_check(suffix, problem, reason):
    assert reason in registry.resolve(f"ck:{LARGE}{suffix}", "gfx942").why_not(problem)


def test_without_ck_it_lists_nothing_and_the_next_ranked_kernel_is_chosen():
    problem = Problem(64, 64, 64)
    assert not registry.provider_named("ck").candidates(problem, KernelChoice("gfx942").target)
    ranking = ranking_of({problem: {f"ck:{LARGE}": 1, SMALL: 2}})
    selection = Selector(None, "gfx942").select(problem, ranking)
    assert selection.kernel.id == SMALL
    assert "CK_DIR" in dict(selection.skipped)[f"ck:{LARGE}"]


_PROGRAM = """
#include <iostream>
#include "heuristic.hpp"
void show(const cktune::Heuristic& heuristic, int m, int n, int k) {
  for (const std::string& id : heuristic.rank(m, n, k)) std::cout << id << " ";
  std::cout << "\\n";
}
int main() {
  show({"fp16", "rcr"}, 4096, 4096, 4096);
  show({"fp16", "rcr"}, 16, 4096, 4096);
  show({"fp16", "rcr"}, 8192, 8192, 512);
  show({"fp16", "rcr"}, 8, 8192, 512);
  show({"fp8", "rcr", "bf16"}, 64, 64, 64);
}
"""


def test_the_header_holds_only_cks_instances_under_cks_identifiers_and_has_no_caveat(
    capsys, tmp_path
):
    own, fp8 = f"{STEM}_128x128x64_2x2x1_32x32x16", LARGE.replace("fp16", "fp8")
    ranking = ranking_of(
        {
            Problem(4096, 4096, 4096): {own: 90, "vendor": 95, f"ck:{LARGE}": 100},
            Problem(16, 4096, 4096): {f"ck:{SMALL}_splitk4": 9, own: 30},
            Problem(8, 8192, 512): {own: 5},
            Problem(64, 64, 64, "fp8", out_dtype="bf16"): {f"ck:{fp8}_out-bf16": 3},
        }
    )
    with editing(tmp_path / "ranking.json", DEVICE, create=True) as stored:
        stored.entries = ranking.entries
    done = cli(capsys, "export", tmp_path / "ranking.json", "-o", tmp_path / "heuristic.hpp")
    assert (done.code, done.err) == (0, "")
    (tmp_path / "main.cpp").write_text(_PROGRAM)
    subprocess.run(["c++", "-std=c++17", "main.cpp", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, text=True).stdout
    large_first, small_first = [LARGE, f"{SMALL}_splitk4"], [f"{SMALL}_splitk4", LARGE]
    assert [line.split() for line in printed.splitlines()] == [
        large_first,
        small_first,
        large_first,
        small_first,
        [fp8],
    ]
