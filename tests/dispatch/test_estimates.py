"""What the analytic model must know for a heuristic to choose well."""

import numpy as np
import pytest

from cktune import ConvProblem, Kernel, KernelSet, Problem
from cktune.dispatch.heuristic import Library
from cktune.dispatch.terms import Machine, Traits
from cktune.kernels.family import MOST_COST_TERMS
from cktune.kernels.key import KernelKey


def library_of(*keys):
    machine = Machine.of("sm90", keys[0].signature.dtype)
    return Library.of(machine, {key.id: Traits.of_key(key) for key in keys}, "sm90")


def tf32_microseconds(layout, swap, n=8192):
    shape = "1x2x1_128x64x8_swap" if swap else "2x1x1_64x128x8"
    name = f"tf32_{layout}_tma_cshuffle_auto_True_True_True_True_128x128x32_{shape}"
    library = library_of(KernelKey.parse(name, "sm90"))
    return np.exp(library.terms(Problem(128, n, 4096, "tf32", layout))[0][0])


def test_only_an_operand_that_is_not_transposed_in_registers_costs_a_pass():
    no_pass = tf32_microseconds("rcr", swap=False)
    assert tf32_microseconds("rrr", swap=True) == pytest.approx(no_pass, rel=0.02)
    assert tf32_microseconds("ccr", swap=False) == pytest.approx(no_pass)
    small_pass, large_pass = (tf32_microseconds("crr", swap) for swap in (True, False))
    assert no_pass < small_pass < large_pass / 2


def test_a_misaligned_operand_is_packed_even_so():
    assert tf32_microseconds("rrr", swap=True, n=8191) > 2 * tf32_microseconds("rrr", swap=True)


def test_multicast_pays_where_lines_straddle_sectors():
    name = "bf16_rcr_tma_cshuffle_auto_True_True_True_True_128x192x64_2x1x1_64x192x16"
    library = library_of(*(KernelKey.parse(name + x, "sm90") for x in ("", "_cluster2x2x1")))

    def gain(k):
        alone, shared = library.terms(Problem(6144, 384, k, "bf16"))[0]
        return np.exp(alone - shared)

    assert gain(8200) > 1.3 > gain(8192)


def test_a_halo_is_favoured_for_few_filters_of_its_own_width_alone():
    name = "fp16_nhwgc_tma_cshuffle_auto_True_True_True_True_256x48x64_2x1x1_64x48x16_conv-fwd"
    library = library_of(*(KernelKey.parse(name + x, "sm90") for x in ("", "_halo4", "_halo2")))
    plain, fitting, unfit = np.exp(library.terms(ConvProblem(64, 80, 48, (50, 50), 5, pad=2))[0])
    assert 1.5 * fitting < plain < unfit


def test_each_image_of_a_weight_gradient_takes_whole_steps():
    name = "fp16_nhwgc_multistage_default_auto_True_True_True_False_16x16x256_1x1x4_16x16x16"
    library = library_of(KernelKey.parse(f"{name}_conv-bwd-weight", "sm90"))

    def microseconds(images, side):
        fields = {"direction": "bwd_weight", "layout": "channels_first"}
        return np.exp(library.terms(ConvProblem(images, 64, 64, (side, side), 1, **fields))[0][0])

    assert microseconds(images=256, side=4) > 5 * microseconds(images=16, side=16)


@pytest.mark.parametrize("direction", ["fwd", "bwd_data", "bwd_weight"])
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_the_families_own_terms_follow_those_of_the_last_model(direction, dtype):
    problem = ConvProblem(8, 1, 1, (30, 30), 3, g=48, pad=1, direction=direction, dtype=dtype)
    default = KernelSet.load("default").narrowed("sm90", problem.variant)
    keys = [key for key in default if Kernel(key).supports(problem)]
    earlier, latest = (library_of(*keys).terms(problem, name)[1] for name in ("waves-3", "waves-4"))
    assert np.array_equal(latest[:, :-MOST_COST_TERMS], earlier)
    assert np.isfinite(latest).all()
    has_terms = latest[:, -MOST_COST_TERMS:].any(axis=1).tolist()
    assert has_terms == [key.algorithm.pipeline in ("patch", "direct") for key in keys]
    assert any(has_terms)
