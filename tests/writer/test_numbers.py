"""The functions and casts against NumPy, at the accuracy that the manual states."""

import numpy as np
import pytest

from cktune.model.formula import Formula
from cktune.model.operators import FUNCTIONS
from cktune.writer import Writer
from cktune.writer.tiles import compute
from tests.formula_reference import evaluate
from tests.writer.places import IN_EACH_DIALECT, numpy_type, run

# The emulator has the host's arithmetic.
PLACES = [place for place in IN_EACH_DIALECT if place != "emu:gfx942"]
TINY = float(np.finfo(np.float32).tiny)
SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 0.5, 1.5, 2.5, -3, 1e-30])

# Relative error, its growth with |x|, and absolute error.
ACCURACY = {
    **dict.fromkeys(("abs(x)", "floor(x)", "round(x)", "relu(x)", "select(x, 1, x)"), (0, 0, 0)),
    **dict.fromkeys(("min(x, 1)", "max(x, 1)", "min(-x, x)", "clamp(x, -1, 2)"), (0, 0, 0)),
    **dict.fromkeys(("leaky_relu(x, 0.25)",), (0, 0, 0)),
    **dict.fromkeys(("sqrt(x)", "log(x)", "tanh(x)", "erf(x)", "hard_swish(x)"), (1e-6, 0, 0)),
    **dict.fromkeys(("exp(x)", "sigmoid(x)"), (1e-6, 1e-7, TINY)),
    **dict.fromkeys(("silu(x)",), (1e-6, 1e-7, 100 * TINY)),
    **dict.fromkeys(("gelu(x)", "fast_gelu(x)", "elu(x, 1)"), (1e-6, 0, 1e-6)),
}


def several_results(place, source, results):
    """One kernel with an output for each (dtype, function of the tile)."""
    writer = Writer("several")
    tensor = writer.tensor("x", source.dtype, source.shape)
    sampler = writer.cover(tensor, 1, 1)
    tile = writer.load(tensor, sampler)
    for dtype, function in results:
        writer.store(writer.tensor("out", dtype, source.shape), function(tile), sampler)
    outputs = [np.zeros(source.shape, numpy_type(dtype)) for dtype, _ in results]
    return run(writer.kernel(), place, source, *outputs)


def test_every_function_has_a_stated_accuracy():
    assert {text.partition("(")[0] for text in ACCURACY} == set(FUNCTIONS)


@pytest.mark.parametrize("place", PLACES)
def test_functions(place):
    sizes = np.concatenate([np.linspace(0, 6, 20001), np.geomspace(1e-20, 200, 20000)])
    x = np.concatenate([SPECIAL, sizes, -sizes], dtype=np.float32)
    formulas = list(map(Formula.parse, ACCURACY))
    results = [("fp32", lambda tile, f=formula: compute(f, {"x": tile})) for formula in formulas]
    outputs = several_results(place, x, results)
    for formula, found, limits in zip(formulas, outputs, ACCURACY.values(), strict=True):
        with np.errstate(all="ignore"):
            exact = evaluate(formula, {"x": x})
            rounded = exact.astype(np.float32)
            allowed = (limits[0] + limits[1] * np.fmin(abs(x), 200)) * abs(exact) + limits[2]
            close = np.isfinite(rounded) & (abs(found - exact) <= allowed)
        right = close | (found == rounded) | (np.isnan(found) & np.isnan(exact))
        assert right.all(), f"{formula} at {x[~right][:5]} gives {found[~right][:5]}"


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_narrow_number_widens_and_every_tie_rounds_to_even(place, dtype):
    narrow = np.arange(1 << 16, dtype=np.uint16).view(numpy_type(dtype))
    (wide,) = several_results(place, narrow, [("fp32", lambda tile: tile.cast("fp32"))])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide, narrow.astype(np.float32))
        ties = wide[:-1] + (wide[1:] - wide[:-1]) / 2
        x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2)])
        x = np.concatenate([x, SPECIAL, np.float32([65519.996, 65520, 1e5, 3.4e38])])
        x = np.concatenate([x, np.uint32([0x7F800001, 0xFFFFFFFF]).view(np.float32)])
        (found,) = several_results(place, x, [(dtype, lambda tile: tile.cast(dtype))])
        expected = x.astype(narrow.dtype).astype(np.float32)
        np.testing.assert_array_equal(found.astype(np.float32), expected)


@pytest.mark.parametrize("place", PLACES)
def test_casts_to_whole_numbers_truncate_and_saturate(place):
    x = np.concatenate(
        [SPECIAL, np.float32([-1.9, 127.9, 128, -129, 2**31, -(2**31), 2**31 - 128])]
    )
    results = [
        ("int32", lambda tile: tile.cast("int32")),
        ("int8", lambda tile: tile.cast("int8")),
        ("int32", lambda tile: (tile.cast("int32").cast("int64") * 3).cast("int32")),
        ("int8", lambda tile: tile.cast("bool").cast("int8")),
    ]
    whole, byte, tripled, truth = several_results(place, x, results)
    exact = np.trunc(np.nan_to_num(np.float64(x))).clip(-(2**31), 2**31 - 1)
    np.testing.assert_array_equal(whole, exact)
    np.testing.assert_array_equal(byte, exact.clip(-128, 127))
    np.testing.assert_array_equal(tripled, (3 * exact).clip(-(2**31), 2**31 - 1))
    np.testing.assert_array_equal(truth, x != 0)
