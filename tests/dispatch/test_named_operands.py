from types import SimpleNamespace

import numpy as np
import pytest

from cktune import ConvProblem, Dispatcher, ElementwiseProblem, InputError, Problem
from cktune.model.matrix import Matrix
from tests.tensors import assert_right

dispatcher = Dispatcher(device="cpu")


def convolution(**fields):
    return ConvProblem(2, 3, 4, (5, 6), 3, dtype="fp32", **fields)


@pytest.mark.parametrize(
    ("problem", "names"),
    [
        (Problem(5, 7, 9, "fp32", beta=1), "a b c"),
        (Problem(5, 7, 9, "fp32", epilogue="acc * d0 + bias"), "a b c"),
        (convolution(epilogue="acc + bias"), "x w y"),
        (convolution(direction="bwd_data"), "dy w dx"),
        (convolution(direction="bwd_weight"), "dy x dw"),
        (ElementwiseProblem("relu(x)", (5, 7)), "x - out"),
        (ElementwiseProblem("x * gain + bias", (5, 7)), "bias gain out"),
    ],
    ids=str,
)
def test_call_takes_each_operand_by_its_name(problem, names):
    def by_name(a, b, c, problem, scales, d_tensors):
        first = {name: x for name, x in zip(names.split(), (a, b, c), strict=True) if name != "-"}
        dispatcher.call(problem, **first, **d_tensors or {})

    assert_right(by_name, problem)


def test_scales_keep_their_slots_ahead_of_a_formulas_tensors():
    problem = Problem(8, 8, 16, "fp8", scale="row", epilogue="acc + bias")
    slots = {operand.name: operand.slot for operand in problem.operands}
    assert slots == {"a": 0, "b": 1, "c": 2, "scale_a": 4, "scale_b": 5, "bias": 6}


def test_a_wrong_name_is_refused_with_the_right_ones():
    x = np.ones(4, np.float32)
    with pytest.raises(InputError, match="are x, out: out is missing, y is unknown"):
        dispatcher.call(ElementwiseProblem("relu(x)", 4), x=x, y=x.copy())


def test_elements_of_four_bits_share_bytes():
    matrix = Matrix("w", SimpleNamespace(bits=4), 1, 3, 5, row_major=True, ld=8)
    assert (matrix.payload_bytes, matrix.span_bytes) == (8, 11)
