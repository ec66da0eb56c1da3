"""Convolutions, epilogues and formulas through the same commands as plain GEMMs."""

import pytest

from cktune import ConvProblem, Dispatcher, ElementwiseProblem, Problem, Ranking
from cktune.workloads.reader import read_workloads
from tests.support import CPU, cli
from tests.tensors import assert_right

TABLE = """name,m,n,k,c,input,filter,stride,pad,expression,shape,dtype,count
layer,,2,8,4,9x9,3,2,1,,,fp32,3
linear,24,16,8,,,,,,,,fp32,2
larger,,,,,,,,,"max(a, b)",32x32,fp32,1
"""
LAYER = ConvProblem(2, 4, 8, (9, 9), 3, stride=2, pad=1, dtype="fp32")
SET = """dtype = "fp32"
[[kernels]]
layout = ["nhwgc"]
tile = "48x64x32"
[[kernels]]
layout = "rcr"
tile = "48x64x32"
[[kernels]]
pipeline = "elementwise"
tile = "1x4x1"
"""


def test_a_mixed_table_is_tuned_dispatched_exported_reported_and_gated(capsys, tmp_path):
    table, kernels, ranking = tmp_path / "w.csv", tmp_path / "s.toml", tmp_path / "r.json"
    table.write_text(TABLE), kernels.write_text(SET)
    workload = table, "--epilogue=relu(acc + bias)"
    tuned = cli(
        capsys,
        "tune",
        *workload,
        "--set",
        kernels,
        "--device=cpu",
        "--no-vendor",
        "-o",
        ranking,
        "--json",
    )
    assert (tuned.code, [row["status"] for row in tuned.json["results"]]) == (0, ["ok"] * 5)
    problems = {
        ConvProblem(**vars(LAYER) | {"epilogue": "relu(acc + bias)"}),
        *(ConvProblem(**vars(LAYER) | {"direction": way}) for way in ("bwd_data", "bwd_weight")),
        Problem(24, 16, 8, "fp32", epilogue="relu(acc + bias)"),
        ElementwiseProblem("max(a, b)", (32, 32)),
    }
    assert set(Ranking.load(ranking).problems) == problems

    dispatcher = Dispatcher.from_ranking(ranking)
    for problem in problems:
        choice = dispatcher.explain(problem)
        assert choice.source == "exact"
        assert_right(choice.kernel.run, problem)
    unfused = cli(capsys, "select", table, "--ranking", ranking, "--json").json["selections"]
    assert [row["name"] for row in unfused if row["source"] != "exact"] == ["layer:fwd", "linear"]

    exported, again = tmp_path / "r.csv", tmp_path / "again.json"
    assert cli(capsys, "export", ranking, "-o", exported).code == 0
    assert cli(capsys, "import", exported, "--arch", CPU, "-o", again).code == 0
    assert set(Ranking.load(again).problems) == problems
    assert "layer:bwd_data" in str(cli(capsys, "report", ranking, "--json").json["results"])

    baseline = tmp_path / "b.json"
    assert (
        cli(
            capsys,
            "gate",
            "record",
            *workload,
            "--ranking",
            ranking,
            "--device=cpu",
            "-o",
            baseline,
        ).code
        == 0
    )
    checked = cli(capsys, "gate", "check", baseline, "--threshold=90%", "--json")
    assert (checked.code, len(checked.json["results"])) == (0, 5)


def test_a_search_of_the_whole_space_fits_a_heuristic_for_other_convolutions(capsys, tmp_path):
    layer = "conv,n=2,c=4,k=8,input=9x9,filter=3,dtype=fp32,direction=bwd_weight"
    ranking, fitted = tmp_path / "r.json", tmp_path / "f.json"
    assert cli(capsys, "tune", layer, "--device=cpu", "--patience=1", "-o", ranking).code == 0
    assert cli(capsys, "fit", tmp_path / "r.records", "-o", fitted).code == 0
    other = cli(capsys, "select", layer.replace("n=2", "n=5"), "--ranking", fitted, "--json")
    assert [row["source"] for row in other.json["selections"]] == ["model"]


def test_list_and_describe_know_convolutions(capsys):
    listed = cli(
        capsys,
        "list",
        "--arch",
        CPU,
        "--direction=bwd_data",
        "--dtype=bf16",
        "--layout=nwgc",
        "--json",
    )
    names = [kernel["name"] for kernel in listed.json["kernels"]]
    assert names
    assert all(name.startswith("conv_bf16_nwgc") and name.endswith("bwd-data") for name in names)
    assert "1-D convolution, bwd_data" in cli(capsys, "describe", names[0], "--arch", CPU).out


@pytest.mark.parametrize(
    ("workload", "cause"),
    [
        ("conv,n=1,c=1,k=1,input=4x4,filter=3,stride=0", "stride is 0x0"),
        ("conv,n=1,c=1,k=1,input=4x4,filter=7,pad=1", "larger than the padded input of 6"),
        ("conv,n=1,c=1,k=1,input=4,filter=3,direction=up", "Unknown direction"),
        ("conv,n=1,c=1,k=1,input=4,filter=3,dtype=int8", "no kernel has int8"),
        ("conv,n=1,c=1,k=1,input=4x4,filter=3,layout=CHWN", "neither NHWC nor NCHW"),
        ("conv,m=1", "NAME=VALUE pairs"),
        ("elementwise,expression=acc + 1,shape=4", "acc cannot name"),
        ("8x8x8,bias=1,epilogue=relu(acc)", "contradicts"),
    ],
)
def test_a_bad_problem_exits_2_with_the_cause(capsys, workload, cause):
    done = cli(capsys, "select", workload)
    assert (done.code, cause in " ".join(done.err.split())) == (2, True), done.err


def test_a_logs_bias_and_activation_become_the_epilogue(tmp_path):
    (log := tmp_path / "model.log").write_text(
        "hipblaslt-bench -m 64 -n 8 -k 32 --transA T --transB N --a_type f16_r --b_type f16_r "
        "--c_type f16_r --d_type f16_r --bias_vector --activation_type gelu\n"
    )
    (item,) = read_workloads([str(log)])
    assert item.problem.epilogue == "fast_gelu(acc + bias)"
