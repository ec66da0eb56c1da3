"""Convolutions whose thin tensor is unfolded, in the multistage and Hopper families."""

from functools import partial

import pytest

from cktune import ConvProblem, Kernel, KernelKeyBuilder
from cktune.kernels.hopper import relayouts as hopper
from cktune.kernels.multistage import convolution as multistage
from cktune.kernels.unfolding import UnfoldedRelayout
from cktune.model.types import DIRECTIONS
from tests.kernels.non_finite_cases import EPILOGUE, assert_non_finite_values_stay_put
from tests.tensors import assert_right, on_device

UNEVEN = {
    "input": (7, 10),
    "filter": (3, 2),
    "stride": (2, 1),
    "dilation": (1, 2),
    "pad": (1, 2),
    "pad_right": (2, 0),
}
WIDE = {"input": (6, 9), "filter": (3, 7), "pad": (1, 3)}


def multistage_cases():
    """Each direction, with either tensor thin, in either layout."""
    for direction in DIRECTIONS:
        builder = KernelKeyBuilder().direction(direction).pipeline("multistage").tile(32, 32, 32)
        kernel = Kernel(builder.split_k(4 if direction == "bwd_weight" else 1).build("sm90"))
        for layout in ("channels_last", "channels_first"):
            for thin, c, k in (("x", 3, 37), ("y", 37, 2)):
                epilogue = EPILOGUE if (direction, thin) == ("fwd", "x") else None
                fields = {"direction": direction, "layout": layout, "epilogue": epilogue}
                problem = ConvProblem(3, c, k, **UNEVEN, **fields)
                yield pytest.param((kernel, problem, thin, 2), id=f"{direction}-{layout}-{thin}")


def hopper_cases():
    """Whole filters and only their rows, with and without groups."""
    for direction, thin, rank, fields in (
        ("fwd", "x", 1, {"c": 17, "k": 40, "g": 2, "layout": "channels_first"}),
        ("bwd_data", "y", 2, {"c": 40, "k": 3}),
        ("bwd_weight", "x", 2, {"c": 3, "k": 72, "layout": "channels_first"}),
        ("bwd_weight", "y", 1, {"c": 24, "k": 17, "g": 2}),
    ):
        kernel = Kernel(KernelKeyBuilder().direction(direction).tile(64, 64, 64).build("sm90"))
        problem = ConvProblem(2, **fields, **WIDE, direction=direction)
        yield pytest.param((kernel, problem, thin, rank), id=f"hopper-{direction}-{thin}")


CASES = [*multistage_cases(), *hopper_cases()]


def unfolding_of(relayout):
    """Which tensor, and along how many axes."""
    if not isinstance(relayout, UnfoldedRelayout):
        return None, 0
    return "y" if relayout.unfolding.of_y else "x", relayout.unfolding.rank


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    """Hopper would not unfold a problem so small, so its estimate is made to favour that."""
    kernel, problem, *wanted = request.param

    def estimate(relayout, halo=0):
        return 1 if list(unfolding_of(relayout)) == wanted else 2

    monkeypatch.setattr(hopper, "microseconds", estimate)
    family = multistage if kernel.key.algorithm.pipeline == "multistage" else hopper
    assert list(unfolding_of(family.relayout_of(problem))) == wanted
    yield kernel, problem
    hopper.relayout_of.cache_clear()


def test_they_agree_with_numpy_on_the_emulator(case):
    kernel, problem = case
    run = partial(kernel.run, device="emu:sm90")
    assert_right(run, problem)
    assert_non_finite_values_stay_put(run, problem, "sm90")


@pytest.mark.gpu("sm90")
def test_they_agree_with_numpy_on_a_gpu(case):
    kernel, problem = case
    assert_right(on_device(kernel.run), problem)
    assert_non_finite_values_stay_put(on_device(kernel.run), problem, "sm90", rounds=3)


def test_hopper_unfolds_only_where_a_tap_has_few_channels():
    def unfolded(c, k, direction):
        problem = ConvProblem(32, c, k, (28, 28), 5, pad=2, direction=direction)
        return unfolding_of(hopper.relayout_of(problem))[0]

    assert unfolded(6, 512, "fwd") == unfolded(6, 512, "bwd_weight") == "x"
    assert unfolded(512, 6, "bwd_data") == unfolded(512, 6, "bwd_weight") == "y"
    assert not any(unfolded(256, 256, direction) for direction in DIRECTIONS)


def test_multistage_refuses_what_it_cannot_unfold():
    builder = KernelKeyBuilder().direction("fwd").pipeline("multistage").tile(32, 32, 32)
    kernel = Kernel(builder.build("sm90"))
    assert "no groups" in kernel.why_not(ConvProblem(1, 64, 64, (8, 8), 1, g=2))
    assert "unfold" in kernel.why_not(ConvProblem(64, 256, 256, (56, 56), 7))
    assert "unfold" in kernel.why_not(ConvProblem(1, 1, 64, (16, 16), 13))
