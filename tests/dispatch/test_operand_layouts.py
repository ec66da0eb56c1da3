"""An array is read as the logical array that it is, or refused: never against its strides."""

import copy
import pickle
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from cktune import (
    CompiledKernel,
    ConvProblem,
    Dispatcher,
    ElementwiseProblem,
    InputError,
    Problem,
    Registry,
    validate_result,
)
from cktune.writer import elementwise
from tests.support import cpu_kernel
from tests.tensors import convolve

pytestmark = pytest.mark.filterwarnings("error")

SQUARE = Problem(8, 32, 32, "fp32")
CUBIC = ConvProblem(2, 3, 16, (8, 8), 3, dtype="fp32")


def whole(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


@pytest.fixture
def dispatcher():
    for layout in ("rcr", "rrr", "crr", "ccr"):
        Registry.default().register_kernel(cpu_kernel(layout=layout))
    return Dispatcher(device="cpu")


def entry_points(dispatcher):
    """Each takes A, B, C and the problem."""
    kernel = cpu_kernel()
    return [
        dispatcher.run,
        dispatcher.launch,
        dispatcher.validate,
        lambda a, b, c, problem: dispatcher.run_fused(a, b, c, None, problem),
        lambda a, b, c, problem: dispatcher.launch_fused(a, b, c, None, problem),
        partial(dispatcher.run_explicit, kernel.id),
        kernel.run,
        kernel.validate,
    ]


def test_a_row_major_square_b_is_refused_everywhere_and_each_fix_works(dispatcher):
    a, b, c = whole(8, 32), whole(32, 32), np.zeros((8, 32), np.float32)
    for call in entry_points(dispatcher):
        with pytest.raises(InputError, match=r"B is square.*from_ab.*\.T.*transpose_b=True"):
            call(a, b, c, SQUARE)
    assert not c.any()
    for given, problem, expected in [
        (b, Problem.from_ab(a, b), a @ b),
        (b.T, SQUARE, a @ b.T),
        (b, Problem.from_ab(a, b, transpose_b=True), a @ b.T),
    ]:
        dispatcher.run(a, given, c, problem)
        np.testing.assert_array_equal(c, expected)
        assert dispatcher.validate(a, given, c, problem)


def test_a_row_major_square_a_is_refused_unless_it_was_declared_transposed(dispatcher):
    a, b, c = whole(3, 8, 8), whole(3, 8, 5), whole(3, 8, 5)
    with pytest.raises(InputError, match=r"A is square.*transpose_a=True"):
        dispatcher.run(a, b, c, Problem(8, 5, 8, "fp32", "crr", batch=3))
    dispatcher.run(a, b, c, Problem.from_ab(a, b, transpose_a=True))
    np.testing.assert_array_equal(c, a.swapaxes(1, 2) @ b)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_declared_transpose_belongs_to_that_problem_and_not_to_an_equal_one(dispatcher, library):
    convert = pytest.importorskip(library, reason=f"passes arrays of {library}").asarray
    a, w, c = map(convert, (whole(8, 32), whole(32, 32), whole(8, 32)))
    declared = Problem.from_ab(a, w, transpose_b=True)
    assert (declared, declared.to_json(), str(declared)) == (SQUARE, SQUARE.to_json(), str(SQUARE))
    for problem in (declared, copy.deepcopy(declared), pickle.loads(pickle.dumps(declared))):
        for call in entry_points(dispatcher):
            call(a, w, c, problem)
            np.testing.assert_array_equal(c, a @ w.T)
            with pytest.raises(InputError, match="B is square"):
                call(a, w, c, SQUARE)


def test_a_contiguous_cubic_filter_beside_channels_last_images_is_refused(dispatcher):
    x, w, y = channels_last(whole(2, 3, 8, 8)), whole(16, 3, 3, 3), whole(2, 16, 6, 6)
    y = channels_last(y)
    assert ConvProblem.from_tensors(x, w) == CUBIC
    for call in (dispatcher.run, dispatcher.launch, dispatcher.validate):
        with pytest.raises(InputError, match=r"B is contiguous.*which axis holds the channels"):
            call(x, w, y, CUBIC)
    for meant in (w, np.moveaxis(w, -1, 1)):
        dispatcher.run(x, channels_last(meant), y, CUBIC)
        np.testing.assert_array_equal(y, convolve(CUBIC, x, meant))


def test_a_cubic_output_or_d_tensor_is_refused_likewise(dispatcher):
    problem = ConvProblem(2, 3, 6, (8, 8), 3, dtype="fp32", epilogue="acc + d0")
    x, w = channels_last(whole(2, 3, 8, 8)), channels_last(whole(6, 3, 3, 3))
    contiguous, fitting = whole(2, 6, 6, 6), channels_last(whole(2, 6, 6, 6))
    with pytest.raises(InputError, match="C is contiguous"):
        dispatcher.run_fused(x, w, contiguous, [fitting], problem)
    with pytest.raises(InputError, match="d0 is contiguous"):
        dispatcher.run_fused(x, w, fitting, [contiguous], problem)


def test_an_axis_of_length_one_must_be_where_the_problem_has_it(dispatcher):
    problem = ConvProblem(2, 3, 4, (8, 8), (1, 3), dtype="fp32")
    x, y = channels_last(whole(2, 3, 8, 8)), channels_last(whole(2, 4, 8, 6))
    tall, channels_first = channels_last(whole(4, 3, 3, 1)), whole(4, 3, 1, 3)
    for wrong in (tall, channels_first, np.moveaxis(channels_first, 1, -1)):
        with pytest.raises(InputError, match="B has shape"):
            dispatcher.run(x, wrong, y, problem)
    stored = whole(4, 1, 3, 3)  # No filter with PyTorch's axes has this shape here.
    dispatcher.run(x, stored, y, problem)
    np.testing.assert_array_equal(y, convolve(problem, x, np.moveaxis(stored, -1, 1)))


@pytest.mark.parametrize(
    ("name", "right", "wrong"), [("bias", (1, 8), (8, 1)), ("col0", (8, 1), (1, 8))]
)
def test_a_vector_that_would_broadcast_along_the_other_axis_is_refused(
    dispatcher, name, right, wrong
):
    a, b, c, vector = whole(8, 4), whole(8, 4).T, whole(8, 8), whole(8)
    problem = replace(Problem.from_ab(a, b), epilogue=f"acc + {name}")
    for shape in (right, (8,)):
        dispatcher.run_fused(a, b, c, [vector.reshape(shape)], problem)
        np.testing.assert_array_equal(c, a @ b + vector.reshape(right))
    with pytest.raises(InputError, match=f"{name} has shape .* another axis"):
        dispatcher.run_fused(a, b, c, [vector.reshape(wrong)], problem)
    formula = ElementwiseProblem(f"a + {name}", (8, 8))
    with pytest.raises(InputError, match=f"{name} has shape"):
        dispatcher.run(whole(8, 8), vector.reshape(wrong), c, formula)


def test_swapped_scales_and_scales_inside_c_are_refused(dispatcher):
    a, c = whole(8, 4).astype(ml_dtypes.float8_e4m3fn), whole(8, 8)
    problem = Problem.from_ab(a, a.T, out_dtype="fp32", scale="row")
    validate = partial(dispatcher.validate, a, a.T, c, problem)
    with pytest.raises(InputError, match=r"A's scale has shape \(1, 8\)"):
        validate(scales=(whole(1, 8), whole(8, 1)))
    with pytest.raises(InputError, match="C overlaps B's scale"):
        validate(scales=(whole(8, 1), c[3]))


def test_a_negated_view_is_refused_even_after_a_plain_tensor_of_its_shape(dispatcher):
    torch = pytest.importorskip("torch", reason="negated views are PyTorch's")
    problem = Problem(8, 5, 4, "fp32", epilogue="acc + bias")
    plain = [torch.ones(8, 4), torch.ones(5, 4).T, torch.ones(8, 5), torch.ones(5)]
    for call in (
        lambda a, b, c, bias: dispatcher.launch_fused(a, b, c, [bias], problem),
        lambda a, b, c, bias: dispatcher.validate(a, b, c, problem, d_tensors=[bias]),
    ):
        call(*plain)
        for place, name in enumerate(("A", "B", "C", "bias")):
            given = plain.copy()
            given[place] = torch._neg_view(plain[place])
            with pytest.raises(InputError, match=f"{name} is a negated view.*resolve_neg"):
                call(*given)


def test_conjugated_and_sparse_tensors_are_refused(dispatcher):
    torch = pytest.importorskip("torch", reason="these views are PyTorch's")
    column, b, c = torch.full((8, 1), 1 + 2j).conj(), torch.ones(1, 5), torch.ones(8, 5)
    problem = Problem.from_ab(column.imag, b)
    for a, cause in (
        (column, "complex64"),
        (column.imag, "negated view"),
        (torch.ones(8, 1).to_sparse(), "sparse"),
    ):
        with pytest.raises(InputError, match=cause):
            dispatcher.run(a, b, c, problem)


def test_a_written_kernel_refuses_a_negated_view():
    torch = pytest.importorskip("torch", reason="negated views are PyTorch's")
    kernel = CompiledKernel(elementwise("2 * x", (16,), "fp32"), "cpu")
    x, out = torch.ones(16), torch.zeros(16)
    for given in ((torch._neg_view(x), out), (x, torch._neg_view(out))):
        with pytest.raises(InputError, match="negated view"):
            kernel.run(*given)
    kernel.run(torch._neg_view(x).resolve_neg(), out)
    assert out.tolist() == [-2] * 16


def test_validate_result_refuses_complex_numbers_and_does_not_drop_their_imaginary_parts():
    with pytest.raises(InputError, match="complex"):
        validate_result(np.array([1 + 2j]), np.array([1 - 2j]))
