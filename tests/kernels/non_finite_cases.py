"""Operands that hold NaNs and infinities, shared by the CPU's, the emulator's and GPUs' tests."""

import random

import numpy as np

from cktune import ConvProblem, Kernel, KernelKeyBuilder, Problem
from cktune.model.bounds import limits
from tests import support
from tests.tensors import case_of

# select() hides a NaN, so a sum must be right before the formula sees it.
EPILOGUE = "select(acc > 0, acc, bias) + relu(acc) * d0"


def assert_non_finite_values_stay_put(run, problem, arch=support.CPU, rounds=1):
    """Each operand in turn gets a NaN, and then infinities. The result must be NumPy's."""
    targets = ["a", "b", *case_of(problem)[3]]
    if problem.reads_result:
        targets.append("c")
    generator = random.Random(0)
    for target in targets * rounds:
        for values in ([np.nan], [np.inf, -np.inf]):

            def spoil(a, b, c, d, target=target, values=values):
                operand = ({"a": a, "b": b, "c": c} | d)[target]
                for value in values:
                    operand[_near_the_edges(generator, operand.shape)] = value

            with np.errstate(invalid="ignore"):
                a, b, c, d, expected = case_of(problem, arch=arch, edit=spoil)
            scales = support.scales_for(problem) if getattr(problem, "scales", ()) else None
            run(a, b, c, problem, scales=scales, d_tensors=d or None)
            np.testing.assert_allclose(
                c.astype(float),
                np.broadcast_to(expected, c.shape),
                rtol=limits(problem.result.tensor.dtype).eps,
                err_msg=f"{values} in {target} of {problem}",
            )


def _near_the_edges(generator, shape):
    """Kernels fill with zeros at the edges, so most indices are a first or a last one."""
    return tuple(generator.choice([0, size - 1, generator.randrange(size)]) for size in shape)


def _builder(direction, pipeline=None):
    builder = KernelKeyBuilder().layout("nhwgc").direction(direction)
    return builder.pipeline(pipeline) if pipeline else builder


def patch_cases(arch):
    """Merged groups, footprints of several pixels, a stem, and patches that overhang the image."""
    layers = [
        ("fwd", (1, 1), {"c": 1, "k": 1, "g": 16}),
        ("fwd", (2, 2), {"c": 3, "k": 5, "stride": 2, "dtype": "fp32", "epilogue": EPILOGUE}),
        ("bwd_data", (1, 2), {"c": 4, "k": 2, "g": 6, "stride": (1, 2), "dtype": "bf16"}),
        ("bwd_weight", (2, 2), {"c": 2, "k": 1, "g": 5, "dilation": (2, 1), "pad": (1, 0)}),
    ]
    for direction, footprint, fields in layers:
        common = {"n": 2, "input": (9, 11), "filter": 3, "pad": 1, "direction": direction}
        problem = ConvProblem(**common | fields)
        builder = _builder(direction, "patch").dtype(problem.dtype).footprint(*footprint)
        yield Kernel(builder.tile(2, 16, 32).build(arch)), problem


def _dense(direction, channels, **fields):
    common = {"n": 2, "c": channels, "k": channels, "input": (5, 7), "filter": 3, "pad": 1}
    return ConvProblem(**common | fields, direction=direction)


def _ragged(kernel, **fields):
    depth = kernel.key.algorithm.tile.k * kernel.key.signature.split_k
    return kernel, Problem(37, 21, 2 * depth + 3, **kernel.variant.fields, **fields)


def tile_cases(arch):
    def kernel(builder):
        return Kernel(builder.pipeline("compv3").tile(64, 32, 32).build(arch))

    streamed = kernel(_builder("bwd_data").persistent().stream_k())
    yield streamed, _dense("bwd_data", 8, g=2)
    yield streamed, _dense("bwd_data", 5, dilation=2)
    yield kernel(_builder("bwd_data").split_k(2)), _dense("bwd_data", 24, stride=2, pad=0, g=2)
    yield kernel(_builder("fwd")), _dense("fwd", 8, g=3, stride=2, epilogue=EPILOGUE)
    yield kernel(_builder("bwd_weight").split_k(2)), _dense("bwd_weight", 8, g=2)
    yield _ragged(kernel(KernelKeyBuilder().layout("crr").split_k(2)), batch=2, beta=2)
    yield _ragged(kernel(KernelKeyBuilder().dtype("bf16").persistent().stream_k()))


def hopper_cases():
    """bwd_data has a case for each way in which sums reach C."""

    def kernel(builder, tile=(64, 64, 64)):
        return Kernel(builder.tile(*tile).build("sm90"))

    backward = _builder("bwd_data")
    yield kernel(backward.stream_k(), (256, 64, 64)), _dense("bwd_data", 24, n=5)
    yield kernel(backward.pipeline("pingpong")), _dense("bwd_data", 64, stride=2, pad=0, g=2)
    yield kernel(backward.swap().split_k(2), (24, 64, 64)), _dense("bwd_data", 72, dilation=2)
    yield kernel(backward.swap().split_k(2).epilogue("cshuffle")), _dense("bwd_data", 24)
    yield kernel(backward.split_k(9)), _dense("bwd_data", 8)
    yield kernel(backward.halo(2).swap()), _dense("bwd_data", 24)
    yield kernel(_builder("fwd").halo(2)), _dense("fwd", 72)
    yield kernel(_builder("fwd")), _dense("fwd", 24, stride=2, epilogue=EPILOGUE)
    yield kernel(_builder("bwd_weight").stream_k()), _dense("bwd_weight", 64, g=2)
    yield _ragged(kernel(KernelKeyBuilder().layout("crr").split_k(2)), batch=2, beta=2)
    yield _ragged(kernel(KernelKeyBuilder().dtype("fp8").layout("rrr").stream_k(), (64, 64, 128)))


def cpu_cases():
    def kernel(builder):
        return Kernel(builder.dtype("fp16").tile(48, 64, 32).build(support.CPU))

    yield kernel(_builder("bwd_data").split_k(2)), _dense("bwd_data", 5, stride=2, pad=0, g=2)
    yield kernel(_builder("bwd_data")), _dense("bwd_data", 3, layout="channels_first")
    yield kernel(_builder("fwd")), _dense("fwd", 5, g=3, stride=2, epilogue=EPILOGUE)
    yield kernel(_builder("bwd_weight").split_k(2)), _dense("bwd_weight", 3, g=2)
    yield _ragged(kernel(KernelKeyBuilder().layout("crr").split_k(2)), batch=2, beta=2)
    yield _ragged(kernel(KernelKeyBuilder()), epilogue=EPILOGUE)
    for direction, epilogue in (("fwd", EPILOGUE), ("bwd_data", None), ("bwd_weight", None)):
        depthwise = _builder(direction, "depthwise").dtype("fp16").tile(32, 16, 1)
        problem = _dense(direction, 1, g=19, stride=(1, 2), epilogue=epilogue)
        yield Kernel(depthwise.build(support.CPU)), problem
