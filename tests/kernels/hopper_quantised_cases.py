"""Hopper kernels that between them take every path of block scales, scaled int8 and fp8 output."""

import random

import pytest

from cktune import Kernel, KernelKeyBuilder, Problem


def _tile(*sides, dtype="fp8", c="bf16"):
    return KernelKeyBuilder().dtype(dtype, c=c).tile(*sides)


def _cases(*rows):
    kernels = ((Kernel(builder.build("sm90")), *rest) for builder, *rest in rows)
    return [pytest.param(*row, id=f"{row[0].id}-{row[1]}") for row in kernels]


CASES = _cases(
    (_tile(256, 128, 128).cluster(1, 2, 1), "block", None),
    (_tile(128, 176, 128).scheduler("interwave").stream_k(), "block", "relu(acc + bias) + d0"),
    (_tile(16, 64, 512).split_k(2).prefetch(2), "block", None),
    (_tile(80, 64, 256).swap().wave(2, 1, 1).layout("crr").split_k(11), "block", None),
    (_tile(32, 256, 128, c="fp8").swap(), "block", None),
    (_tile(64, 48, 256, c="fp8").pipeline("pingpong"), "block", "acc * col0 + bias"),
    (_tile(64, 192, 128).wave(1, 2, 1).split_k(3).epilogue("cshuffle"), "block", None),
    (_tile(128, 160, 256).cluster(2, 1, 1), "block", None),
    (_tile(128, 112, 128, c="fp8").pipeline("pingpong").stages(2), "block", None),
    (_tile(256, 96, 128).split_k(2), "block", None),
    (_tile(64, 40, 128, c="bf8").epilogue("default"), "row", None),
    (_tile(128, 64, 128, dtype="int8").stream_k(), "row", "acc + bias"),
    (_tile(24, 64, 128, dtype="int8", c="fp16").swap().split_k(3), "row", None),
)


def seeded_problems(kernel, scale, epilogue, count=6):
    generator = random.Random(kernel.id)
    pick, key = generator.choice, kernel.key
    for place in range(count):
        m = pick([1, 7, generator.randint(1, 300), generator.randint(260, 520)])
        n = pick([generator.randint(1, 300), 16 * generator.randint(17, 36)])
        k = pick([generator.randint(1, 300), 128 * generator.randint(1, 5)])
        yield Problem(
            *(m, n, k + (key.signature.split_k - 1) * key.algorithm.tile.k),
            **kernel.variant.fields,
            batch=pick([1, 1, 2]),
            broadcast=pick(["none", "a", "b"]),
            alpha=pick([1, -2]),
            beta=0 if key.signature.out_dtype.is_float8 else pick([0, 2]),
            scale=scale if scale == "block" else pick(["row", "tensor"]),
            scale_order=("mk", "kk", "mn", "kn")[place % 4],
            epilogue=epilogue,
        )
