"""Block scales, scaled int8 and fp8 output on an H100, against cktune's reference."""

import pytest

from cktune import Problem
from cktune.measure.compiler_pool import compile_all
from cktune.model.plan import ALIGNED
from cktune.providers.registry import provider_named
from cktune.runtime.discovery import open_device
from cktune.verify.checks import checks_source
from tests import quantised
from tests.kernels.hopper_quantised_cases import CASES, seeded_problems
from tests.providers.proof import fault_of

pytestmark = pytest.mark.gpu("sm90")


def problems_for(kernel, scale, epilogue):
    """The last has several tiles for each block, and many laps of the ring."""
    large = Problem(2001, 5000, 4000, **kernel.variant.fields, scale=scale, epilogue=epilogue)
    return [*seeded_problems(kernel, scale, epilogue), large]


@pytest.fixture(scope="module")
def _compiled():
    runs = [(case.values[0], x) for case in CASES for x in problems_for(*case.values)]
    sources = {s for kernel, x in runs for s in (kernel.source(x), checks_source(x, "sm90"))}
    compile_all(list(sources), lambda *_: None)


@pytest.mark.usefixtures("_compiled")
@pytest.mark.parametrize(("kernel", "scale", "epilogue"), CASES)
def test_both_passes_find_no_fault(kernel, scale, epilogue):
    for problem in problems_for(kernel, scale, epilogue):
        assert quantised.fault_of(kernel, problem, "auto") is None, problem


@pytest.mark.parametrize(("out_dtype", "scale"), [("bf16", "block"), ("fp8", "tensor")])
def test_cublaslt_reads_the_scales_as_cktune_does(out_dtype, scale):
    problem, device = (
        Problem(100, 2112, 1536, "fp8", out_dtype=out_dtype, scale=scale),
        open_device(),
    )
    first, *_ = provider_named("cublaslt").discover(problem, device, ALIGNED)
    assert fault_of(first, problem, device) is None
