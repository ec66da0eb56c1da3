"""4-bit GEMMs, grouped GEMMs and expert layers on an H100, against cktune's reference."""

import pytest

from cktune import Problem
from tests.kernels.hopper_weight_cases import (
    FOUR_BIT_GEMMS,
    ROUTED,
    seeded_gemms,
    seeded_routed_problems,
)
from tests.quantised import fault_of

pytestmark = pytest.mark.gpu("sm90")


@pytest.mark.parametrize(("kernel", "fields"), FOUR_BIT_GEMMS)
def test_four_bit_gemms_pass(kernel, fields):
    large = Problem(700, 5000, 3840, **kernel.variant.fields, **fields)
    for problem in [*seeded_gemms(kernel, fields), large]:
        assert fault_of(kernel, problem, "auto") is None, problem


@pytest.mark.parametrize(("kernel", "fields"), ROUTED)
def test_routed_problems_pass(kernel, fields):
    problems = list(seeded_routed_problems(kernel, fields))
    for problem in [*problems, problems[-1].with_load(20000)]:
        assert fault_of(kernel, problem, "auto") is None, problem
