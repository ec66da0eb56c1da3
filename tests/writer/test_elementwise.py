"""Kernels from expressions: their results, running them, and `cktune write`."""

import math

import ml_dtypes
import numpy as np
import pytest

from cktune import CompiledKernel, GpuBuffer, InputError
from cktune.model.formula import Formula
from cktune.runtime.discovery import open_device
from cktune.writer import elementwise
from tests.formula_reference import evaluate
from tests.support import cli, python
from tests.writer.places import GPU, IN_EACH_LANGUAGE, run
from tests.writer.samples import random_problem


@pytest.mark.parametrize("number", range(10))
@pytest.mark.parametrize("place", IN_EACH_LANGUAGE)
def test_random_expressions_and_shapes_agree_with_numpy(place, number):
    expression, kernel, arrays = random_problem(10 * sum(place.encode()) + number)
    (found,) = run(kernel, place, *arrays)
    expected = evaluate(Formula.parse(expression), dict(zip("abc", arrays, strict=False)))
    rounding = float(ml_dtypes.finfo(found.dtype).eps) / 2
    np.testing.assert_allclose(
        found.astype(np.float64), expected, 1e-5 + rounding, 1e-5, False, expression
    )


@pytest.mark.parametrize("place", ["cpu", *IN_EACH_LANGUAGE[2:]])
def test_one_kernel_takes_any_length(place):
    kernel = elementwise("a - b", tile=2)
    assert [a.name for a in kernel.arguments()] == ["a_data", "a_size0", "b_data", "out_data"]
    for length in (1, 7, 2048, 40001):
        a = np.arange(length, dtype=np.float32)
        np.testing.assert_array_equal(run(kernel, place, a, -a, np.zeros_like(a))[0], 2 * a)


def test_five_axes_that_broadcast_in_turn():
    shape, shapes = (2, 3, 4, 5, 6), {"a": (2, 1, 4, 1, 6), "b": (3, 1, 5, 1)}
    a, b = (np.arange(np.prod(own), dtype=np.float32).reshape(own) for own in shapes.values())
    kernel = elementwise("a * 100 + b", shape, shapes=shapes, tile=2)
    (found,) = run(kernel, "emu:gfx942", a, b, np.zeros(shape, np.float32))
    np.testing.assert_array_equal(found, a * 100 + b)


@pytest.mark.parametrize("place", ["cpu", GPU])
@pytest.mark.parametrize("shape", [((1 << 31) + 1003,), (32801, 65536)], ids=["flat", "rows"])
def test_past_two_to_the_31_elements(place, shape):
    device, count = open_device(place), math.prod(shape)
    if device.available_bytes() < 2 * count:
        pytest.skip("needs 4 GB of free memory")
    row = shape[1:] or (1,)
    kernel = elementwise("a + 7", shape, "int8", shapes={"a": row}, vector=64)
    a, out = GpuBuffer.from_host(np.full(row, 5, np.int8), device), GpuBuffer(count + 1, device)
    device.fill(out.address + count - 4096, 0, 4097, 0)
    CompiledKernel(kernel, device).run(a, out)
    tail = np.empty(4097, np.int8)
    device.download(tail.ctypes.data, out.address + count - 4096, tail.size, 0)
    assert tail.tolist() == [12] * 4096 + [0]


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_every_kind_of_operand():
    torch = pytest.importorskip("torch", reason="passes PyTorch's tensors")
    compiled = CompiledKernel(elementwise("a - b", tile=2), "cpu")
    a, out = np.arange(9, dtype=np.float32), torch.zeros(9)
    compiled.launch((GpuBuffer.from_host(3 * a, "cpu"), [9]), OnlyDlpack(a), out)
    np.testing.assert_array_equal(out, 2 * a)


@pytest.mark.gpu("any")
def test_pytorch_tensors_on_their_stream():
    torch = pytest.importorskip("torch", reason="passes PyTorch's tensors")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without GPU support")
    kernel = elementwise("gelu(x + bias)", (1000, 1024), "bf16", shapes={"bias": [1024]})
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(1000, 1024, dtype=torch.bfloat16, device="cuda")
        bias, out = x[0].clone(), torch.empty_like(x)
        CompiledKernel(kernel).launch(bias, x, out)
        torch.testing.assert_close(out, torch.nn.functional.gelu(x.float() + bias).bfloat16())


