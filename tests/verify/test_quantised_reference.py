"""NumPy stands in for a kernel here. It must pass as it is, and fail with each planted fault."""

import ctypes

import numpy as np
import pytest

from cktune import Problem
from cktune.model.accuracy import Accuracy
from cktune.runtime.buffers import numpy_type
from cktune.runtime.discovery import open_device
from cktune.verify.checks import Checks
from cktune.verify.verifier import KernelUnderTest, Verifier
from tests import quantised

BLOCK = Problem(5, 384, 300, "fp8", out_dtype="bf16", scale="block", batch=2)
OTHER_ORDER = Problem(5, 300, 384, "fp8", "crr", out_dtype="bf16", scale="block", scale_order="kn")
INT4 = Problem(3, 20, 256, "bf16", b_dtype="int4", group_size=64, zero_point=True, ldb=288)
SYMMETRIC = Problem(3, 20, 4096, "bf16", b_dtype="int4", group_size=-1, batch=2, broadcast="b")
MXFP4 = Problem(3, 20, 96, "fp16", b_dtype="mxfp4", batch=2, beta=2)
INT8 = Problem(9, 20, 4096, "int8", scale="row")
FP8_OUT = Problem(9, 40, 4096, "fp8", out_dtype="fp8", scale="row")
FUSED_FP8_OUT = Problem(9, 40, 64, "fp8", out_dtype="bf8", scale="tensor", epilogue="acc + bias")


def view(matrix, address):
    memory = (ctypes.c_char * matrix.span_bytes).from_address(address)
    strides = [stride * matrix.dtype.size for stride in matrix.strides]
    return np.ndarray(matrix.shape, numpy_type(matrix.dtype), memory, strides=strides)


def numpy_kernel(checks, misread=None, accuracy=Accuracy.FULL, **options):
    """`misread` maps an operand's name to what the kernel takes it for."""

    def launch(addresses, stream):
        problem = checks.problem
        given = {x.name: view(x.tensor, addresses[x.slot]) for x in problem.operands}
        given |= {name: change(given[name]) for name, change in (misread or {}).items()}
        given["c"][...] = quantised.result(problem, given, **options)

    return KernelUnderTest(checks, launch, 0, accuracy)


def verifier_for(problem):
    return Verifier(Checks(open_device("cpu"), problem, 0))


@pytest.mark.parametrize(
    "problem", [BLOCK, OTHER_ORDER, INT4, SYMMETRIC, MXFP4, INT8, FP8_OUT, FUSED_FP8_OUT], ids=str
)
def test_numpy_passes(problem):
    verifier = verifier_for(problem)
    assert verifier.fault(numpy_kernel(verifier.checks)) is None


def next_along(axis):
    return lambda scales: np.roll(scales, 1, axis)


def in_the_other_order(scales):
    return scales.swapaxes(1, 2).reshape(scales.shape)


def swapped_nibbles(packed):
    return packed << 4 | packed >> 4


FAULTS = {
    "A's next block": (BLOCK, "scale_a", next_along(2)),
    "A's next row": (BLOCK, "scale_a", next_along(1)),
    "A's other order": (BLOCK, "scale_a", in_the_other_order),
    "B's next block of K": (BLOCK, "scale_b", next_along(2)),
    "B's next block of N": (BLOCK, "scale_b", next_along(1)),
    "B's other order": (OTHER_ORDER, "scale_b", in_the_other_order),
    "the next batch": (BLOCK, "scale_b", next_along(0)),
    "int4's nibbles": (INT4, "b", swapped_nibbles),
    "int4's next group": (INT4, "scale_b", next_along(2)),
    "no zero point": (INT4, "zero_b", lambda zeros: np.full_like(zeros, 8)),
    "a zero point less one": (INT4, "zero_b", lambda zeros: zeros - 1.0),
    "mxfp4's nibbles": (MXFP4, "b", swapped_nibbles),
    "mxfp4's next group": (MXFP4, "scale_b", next_along(2)),
    "int8's next row": (INT8, "scale_a", next_along(1)),
    "no output scale": (FP8_OUT, "scale_c", np.ones_like),
    "no output scale after a formula": (FUSED_FP8_OUT, "scale_c", np.ones_like),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_pass_finds_a_planted_fault(fault):
    problem, name, change = FAULTS[fault]
    verifier = verifier_for(problem)
    kernel = numpy_kernel(verifier.checks, {name: change}, Accuracy.WEIGHT_ROUNDING)
    assert "elements wrong" in verifier.integers.run(kernel, 1)
    assert "elements wrong" in verifier.random.run(kernel, 1)


def test_weights_that_are_not_rounded_must_be_declared():
    def unrounded(problem, given):
        ones = given | {"scale_b": np.ones_like(given["scale_b"])}
        return quantised.weights(problem, ones) * given["scale_b"].astype(float).repeat(64, -1)

    verifier = verifier_for(INT4)
    assert "random values" in verifier.fault(numpy_kernel(verifier.checks, weights=unrounded))
    declared = numpy_kernel(verifier.checks, accuracy=Accuracy.WEIGHT_ROUNDING, weights=unrounded)
    assert verifier.fault(declared) is None


@pytest.mark.parametrize(("problem", "largest"), [(FP8_OUT, 448), (INT8, 65504)], ids=str)
def test_few_results_of_test_data_saturate(problem, largest):
    verifier = verifier_for(problem)
    for inputs in (verifier.integers, verifier.random):
        assert inputs.run(numpy_kernel(verifier.checks), 1) is None
        c = view(problem.result.tensor, inputs.operands.result.address).astype(float)
        assert (abs(c) >= largest).mean() < 0.01
