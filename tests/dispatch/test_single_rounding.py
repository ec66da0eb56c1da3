"""Alpha, beta, scales and a formula all act on the unrounded sum, however K is divided."""

import numpy as np
import pytest

from cktune import Kernel, KernelKeyBuilder, Problem
from tests.support import CPU, operands

TILE = KernelKeyBuilder().pipeline("compv3").tile(32, 32, 32)
HOPPER = KernelKeyBuilder().tile(64, 64, 64)
KERNELS = {
    "cpu": (KernelKeyBuilder().dtype("fp16").tile(48, 64, 32).split_k(2), CPU),
    "tile": (TILE.split_k(2), "gfx942"),
    "tile, fp8": (TILE.dtype("fp8").persistent().stream_k(), "gfx942"),
    "hopper": (HOPPER, "sm90"),
    "hopper, split": (HOPPER.split_k(2), "sm90"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_no_step_before_the_last_is_rounded_to_fp16(name):
    builder, arch = KERNELS[name]
    kernel = Kernel(builder.build(arch))
    scaled = kernel.key.signature.dtype.is_float8
    problem = Problem(
        16,
        16,
        256,
        **kernel.variant.fields,
        alpha=1 if scaled else 0.5,
        beta=-1,
        scale="tensor" if scaled else "none",
        epilogue="relu(acc + bias) / 2",
    )
    a, b, c = operands(problem, arch=arch)
    a[...], b[...], c[...] = 32, 32, 1024
    bias = np.full(16, -26688, np.float16)
    scales = [np.float32([0.25]), np.float32([2])] if scaled else None
    device = "cpu" if arch == CPU else f"emu:{arch}"
    kernel.run(a, b, c, problem, scales=scales, d_tensors=[bias], device=device)
    # fp16 ends at 65504. The steps are 262144, 131072, 130048 and 103360.
    assert set(c.flat) == {51680}
