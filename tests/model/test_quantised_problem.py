import json

import pytest

from cktune import InputError, Problem
from cktune.model.problems import read_problem
from tests.support import cli

NEW = [
    Problem(3, 200, 300, "fp8", scale="block", scale_order="kn"),
    Problem(3, 200, 300, "fp8", out_dtype="fp8", scale="tensor"),
    Problem(3, 200, 300, "int8", scale="row"),
    Problem(3, 200, 320, "bf16", b_dtype="int4", group_size=-1, zero_point=True),
    Problem(3, 200, 320, "fp16", b_dtype="mxfp4"),
]


@pytest.mark.parametrize("problem", NEW, ids=str)
def test_it_is_stored_as_version_2_and_spelt_as_an_argument(problem, capsys):
    assert (read_problem(problem.to_json()), problem.format_version) == (problem, 2)
    selection = cli(capsys, "select", problem.as_argument(), "--arch", "avx2", "--json")
    assert selection.code == 0, selection.err
    assert selection.json["selections"][0]["problem"] == problem.to_json() | {"count": 1}


def test_a_ranking_that_holds_one_is_version_2_and_exports_as_a_table(capsys, tmp_path):
    problem, ranking, table = NEW[3], tmp_path / "ranking.json", tmp_path / "table.csv"
    options = "--device", "cpu", "--provider", "cktune", "-o", ranking
    assert cli(capsys, "bench", problem.as_argument(), *options).code == 0
    assert json.loads(ranking.read_text())["version"] == 2
    assert cli(capsys, "export", ranking, "--format", "csv", "-o", table).code == 0
    (row,) = cli(capsys, "select", table, "--arch", "avx2", "--json").json["selections"]
    assert problem.to_json().items() <= row["problem"].items()


def test_other_problems_are_stored_as_before():
    problem = Problem(3, 200, 300, "fp8", scale="row")
    assert problem.format_version == 1
    assert not {"scale_order", "group_size", "zero_point"} & {*problem.to_json(), *problem.cells}


def test_block_scales_round_up():
    a, b = Problem(3, 200, 300, "fp8", scale="block").scales
    assert (a.logical_shape, a.strides[1:]) == ((3, 3), (1, 3))
    assert (b.logical_shape, b.strides[1:]) == ((2, 3), (3, 1))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"b_dtype": "int4"}, "group_size 128 does not divide K = 320"),
        ({"b_dtype": "int4", "group_size": 20}, "multiple of 32"),
        ({"b_dtype": "mxfp4", "group_size": 64}, "mxfp4 has groups of 32"),
        ({"b_dtype": "mxfp4", "zero_point": True}, "only int4 weights have zero points"),
        ({"b_dtype": "mxfp4", "dtype": "fp32"}, "need fp16 or bf16 activations"),
        ({"b_dtype": "mxfp4", "layout": "rrr"}, "need layout rcr"),
        ({"b_dtype": "mxfp4", "ldb": 330}, "ldb is 330"),
        ({"dtype": "int4"}, "dtype cannot be int4"),
        ({"group_size": 64}, "only int4 and mxfp4 have a group_size"),
        ({"dtype": "int8", "scale": "block"}, "only fp8 and bf8 operands have block scales"),
        ({"dtype": "int8", "scale": "row", "out_dtype": "int32"}, "C cannot be int32"),
        ({"dtype": "fp8", "scale": "row", "out_dtype": "fp8", "beta": 1}, "beta must be 0"),
    ],
)
def test_a_refusal_names_its_cause(fields, cause):
    with pytest.raises(InputError, match=cause):
        Problem(3, 200, 320, **fields).checked()
