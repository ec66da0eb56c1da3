"""Operands of convolutions and formulas, and their results by NumPy alone."""

import itertools

import numpy as np

from cktune import ConvProblem, GpuBuffer, Problem
from cktune.model.bounds import limits
from cktune.model.formula import Formula
from cktune.model.fusion import Spread
from cktune.runtime.buffers import numpy_type
from tests import support
from tests.formula_reference import evaluate


def convolve(problem, a, b):
    """In float64, with PyTorch's axes. Each tap is a product with a strided slice of padded x."""
    n, g, c, k = problem.n, problem.g, problem.c, problem.k
    pads = list(zip(problem.pad, problem.pad_right, strict=True))
    padded = [size + sum(pad) for size, pad in zip(problem.input, pads, strict=True)]
    x, w = np.zeros((n, g, c, *padded)), np.zeros((g, k, c, *problem.filter))
    y = np.zeros((n, g, k, *problem.output))
    inner = x[
        (..., *(slice(p, p + size) for p, size in zip(problem.pad, problem.input, strict=True)))
    ]
    given_a, given_b, result = {
        "fwd": (inner, w, y),
        "bwd_data": (y, w, inner),
        "bwd_weight": (y, inner, w),
    }[problem.direction]
    given_a[...], given_b[...] = a.reshape(given_a.shape), b.reshape(given_b.shape)
    for tap in itertools.product(*map(range, problem.filter)):
        axes = zip(tap, problem.dilation, problem.stride, problem.output, strict=True)
        window = x[(..., *(slice(t * d, t * d + (o - 1) * s + 1, s) for t, d, s, o in axes))]
        if problem.direction == "fwd":
            y += np.einsum("ngc...,gkc->ngk...", window, w[(..., *tap)])
        elif problem.direction == "bwd_data":
            window += np.einsum("ngk...,gkc->ngc...", y, w[(..., *tap)])
        else:
            flat = y.reshape(n, g, k, -1), window.reshape(n, g, c, -1)
            w[(..., *tap)] = np.einsum("ngkp,ngcp->gkc", *flat)
    return result.reshape(problem.result.tensor.forms[0][0])


def tensor_for(tensor, generator, offset=0):
    """Small integers in the tensor's usual form, or NaN with no generator."""
    (shape, strides), dtype = tensor.forms[0], numpy_type(tensor.dtype)
    memory = np.full(offset + int(np.prod(shape)), np.nan, dtype)[offset:]
    if generator:
        memory[:] = generator.integers(-3, 4, memory.size)
    view = np.lib.stride_tricks.as_strided(
        memory.view(f"u{dtype.itemsize}"), shape, np.multiply(strides, dtype.itemsize)
    )
    return view.view(dtype)


def case_of(problem, seed=0, arch=support.CPU, offset=0, edit=None):
    """A, B, C, the D tensors by name, and what C must become before it is rounded.

    `edit(a, b, c, d)` may change the operands' values first.
    """
    generator = np.random.default_rng(seed)
    if isinstance(problem, Problem):
        a, b, c = support.operands(problem, seed, arch=arch, offset=offset)
        d = {
            m.name: support.array_for(m, generator.integers(-3, 4, m.shape), arch, offset)
            for m in problem.d_tensors
        }
    else:
        inputs = [x.tensor for x in problem.operands if x != problem.result]
        a, b, *_ = *(tensor_for(tensor, generator, offset) for tensor in inputs[:2]), None
        c = tensor_for(problem.result.tensor, None, offset)
        d = {tensor.name: tensor_for(tensor, generator, offset) for tensor in inputs[2:]}
    if edit:
        edit(a, b, c, d)
    if isinstance(problem, Problem):
        values = d | {"acc": support.product(problem, a, b, c, support.scales_for(problem, seed))}
    elif isinstance(problem, ConvProblem):
        shapes = {
            Spread.ROW: (-1, *[1] * len(problem.input)),
            Spread.COLUMN: (problem.n, 1, *problem.output),
        }
        values = {name: x.reshape(shapes.get(Spread.of(name), x.shape)) for name, x in d.items()}
        values["acc"] = convolve(problem, a, b)
    else:
        values = dict(zip(problem.fusion.tensors, (a, b, *d.values()), strict=False))
    formula = problem.fusion.formula if problem.fusion else Formula("acc")
    return a, b, c, d, evaluate(formula, {name: x.astype(float) for name, x in values.items()})


def assert_right(run, problem, seed=0, **storage):
    """`run` takes what `Kernel.run` does. Without a formula the result is exact."""
    a, b, c, d, expected = case_of(problem, seed, **storage)
    scales = support.scales_for(problem, seed) if getattr(problem, "scales", ()) else None
    run(a, b, c, problem, scales=scales, d_tensors=d or None)
    expected, found = np.broadcast_to(expected, c.shape), c.astype(float)
    if problem.fusion:
        error = max(limits(problem.result.tensor.dtype).eps, 1e-5)
        np.testing.assert_allclose(found, expected, error, 1e-4, err_msg=str(problem))
    else:
        np.testing.assert_array_equal(found, expected.astype(c.dtype).astype(float), str(problem))


def on_device(run, device="auto"):
    """Runs on copies as misaligned as the operands, which end where their buffers do, so that a
    memory checker sees any overrun."""

    def bytes_of(array):
        span = sum((size - 1) * step for size, step in zip(array.shape, array.strides, strict=True))
        first = array[(slice(1),) * array.ndim].reshape(1).view(np.uint8)
        return np.lib.stride_tricks.as_strided(first, (span + array.itemsize,), (1,))

    def copying(a, b, c, problem, scales=None, d_tensors=None):
        buffers = []

        def copy(array):
            if array is None:
                return None
            lead = array.ctypes.data % 16
            buffers.append(GpuBuffer.from_host(np.pad(bytes_of(array), (lead, 0)), device))
            return buffers[-1].address + lead

        output, d = copy(c), d_tensors and {name: copy(x) for name, x in d_tensors.items()}
        scales = scales and list(map(copy, scales))
        run(copy(a), copy(b), output, problem, scales=scales, d_tensors=d)
        whole = buffers[0].copy_to_host(np.empty(buffers[0].nbytes, np.uint8))
        bytes_of(c)[:] = whole[output - buffers[0].address :]

    return copying


def random_convolution(
    generator, key, channels=(1, 2, 3, 5, 8, 16, 24), groups=(1, 1, 2, 3, 9), **fields
):
    """A valid one that the key computes, with every parameter disturbed on its own."""
    pick, rank = generator.choice, key.signature.layout.rank

    def each_axis(*values):
        return [pick(values) for _ in range(rank)]

    while True:
        problem = ConvProblem(
            **{
                "n": pick((1, 2, 3)),
                "g": pick(groups),
                "c": pick(channels),
                "k": pick(channels),
                "input": each_axis(*range(1, (40, 14, 7)[rank - 1])),
                "filter": each_axis(1, 2, 3, 3, 5) if rank < 3 else each_axis(1, 2, 3, 3),
                "stride": pick([1, each_axis(1, 2, 2, 3, 4)]),
                "dilation": each_axis(1, 1, 2, 3),
                "pad": each_axis(0, 1, 1, 4),
                "pad_right": each_axis(0, 1, 2),
                "direction": key.signature.direction,
                "dtype": key.signature.dtype,
                "layout": pick(["channels_last"] * 3 + ["channels_first"]),
            }
            | fields
        )
        if problem.is_valid():
            return problem
