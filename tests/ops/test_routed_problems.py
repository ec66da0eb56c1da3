"""Grouped GEMMs and expert layers as problems, and through the commands."""

import numpy as np
import pytest

from cktune import Dispatcher, GroupedProblem, InputError, MoeProblem, Problem
from cktune.dispatch.ranking import Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.export.csv_table import as_csv
from cktune.model.arch import DeviceModel
from cktune.model.problems import read_problem
from cktune.model.reading import ProblemReading
from cktune.model.records import METHOD
from cktune.workloads import saving
from cktune.workloads.reader import read_workloads
from cktune.workloads.readings import WorkloadCall
from tests import experts
from tests.support import cli

LAYER = MoeProblem(8, 6, 2, 64, 32)
GRADIENT = GroupedProblem(20, 9, 40, 5, layout="crr")
VARIED = [
    LAYER,
    LAYER.changed(gate="clamped", interleaved=True, bias=True, b_dtype="mxfp4", skew=1.5),
    LAYER.changed(dtype="fp16", b_dtype="int4", group_size=32, zero_point=True),
    LAYER.changed(b_dtype="fp8", expert_parallel=4),
    LAYER.changed(layout="rrr", gate="geglu_tanh"),
    GRADIENT,
    GRADIENT.changed(groups=1),
    GroupedProblem(7, 8, 256, 3, b_dtype="int4", group_size=-1),
]


def read(*arguments):
    return [item.problem for item in read_workloads(list(map(str, arguments)))]


@pytest.mark.parametrize("problem", VARIED, ids=str)
def test_a_problem_survives_json_and_its_argument(problem):
    assert read_problem(problem.to_json()) == problem
    assert read(problem.as_argument()) == [problem]


@pytest.mark.filterwarnings("ignore:.*unknown column")
def test_an_exported_table_and_a_saved_workload_read_back(tmp_path):
    problems = [*VARIED, Problem(4, 5, 6)]
    entries = [RankingEntry(str(problem), problem, METHOD, {"k": 1.0}) for problem in problems]
    (tmp_path / "ranked.csv").write_text(as_csv(Ranking(DeviceModel("", "sm90", 132), entries)))
    assert read(tmp_path / "ranked.csv") == problems
    (tmp_path / "saved.csv").write_text(
        saving.as_csv(WorkloadCall(ProblemReading(x, x.dtype), 1, None) for x in VARIED)
    )
    assert read(tmp_path / "saved.csv") == VARIED


def test_a_row_with_several_groups_is_a_grouped_gemm(tmp_path):
    rows = (f"4,5,6,{groups},bf16" for groups in ("8", "12.0", "1"))
    (tmp_path / "w.csv").write_text("\n".join(["m,n,k,groups,dtype", *rows]))
    grouped = [GroupedProblem(4, 5, 6, groups) for groups in (8, 12)]
    assert read(tmp_path / "w.csv") == [*grouped, Problem(4, 5, 6, "bf16")]


def test_an_argument_has_the_defaults_of_the_class():
    assert read("moe,tokens=8,experts=6,top_k=2,hidden=64,intermediate=32") == [LAYER]
    assert read("grouped,m=1,n=2,k=3,groups=4") == [GroupedProblem(1, 2, 3, 4)]


def test_the_shipped_workload_is_read_whole():
    problems = read("moe")
    assert (len(problems), problems[4]) == (20, MoeProblem(1, 128, 8, 2048, 768, "bf16"))


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (LAYER.changed(tokens=0), "tokens is 0"),
        (LAYER.changed(top_k=7), "top_k is 7, and with these experts the most is 6"),
        (LAYER.changed(experts=1025), "the most is 1024"),
        (LAYER.changed(tokens=2**30), "it routes 2147483648 rows"),
        (LAYER.changed(dtype="fp8"), "Weights' types go in b_dtype"),
        (LAYER.changed(b_dtype="fp16"), "must be bf16, fp8, int4 or mxfp4"),
        (LAYER.changed(b_dtype="int4", group_size=64), "64 does not divide intermediate = 32"),
        (LAYER.changed(b_dtype="mxfp4", layout="rrr"), "need layout rcr"),
        (LAYER.changed(scale="block"), "scale must be block for fp8 weights"),
        (LAYER.changed(zero_point=True), "only int4 and mxfp4"),
        (LAYER.changed(skew=float("nan")), "skew is nan"),
        (LAYER.changed(expert_parallel=0), "expert_parallel is 0"),
        (GRADIENT.changed(layout="ccr"), "crr for the weight gradient"),
    ],
)
def test_an_invalid_problem_names_its_cause(problem, cause):
    with pytest.raises(InputError, match=cause):
        problem.checked()


def test_one_expert_is_a_dense_gated_mlp():
    problem = LAYER.changed(experts=1, top_k=1)
    given = experts.operands(problem)
    given["topk_weights"][:] = 1
    Dispatcher(device="cpu").call(problem, **given)
    x, w1, w2 = (given[name].astype(float) for name in ("x", "w1", "w2"))
    gate, up = np.hsplit(x @ w1.T, 2)
    expected = gate / (1 + np.exp(-gate)) * up @ w2.T
    np.testing.assert_allclose(given["y"].astype(float), expected, atol=0.02 * abs(expected).max())


def test_they_are_tuned_dispatched_at_other_loads_and_gated(capsys, tmp_path):
    ranking, baseline = tmp_path / "ranking.json", tmp_path / "baseline.json"
    kernels = [experts.cpu_kernel_for(problem.variant) for problem in (LAYER, GRADIENT)]
    tables = (
        f'[[kernels]]\narch = "cpu"\nop = "{p.op}"\ndtype = "bf16"\nlayout = "{p.layout}"\n'
        for p in (LAYER, GRADIENT)
    )
    (tmp_path / "set.toml").write_text("".join(tables))
    workload = LAYER.as_argument(), GRADIENT.as_argument()
    options = "--device=cpu", "--provider=cktune"
    done = cli(capsys, "tune", *workload, *options, "--set", tmp_path / "set.toml", "-o", ranking)
    assert done.code == 0, done.err

    dispatcher = Dispatcher.from_ranking(ranking)
    for problem, kernel in zip((LAYER, GRADIENT), kernels, strict=True):
        assert Ranking.load(ranking).incumbent(problem) == kernel.id
        fewer = problem.with_load(problem.load - 3)
        assert [dispatcher.explain(x).source for x in (problem, fewer)] == ["exact", "nearby"]
        given = experts.operands(fewer, seed=1)
        dispatcher.call(fewer, **given)
        experts.assert_close(fewer, given)

    done = cli(
        capsys, "gate", "record", *workload, options[0], "--ranking", ranking, "-o", baseline
    )
    assert done.code == 0, done.err
    done = cli(capsys, "gate", "check", baseline, "--threshold=90%", "--json")
    verdicts = [row["verdict"] for row in done.json["results"]]
    assert len(verdicts) == 2
    assert set(verdicts) <= {"same", "faster", "unsure"}


@pytest.mark.parametrize("problem", [LAYER, GRADIENT], ids=["moe", "grouped"])
def test_a_kernel_is_verified_on_the_edge_cases(capsys, problem):
    kernel = experts.cpu_kernel_for(problem.variant)
    options = "--edges", "--device=cpu", "--kernel", kernel.id, "--json"
    done = cli(capsys, "verify", problem.as_argument(), *options)
    assert (done.code, {row["status"] for row in done.json["results"]}) == (0, {"ok"}), done.err
    assert {"skewed", "misaligned"} < {row["name"] for row in done.json["results"]}