def test_operands_that_do_not_fit_are_refused():
    compiled = CompiledKernel(elementwise("a - b", tile=2), "cpu")
    a, b, out = (np.zeros(16, np.float32) for _ in range(3))
    buffer = GpuBuffer(64, "cpu")
    for operands, message in (
        ((a, b), "takes a, b, out, not 2"),
        ((a, b[:8], out), r"b has shape \(8,\), not \(16,\)"),
        ((a.reshape(4, 4), b, out), r"a has shape \(4, 4\)"),
        ((a[:0], b, out), "size of a must be"),
        ((a, np.float64(b), out), "b is float64, not float32"),
        ((a[::2], b, out), "a is not contiguous"),
        ((a[1:], b, out), "not a multiple of 16"),
        ((a, b, a), "a overlaps out"),
        ((a, b, np.frombuffer(bytes(64), np.float32)), "out is read-only"),
        ((a, b, buffer), r"must come as \(buffer, shape\)"),
        ((a, b, (buffer, [17])), "has 64 bytes, and needs 68"),
        (((16, [1 << 31]), b, out), "dynamic size may be up to"),
        ((a, b, "out"), "out is a str"),
    ):
        with pytest.raises(InputError, match=message):
            compiled.run(*operands)


def test_write_prints_arguments_and_code(capsys):
    command = ("write", "exp( b+a )", "--shape", "20x10x3", "--language", "opencl")
    printed, document = cli(capsys, *command), cli(capsys, *command, "--json").json
    code = elementwise("exp(a + b)", (20, 10, 3)).code("opencl")
    assert printed == (0, f"// out = exp(a + b)\n{code}", "")
    assert "//   out_data  id 2: fp32[20, 10, 3], written, aligned to 16 bytes\n" in code
    assert document["code"] == printed.out
    assert document["geometry"] == {"blocks": 1, "threads": 256, "grid": [150, 1, 1]}
    assert [argument["name"] for argument in document["arguments"]] == [
        "a_data",
        "b_data",
        "out_data",
    ]


def test_write_takes_operands_of_their_own_shape_and_type(capsys):
    options = "--shape 8x64 --shape d0=64 --dtype bf16 --dtype out=fp32 --tile 2 --vector 4 --json"
    document = cli(capsys, "write", "Add", *options.split()).json
    assert document["geometry"]["grid"] == [16, 4, 1]
    assert [(a["name"], a["dtype"], a["shape"]) for a in document["arguments"]] == [
        ("acc_data", "bf16", [8, 64]),
        ("d0_data", "bf16", [64]),
        ("out_data", "fp32", [8, 64]),
    ]
    assert cli(capsys, "write", "relu(a)", "--json").json["geometry"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("frob(a)", "Unknown function 'frob'"),
        ("out+1", "out is the result's name"),
        ("a --language metal", "Unknown language"),
        ("a --shape 3,4", "not a shape"),
        ("a --shape 0x4", "from 1 up"),
        ("a --shape 1x2x3x4x5x6", "one to five sizes"),
        ("a --shape 99999999999x99999999999", "larger than any memory"),
        ("a --shape 99999999999", "Use larger tiles"),
        ("a --shape 4 --shape 5", "given twice"),
        ("a --shape a=4", "only when the result has one"),
        ("a --shape 4 --shape b=4", "Unknown operand 'b'"),
        ("a --shape 4x4 --shape a=3", "does not broadcast"),
        ("a --shape 4 --shape a=2x4", "does not broadcast"),
        ("a --dtype fp64", "Unknown element type"),
        ("a --tile 0", "from 1 up"),
        ("a --vector 5000", "up to 1024 elements"),
    ],
)
def test_write_refuses_bad_input(capsys, arguments, message):
    outcome = cli(capsys, "write", *arguments.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def test_write_needs_no_compiler_and_no_numpy():
    outcome = python("-X", "importtime", "-m", "cktune", "write", "exp(a)", PATH="", CXX="")
    assert "elementwise_kernel(" in outcome.out
    assert "cktune.writer" in outcome.err
    assert "numpy" not in outcome.err
