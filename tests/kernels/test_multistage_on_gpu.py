"""The multistage family on real hardware, where its copies are asynchronous."""

import random

import pytest

from cktune import Kernel
from cktune.kernels.families import space_for
from cktune.kernels.sampling import covering_sample
from cktune.measure.compiler_pool import compile_all
from cktune.runtime.discovery import open_device
from tests.kernels.multistage_sample import random_problem
from tests.support import assert_computes, run_on_copies

pytestmark = pytest.mark.gpu("any")


def test_a_sample_of_every_choice_is_exact_at_every_alignment():
    arch = open_device().model.arch
    kernels = [Kernel(key) for key in covering_sample(space_for(arch, "multistage"), 48)]
    compile_all([kernel.source() for kernel in kernels], lambda *_: None)
    for kernel in kernels:
        generator = random.Random(kernel.id)
        for grain in (8, 8, 2, 1):
            problem = random_problem(generator, kernel.key, grain, most_tiles=3)
            assert_computes(run_on_copies(kernel), problem, arch=arch)
