import math

import numpy as np
import pytest

from cktune import InputError, Problem, calculate_tflops


def test_defaults_are_tight_fp16_rcr():
    problem = Problem(2, 3, 5)
    assert (problem.dtype, problem.out_dtype, problem.layout) == ("fp16", "fp16", "rcr")
    assert (problem.lda, problem.ldb, problem.ldc, problem.flops) == (5, 5, 3, 60)
    assert (
        problem == Problem(2, 3, 5, "torch.float16", "RCR", lda=5) == Problem(2, 3, 5, np.float16)
    )


@pytest.mark.parametrize("change", [{"lda": 9}, {"b_dtype": "bf16"}, {"beta": 1}, {"batch": 2}])
def test_problems_that_differ_in_one_field_stay_apart_and_survive_json(change):
    problem = Problem(8, 8, 8, **change)
    assert len({problem, Problem(8, 8, 8)}) == 2
    assert Problem.from_json(problem.to_json()) == problem
    assert next(iter(change)) in str(problem)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"m": 0}, "m is 0"),
        ({"k": -1}, "k is -1"),
        ({"batch": 0}, "batch"),
        ({"n": 2**31}, "n is"),
        ({"lda": 7}, "lda is 7"),
        ({"alpha": math.nan}, "finite"),
        ({"beta": 1e39}, "finite"),
    ],
)
def test_an_impossible_problem_is_not_valid_and_says_why(fields, cause):
    problem = Problem(**{"m": 8, "n": 8, "k": 8} | fields)
    assert not problem.is_valid()
    assert cause in problem.why_invalid()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "fp61"}, "Did you mean fp16"),
        ({"layout": "rcx"}, "Unknown layout"),
        ({"m": 1.5}, "whole number"),
    ],
)
def test_unknown_values_never_become_defaults(fields, message):
    with pytest.raises(InputError, match=message):
        Problem(**{"m": 8, "n": 8, "k": 8} | fields)


@pytest.mark.parametrize(
    ("a", "b", "flags", "layout"),
    [
        ((2, 5), (5, 3), (False, False), "rrr"),
        ((2, 5), (3, 5), (False, True), "rcr"),
        ((5, 2), (5, 3), (True, False), "crr"),
        ((5, 2), (3, 5), (True, True), "ccr"),
    ],
)
def test_from_ab_reads_shapes_and_transposes(a, b, flags, layout):
    assert Problem.from_ab(a, b, *flags) == Problem(2, 3, 5, layout=layout)


def test_from_ab_reads_the_types_and_strides_of_arrays():
    x, w = np.zeros((2, 8), np.float32)[:, :5], np.zeros((3, 5), np.float32)
    expected = Problem(2, 3, 5, "fp32", "rcr", lda=8, beta=1)
    assert (
        Problem.from_ab(x, w.T, beta=1)
        == Problem.from_ab(x, w, transpose_b=True, beta=1)
        == expected
    )
    assert Problem.from_ab(x, w[:1].T).layout == "rcr"
    assert Problem.from_ab((4, 2, 5), (4, 5, 3)).batch == 4


def test_from_ab_refuses_operands_that_do_not_multiply():
    with pytest.raises(InputError, match="A is 2x5 and B is 3x5"):
        Problem.from_ab((2, 5), (3, 5))
    with pytest.raises(InputError, match="follow one another"):
        Problem.from_ab(np.zeros((2, 8, 4), np.float32)[:, :4], (2, 4, 4))
    with pytest.raises(InputError, match="contiguous"):
        Problem.from_ab(np.zeros((4, 8), np.float32)[:, ::2], (4, 4))


def test_tflops():
    assert calculate_tflops(1000, 1000, 1000, time_ms=2) == 1
    with pytest.raises(InputError):
        calculate_tflops(1, 1, 1, 0)
