"""The tile family on real hardware, against NumPy. It runs on any GPU that cktune knows."""

import pytest

from cktune import Kernel
from cktune.kernels.sampling import covering_sample
from cktune.measure.compiler_pool import compile_all
from cktune.runtime.discovery import open_device
from cktune.tuning.self_test import problems_for
from tests.kernels.tile_sample import plain_space
from tests.support import assert_computes, run_on_copies

pytestmark = pytest.mark.gpu("any")


def test_a_sample_of_every_choice_is_exact():
    arch = open_device().model.arch
    kernels = [Kernel(key) for key in covering_sample(plain_space(arch), 48)]
    compile_all([kernel.source() for kernel in kernels], lambda *_: None)
    for kernel in kernels:
        for problem in filter(kernel.supports, problems_for(kernel.key)):
            assert_computes(run_on_copies(kernel), problem, arch=arch)
