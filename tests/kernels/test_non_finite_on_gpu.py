"""The emulator's cases of NaNs and infinities, on the hardware."""

import pytest

from cktune.measure.compiler_pool import compile_all
from cktune.runtime.discovery import open_device
from tests.kernels.non_finite_cases import (
    assert_non_finite_values_stay_put,
    hopper_cases,
    patch_cases,
    tile_cases,
)
from tests.tensors import on_device


def assert_all_agree_with_numpy(cases):
    compile_all([kernel.source(problem) for kernel, problem in cases], lambda *_: None)
    for kernel, problem in cases:
        assert_non_finite_values_stay_put(on_device(kernel.run), problem, kernel.arch, rounds=2)


@pytest.mark.gpu("any")
def test_the_portable_families_agree_with_numpy():
    arch = open_device().model.arch
    assert_all_agree_with_numpy([*patch_cases(arch), *tile_cases(arch)])


@pytest.mark.gpu("sm90")
def test_the_hopper_family_agrees_with_numpy():
    assert_all_agree_with_numpy(list(hopper_cases()))
