import ml_dtypes
import numpy as np
import pytest

from cktune import Dispatcher, InputError, Kernel, KernelKeyBuilder, Problem
from tests import quantised
from tests.support import CPU

INT4 = Problem(5, 70, 256, "bf16", b_dtype="int4", zero_point=True)
BLOCK = Problem(5, 256, 256, "fp8", out_dtype="bf16", scale="block")


def kernel_for(problem, split_k=1):
    builder = KernelKeyBuilder().pipeline("dequantise").tile(48, 64, 64).split_k(split_k)
    types = problem.dtype, problem.b_dtype, problem.out_dtype
    return Kernel(builder.dtype(*types).layout(problem.layout).build(CPU))


@pytest.mark.parametrize(
    ("problem", "split_k"),
    [
        (Problem(1, 64, 128, "fp8", "crr", b_dtype="bf8", scale="block"), 4),
        (Problem(1, 64, 128, "fp8", out_dtype="fp8", scale="block", epilogue="acc + bias"), 1),
        (Problem(1, 64, 128, "int8", out_dtype="bf16", scale="row"), 1),
        (Problem(1, 64, 128, "bf16", b_dtype="int4"), 2),
        (Problem(1, 64, 128, "fp16", b_dtype="mxfp4"), 1),
    ],
    ids=str,
)
def test_every_edge_case_passes(problem, split_k):
    kernel = kernel_for(problem, split_k)
    edges = problem.operation.edge_cases(problem)
    cases = [case for name, case in edges if kernel.supports(case) and name != "deep"]
    assert len(cases) > 12
    for case in cases:
        assert quantised.fault_of(kernel, case) is None, case


@pytest.mark.parametrize("dtype", ["fp8", "bf8"])
def test_every_8_bit_output_is_rounded_to_nearest_and_saturates(dtype):
    codes = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    problem = Problem(256, 64, 1, "fp8", out_dtype=dtype, scale="row")
    given = quantised.operands(problem)
    given["a"][:, 0], given["b"][:] = codes, 1
    given["scale_b"][0] = np.outer(2.0 ** np.array([-9, -2, 0, 7]), 1 + np.arange(16) / 16).ravel()
    dispatcher = Dispatcher(device="cpu")
    dispatcher.call(problem, **given)
    expected = quantised.result(problem, given)
    np.testing.assert_array_equal(given["c"].astype(float), expected.astype(float))


@pytest.mark.parametrize("problem", [INT4, BLOCK], ids=str)
def test_the_dispatcher_takes_arrays_and_tensors_by_name(problem):
    torch = pytest.importorskip("torch")
    given, dispatcher = quantised.operands(problem), Dispatcher(device="cpu")
    expected = quantised.result(problem, given).astype(float)
    dispatcher.call(problem, **given)
    np.testing.assert_array_equal(given["c"].astype(float), expected)

    def tensor(array):
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))

    given["c"][...] = 0
    dispatcher.call(problem, **{name: tensor(array) for name, array in given.items()})
    np.testing.assert_array_equal(given["c"].astype(float), expected)


@pytest.mark.parametrize(
    ("problem", "name", "change", "cause"),
    [
        (INT4, "scale_b", lambda x: x[:, :1], r"scale_b has shape \(70, 1\).*not shape \(70, 2\)"),
        (INT4, "scale_b", lambda x: x.astype("float32"), "scale_b is float32, not bfloat16"),
        (INT4, "b", lambda x: x.view("int32"), "b is int32, not uint8"),
        (BLOCK, "scale_a", np.ascontiguousarray, r"A's scale has .* strides \(2, 1\)"),
        (BLOCK, "scale_b", np.transpose, r"B's scale has .* strides \(1, 2\)"),
    ],
)
def test_operands_of_the_wrong_form_are_refused(problem, name, change, cause):
    given = quantised.operands(problem)
    with pytest.raises(InputError, match=cause):
        Dispatcher(device="cpu").call(problem, **given | {name: change(given[name])})
