"""The device's references for convolutions and formulas: they accept NumPy, and nothing else."""

import random
from functools import partial

import numpy as np
import pytest

from cktune import ConvProblem, Dispatcher, ElementwiseProblem, Kernel, KernelKeyBuilder, Problem
from cktune.model.operators import FUNCTIONS
from cktune.model.plan import ALIGNED
from cktune.model.types import DIRECTIONS
from cktune.runtime.discovery import open_device
from cktune.verify.checks import Checks
from cktune.verify.verifier import KernelUnderTest, Verifier
from tests.support import CPU
from tests.tensors import case_of, random_convolution

_CALLS = [
    f"{f}({', '.join(['acc / 4', 'd0', 'bias'][: f.arity])})"
    for f in FUNCTIONS
    if f not in ("sqrt", "log")
]
EVERY_FUNCTION = [" + ".join(_CALLS[start::2]) for start in (0, 1)]
UNDEFINED_IN_PLACES = "log(acc) * (acc != d0) + sqrt(acc - bias) / d0 - (acc <= 1)"


def assert_judges(problem, seed=0):
    validate = partial(Dispatcher(device="cpu").validate, problem=problem)
    a, b, c, d, expected = case_of(problem, seed)
    c[...] = expected
    assert (right := validate(a, b, c, d_tensors=d or None)), f"{problem}: {right}"
    finite = np.argwhere(np.isfinite(c))
    place = tuple(finite[seed * 7 % len(finite)])
    c[place] += 0.5 + abs(c[place]) / 16
    wrong = validate(a, b, c, d_tensors=d or None)
    assert (wrong.wrong, wrong.worst.found) == (1, float(c[place])), str(problem)


@pytest.mark.parametrize(
    ("direction", "epilogue"),
    [*zip(DIRECTIONS, [""] * 3, strict=True), ("fwd", "acc * d0 + bias - col0")],
)
def test_one_wrong_element_of_a_convolution_is_found(direction, epilogue):
    generator, builder = random.Random(3), KernelKeyBuilder().dtype("fp32").direction(direction)
    for seed, layout in enumerate(["nwgc", "nhwgc", "ndhwgc"] * 6):
        key = builder.layout(layout).build(CPU)
        assert_judges(random_convolution(generator, key, epilogue=epilogue), seed)


@pytest.mark.parametrize("epilogue", [*EVERY_FUNCTION, UNDEFINED_IN_PLACES])
def test_one_wrong_element_of_a_formula_is_found_and_the_kernels_pass(epilogue):
    problem = Problem(33, 20, 9, "fp32", batch=2, ldc=24, epilogue=epilogue)
    assert_judges(problem, 1)
    assert verdict(problem) is None


def verdict(problem, computed=None, repeats=1):
    """On `problem`, of the dispatcher's kernel for `computed`."""
    device, computed = open_device("cpu"), computed or problem
    kernel = Dispatcher(device="cpu").select_kernel(computed)
    return judged(problem, kernel.executable(computed, device, ALIGNED), repeats=repeats)


def judged(problem, executable, repeats=1):
    verifier = Verifier(Checks(open_device("cpu"), problem, 0))
    return verifier.fault(
        KernelUnderTest(verifier.checks, executable, executable.workspace_bytes), repeats
    )


def test_the_other_gelu_is_told_apart():
    exact, fast = (ElementwiseProblem(f"{name}(a)", 4096) for name in ("gelu", "fast_gelu"))
    assert (verdict(exact), "elements wrong" in verdict(exact, fast)) == (None, True)


def test_a_split_weight_gradient_is_right_in_fifty_launches_over_junk():
    problem = ConvProblem(4, 8, 8, (12, 12), 3, pad=1, direction="bwd_weight", dtype="fp32")
    kernel = Kernel(KernelKeyBuilder().dtype("fp32").direction("bwd_weight").split_k(8).build(CPU))
    assert (
        judged(problem, kernel.executable(problem, open_device("cpu"), ALIGNED), repeats=50) is None
    )
    shifted = ConvProblem(**vars(problem) | {"pad": (0, 1), "pad_right": (2, 1)})
    assert "small integers" in verdict(problem, shifted)
