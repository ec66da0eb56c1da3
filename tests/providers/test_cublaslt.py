"""The cuBLASLt provider, against a stand-in library that computes on the CPU."""

import subprocess
from pathlib import Path

import pytest

from cktune import Dispatcher, Problem, Ranking
from cktune.model.accuracy import Accuracy
from cktune.model.arch import Backend
from cktune.model.plan import ALIGNED
from cktune.providers import registry
from cktune.providers.cublaslt.algorithm import Algorithm
from cktune.providers.cublaslt.provider import CublasLt
from cktune.runtime.discovery import open_device
from tests.providers.proof import fault_of
from tests.support import CPU, assert_computes, cli

PLAIN = Algorithm(66, 20, 1, 0, 0, 0, 0, 0, 0)
IN_PLACE = PLAIN._replace(splitk=16, reduction=1)
FASTEST, WRONG = PLAIN._replace(tile=23), PLAIN._replace(tile=15)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("cublaslt") / "libcublasLt.so"
    source = Path(__file__).with_name("stand_in_cublaslt.cpp")
    subprocess.run(["c++", "-std=c++17", "-O1", "-shared", "-fPIC", source, "-o", path], check=True)
    return str(path)


@pytest.fixture
def provider(library):
    """It takes the place of the real one, and of PyTorch's default call."""
    stand_in, listed = CublasLt(library), registry.providers()
    stand_in.backends = (Backend.CPU,)
    before = list(listed)
    listed[:] = [stand_in if p.name == "cublaslt" else p for p in before if p.name != "torch"]
    yield stand_in
    listed[:] = before


@pytest.mark.parametrize(
    "problem",
    [
        *(Problem(5, 9, 130, "bf16", layout) for layout in ("rcr", "rrr", "crr", "ccr")),
        Problem(5, 9, 40, "fp32", lda=48, ldb=44, ldc=12, alpha=2, beta=-1),
        Problem(5, 9, 40, "fp32", batch=3, broadcast="b"),
        Problem(5, 9, 4096, "bf16", epilogue="acc + bias"),
        Problem(5, 9, 40, "bf16", epilogue="relu(acc + bias)", beta=1, batch=2),
        Problem(5, 9, 40, "fp32", epilogue="fast_gelu(acc)"),
        Problem(4, 140, 500, "fp8", out_dtype="bf16", scale="block", epilogue="acc + bias"),
        Problem(5, 16, 48, "fp8", out_dtype="fp8", scale="tensor"),
    ],
    ids=str,
)
def test_each_listed_algorithm_is_right_and_comes_back_from_its_id(provider, problem):
    device = open_device("cpu")
    listed = provider.discover(problem, device, ALIGNED)
    assert [call.id for call in listed] == [PLAIN.id, IN_PLACE.id]
    for name in (PLAIN.id, IN_PLACE.id, FASTEST.id, "vendor"):
        assert fault_of(registry.resolve(name, CPU), problem, device) is None


def test_only_an_algorithm_that_reduces_in_cs_type_may_round_its_partial_sums(provider):
    problem, device = Problem(16, 16, 4096, "bf16"), open_device("cpu")
    plain, in_place = provider.discover(problem, device, ALIGNED)
    assert plain.accuracy(problem) is Accuracy.FULL
    assert "elements wrong" in fault_of(in_place, problem, device, Accuracy.FULL)


def test_variants_change_one_choice_and_keep_their_sums_in_fp32(provider):
    found = provider.variants(PLAIN.id, Problem(8, 8, 512, "fp32"), open_device("cpu"), ALIGNED)
    splits = {PLAIN._replace(splitk=parts, reduction=2) for parts in (2, 3, 4)}
    assert {Algorithm.parse(call.id) for call in found} == {FASTEST, WRONG, *splits}


@pytest.mark.parametrize(
    "text", ["cublaslt:", PLAIN.id + "0", PLAIN.id[:-1] + "65536", "cublaslt:1"]
)
def test_a_malformed_id_names_nothing(text):
    assert registry.resolve(text, "sm90") is None


def test_what_it_cannot_run_is_declined_with_the_reason(provider):
    device, call = open_device("cpu"), registry.resolve(FASTEST.id, CPU)
    assert "fuses only" in call.why_not(Problem(8, 8, 8, epilogue="gelu(acc)"))
    assert "refuses" in call.why_not_here(Problem(8, 8, 8, "fp16"), device, None)
    assert provider.discover(Problem(8, 8, 8, "fp16"), device, ALIGNED) == []
    misaligned, problem = (4, 4, 4), Problem(8, 8, 8, "fp32")
    assert "aligned to 4" in call.why_not_here(problem, device, misaligned)
    assert [each.id for each in provider.discover(problem, device, misaligned)] == [PLAIN.id]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"scale_order": "kk"}, "only in scale_order mk"),
        ({"out_dtype": "fp8", "scale": "none", "beta": 1}, "beta must be 0"),
        ({"m": 6}, "multiples of 4"),
        ({"k": 640}, "multiples of 4"),
        ({"dtype": "int8", "scale": "row"}, "only for fp8"),
        ({"dtype": "bf16", "b_dtype": "int4", "scale": "none"}, "these types"),
    ],
)
def test_scales_that_it_would_misread_are_declined(provider, fields, reason):
    usual = {"m": 8, "n": 256, "k": 512, "dtype": "fp8", "out_dtype": "bf16", "scale": "block"}
    assert reason in registry.resolve(PLAIN.id, CPU).why_not(Problem(**usual | fields))


def test_a_winner_beyond_the_heuristics_picks_is_ranked_dispatched_and_gated(
    provider, capsys, monkeypatch, tmp_path
):
    monkeypatch.setattr("cktune.measure.bulk_screening.SEARCH_SECONDS", 60)
    monkeypatch.setattr(provider, "has_default_call", False)
    problem, ranking = Problem(6, 10, 64, "fp32"), tmp_path / "r.json"
    workload, options = problem.as_argument(), ("--device=cpu", "--json")
    done = cli(capsys, "bench", workload, "--provider=cublaslt", "-o", ranking, *options)
    statuses = {row["kernel"]: row["status"] for row in done.json["results"]}
    assert (statuses[WRONG.id], done.json["vendor"]) == ("wrong", "cuBLASLt's best")
    assert Ranking.load(ranking).measured(problem)[0] == FASTEST.id
    dispatcher = Dispatcher.from_ranking(ranking)
    assert dispatcher.select_kernel(problem).id == FASTEST.id
    assert_computes(dispatcher.run, problem)

    baseline = tmp_path / "baseline.json"
    cli(capsys, "gate", "record", workload, "--ranking", ranking, "-o", baseline, *options)
    ranking.write_text(ranking.read_text().replace(FASTEST.id, PLAIN.id))
    (row,) = cli(capsys, "gate", "check", baseline, *options).json["results"]
    assert (row["verdict"], row["baseline_kernel"]) == ("slower", FASTEST.id)
