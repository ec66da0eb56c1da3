"""Operands of grouped GEMMs and expert layers by name, and their results by NumPy alone."""

import math

import numpy as np

from cktune import Kernel, MoeProblem
from cktune.kernels.patterns import expand
from cktune.model.operands import RandomBytes
from cktune.model.routing import RoutingFill
from cktune.runtime.buffers import numpy_type
from tests.quantised import E2M1
from tests.support import CPU, array_for

_ERF = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


GATES = {
    "swiglu": lambda g, u: g * _sigmoid(g) * u,
    "geglu": lambda g, u: g * (1 + _ERF(g / 2**0.5)) / 2 * u,
    "geglu_tanh": lambda g, u: g * _sigmoid((8 / np.pi) ** 0.5 * (g + 0.044715 * g**3)) * u,
    "clamped": lambda g, u: g.clip(max=7) * _sigmoid(1.702 * g.clip(max=7)) * (u.clip(-7, 7) + 1),
}


def cpu_kernel_for(variant):
    pattern = {name: (value,) for name, value in variant.fields.items()}
    return Kernel(expand(pattern, CPU)[0])


def operands(problem, seed=0, arch=CPU, offset=0):
    """Random values, and NaN in the result. An odd seed gives an extreme routing."""
    generator = np.random.default_rng(seed)

    def values(spec):
        shape, fill = spec.tensor.shape, spec.fill
        if spec.role.is_written:
            return np.nan
        if isinstance(fill, RoutingFill):
            draw = fill.router.draw_extreme if seed % 2 else fill.router.draw
            return fill.encode(draw(generator)).reshape(shape)
        if isinstance(fill, RandomBytes):
            return generator.integers(fill.least, fill.most + 1, shape)
        return generator.uniform(-1, 1, shape) * getattr(fill, "largest", 1)

    given = {x.name: array_for(x.tensor, values(x), arch, offset) for x in problem.operands}
    return given | ({"offsets": given["offsets"][0]} if "offsets" in given else {})


def weights(problem, given, name, scales, zeros):
    """As [experts, N, K], dequantised."""

    def stacked(key):
        return given[key].reshape(-1, *given[key].shape[-2:])

    stored, form = stacked(name), problem.weight_format
    if form is None:
        return (
            stored.astype(float).swapaxes(1, 2) if problem.layout == "rrr" else stored.astype(float)
        )
    factors = stacked(scales).astype(float).repeat(form.group_size, 2)
    if form.dtype == "fp8":
        _, n, k = stored.shape
        return stored.astype(float) * factors.repeat(128, 1)[:, :n, :k]
    nibbles = np.stack([stored % 16, stored // 16], -1).reshape(factors.shape)
    if form.dtype == "mxfp4":
        exact = E2M1[nibbles] * 2 ** (factors - 127)
    else:
        zero = stacked(zeros).astype(float).repeat(form.group_size, 2) if form.zero_point else 8.0
        exact = (nibbles - zero) * factors
    return exact.astype(numpy_type(problem.dtype)).astype(float)


def grouped_result(problem, given):
    """In float64, with NaN in the rows of no group. Bad offsets are clamped."""
    ends = np.maximum.accumulate(given["offsets"].ravel().clip(0, problem.load))
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    a = given["a"].astype(float)
    if problem.is_weight_gradient:
        products = [a[rows].T @ given["b"][rows].astype(float) for rows in groups]
        return np.reshape(products, given["c"].shape)
    c = np.full(given["c"].shape, np.nan)
    for rows, b in zip(groups, weights(problem, given, "b", "scale_b", "zero_b"), strict=True):
        c[rows] = a[rows] @ b.T
    return c


def layer_result(problem, given, after_each_step=lambda values: values):
    """In float64. `after_each_step` may round, as a chain of a library's calls would."""
    w1 = weights(problem, given, "w1", "scale1", "zero1")
    w2 = weights(problem, given, "w2", "scale2", "zero2")
    y, step = np.zeros(given["y"].shape), after_each_step
    for expert in range(problem.experts):
        tokens, choices = np.nonzero(given["topk_ids"] == expert)
        both = step(given["x"][tokens].astype(float) @ w1[expert].T)
        if problem.bias:
            both = step(both + given["bias1"][expert].astype(float))
        g, u = (both[:, ::2], both[:, 1::2]) if problem.interleaved else np.hsplit(both, 2)
        outputs = step(step(GATES[problem.gate](g, u)) @ w2[expert].T)
        if problem.bias:
            outputs = step(outputs + given["bias2"][expert].astype(float))
        np.add.at(y, tokens, step(given["topk_weights"][tokens, choices, None] * outputs))
    return y


def result(problem, given):
    return (layer_result if isinstance(problem, MoeProblem) else grouped_result)(problem, given)


def assert_close(problem, given):
    """The result that `given` holds is NumPy's, within a few roundings of the largest element."""
    expected, found = result(problem, given), given[problem.result.name].astype(float)
    is_specified = ~np.isnan(expected)
    roundoff = 2.0**-8 if problem.dtype == "bf16" else 2.0**-11
    tolerance = 6 * roundoff * np.abs(expected[is_specified]).max(initial=0) + 2.0**-24
    np.testing.assert_allclose(
        found[is_specified], expected[is_specified], 0, tolerance, False, str(problem)
    )


def run(kernel, problem, given, device="cpu"):
    """On a device that takes host arrays."""
    first = [given[operand.name] for operand in problem.operands[:3]]
    later = {operand.name: given[operand.name] for operand in problem.operands[3:]}
    scales = [later.pop(name) for name in ("scale_b", "zero_b") if name in later]
    kernel.run(*first, problem, scales=scales or None, d_tensors=later, device=device)
