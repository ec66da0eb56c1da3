import json

import numpy as np
import pytest

from cktune import ConvProblem, ConvProblemBuilder, ElementwiseProblem, InputError, Problem
from cktune.model.problems import read_problem
from cktune.workloads.reader import read_workloads

PLAIN = {"n": 2, "c": 4, "k": 6, "input": (9, 11), "filter": 3}
EVERY_KIND = [
    ConvProblem(**PLAIN),
    ConvProblem(**PLAIN, g=3, stride=(2, 1), pad=1, pad_right=(0, 2), direction="bwd_data"),
    ConvProblem(1, 1, 1, 17, 5, dilation=2, layout="NCW", epilogue="max(acc, bias)", dtype="bf16"),
    ElementwiseProblem("clamp(x, row0, 1) == y", (3, 5, 7), "fp16"),
    Problem(3, 5, 7, epilogue="gelu(bias + acc)"),
    Problem(3, 5, 7, batch=2, beta=1, epilogue="min(acc, d1) * col0"),
]


def test_sizes_follow_from_the_fields():
    problem = ConvProblem(
        2, 4, 6, (9, 11), (3, 2), g=5, stride=(2, 3), dilation=(2, 1), pad=(1, 0), pad_right=2
    )
    assert (problem.output, problem.flops) == ((4, 4), 2 * 2 * 5 * 6 * 4 * 16 * 6)
    assert [t.forms[0][0] for t in problem.matrices] == [
        (2, 20, 9, 11),
        (30, 4, 3, 2),
        (2, 30, 4, 4),
    ]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"stride": 0}, "stride is 0x0"),
        ({"dilation": (1, -1)}, "dilation is 1x-1"),
        ({"pad": -1}, "pad is -1x-1"),
        ({"g": 0}, "g is 0"),
        (
            {"filter": (3, 13), "pad": (0, 1), "pad_right": 0},
            "spans 13, and is larger than the padded input of 12",
        ),
        ({"dilation": 5}, "spans 11"),
        ({"filter": (3, 3, 3)}, "the same 1 to 3 axes"),
        ({"n": 2**30}, "31 bits"),
        ({"dtype": "int8"}, "fp16 or bf16 or fp32"),
        ({"direction": "bwd_data", "epilogue": "relu(acc)"}, "only a forward"),
    ],
)
def test_an_impossible_convolution_is_refused_with_the_cause(fields, cause):
    problem = ConvProblem(**PLAIN | fields)
    assert not problem.is_valid()
    with pytest.raises(InputError, match=cause):
        problem.checked()


def test_the_builder_takes_all_groups_channels_and_refuses_what_they_do_not_divide():
    layer = (
        ConvProblemBuilder()
        .batch(2)
        .input_size(9, 11)
        .filter_size(3)
        .groups(4)
        .padding(1, right=(0, 2))
    )
    built = layer.channels(16, 24).direction("BackwardWeight").build()
    assert built == ConvProblem(**PLAIN, g=4, pad=1, pad_right=(0, 2), direction="bwd_weight")
    with pytest.raises(InputError, match="30 channels do not divide into 4 groups"):
        layer.channels(30, 24).build()
    with pytest.raises(InputError, match=r"needs channels\(\)"):
        layer.build()
    with pytest.raises(InputError, match="stride is 0x0"):
        layer.channels(16, 24).stride(0).build()


def test_tensors_give_the_sizes_groups_type_and_layout():
    x, w = np.zeros((2, 9, 11, 12), np.float16), np.zeros((18, 3, 3, 4), np.float16)
    last = ConvProblem.from_tensors(x.transpose(0, 3, 1, 2), w.transpose(0, 3, 1, 2), stride=2)
    assert last == ConvProblem(**PLAIN, g=3, stride=2)
    assert (
        ConvProblem.from_tensors(np.zeros((2, 4, 9), np.float32), np.zeros((6, 4, 3))).layout
        == "NCW"
    )
    with pytest.raises(InputError, match="no number of groups"):
        ConvProblem.from_tensors(x, np.zeros((18, 4, 3, 3)))


@pytest.mark.parametrize("problem", EVERY_KIND, ids=str)
def test_a_problem_survives_json_and_the_command_line(problem):
    assert read_problem(json.loads(json.dumps(problem.to_json()))) == problem
    assert [item.problem for item in read_workloads([problem.as_argument()])] == [problem]


def test_spellings_of_an_epilogue_are_one_problem_and_other_epilogues_are_not():
    def fused(text):
        return Problem(4, 4, 4, epilogue=text)

    assert fused("Relu") == fused(" relu( (acc) )") != fused("relu(acc + bias)")
    assert fused("MultiDAdd") == fused("d1 + (acc + d0)")
    assert fused("PassThrough") == fused("") == Problem(4, 4, 4)
    for text, cause in (("d0 + 1", "never uses acc"), ("acc + bais", "Did you mean bias")):
        with pytest.raises(InputError, match=cause):
            fused(text)
    assert "int32" in Problem(4, 4, 4, "int8", epilogue="Relu").why_invalid()
