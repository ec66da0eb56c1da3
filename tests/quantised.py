"""Operands of quantised GEMMs by name, and their results by NumPy alone."""

import ml_dtypes
import numpy as np

from cktune.model.arch import architecture
from cktune.model.formula import Formula
from cktune.model.operands import RandomBytes
from cktune.runtime.buffers import numpy_type
from cktune.runtime.discovery import open_device
from tests.formula_reference import evaluate
from tests.providers import proof
from tests.support import CPU, array_for

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def operands(problem, seed=0, arch=CPU):
    """Small integers, and scales that are powers of two, so that the product is exact."""
    generator = np.random.default_rng(seed)

    def values(spec):
        shape = spec.tensor.shape
        if isinstance(spec.fill, RandomBytes):
            return generator.integers(spec.fill.least, spec.fill.most + 1, shape)
        if spec.name.startswith("scale"):
            return generator.choice([0.25, 0.5, 1, -2], shape)
        return generator.integers(-3, 4, shape)

    return {x.name: array_for(x.tensor, values(x), arch, 0) for x in problem.operands}


def weights(problem, given):
    """4-bit weights as [..., N, K], each rounded to A's type."""
    nibbles = np.stack([given["b"] % 16, given["b"] // 16], -1).reshape(*given["b"].shape[:-1], -1)

    def for_each_weight(per_group):
        return np.repeat(per_group.astype(float), problem.group_size, -1)

    if problem.b_dtype == "mxfp4":
        exact = E2M1[nibbles] * 2 ** (for_each_weight(given["scale_b"]) - 127)
    else:
        zeros = for_each_weight(given["zero_b"]) if problem.zero_point else 8.0
        exact = (nibbles - zeros) * for_each_weight(given["scale_b"])
    return exact.astype(numpy_type(problem.dtype)).astype(float)


def result(problem, given, arch=CPU, weights=weights):
    """What C must become, in its own type."""
    a, b = given["a"].astype(float), given["b"].astype(float)
    if problem.weight_format:
        b = weights(problem, given).swapaxes(-1, -2)
    elif problem.scale == "block":
        a = a * given["scale_a"].repeat(128, -1)[..., : problem.k]
        spread = given["scale_b"].repeat(128, -1).repeat(128, -2)
        b = b * spread[..., : problem.n, : problem.k].swapaxes(-1, -2)
    elif problem.scales:
        a, b = a * given["scale_a"], b * given["scale_b"]
    total = problem.alpha * (a @ b)
    if problem.beta:
        total = total + problem.beta * given["c"].astype(float)
    formula = problem.fusion.formula if problem.fusion else Formula("acc")
    tensors = {d.name: given[d.name].astype(float) for d in problem.d_tensors}
    total = evaluate(formula, tensors | {"acc": total})
    if problem.has_output_scale:
        total = total * given["scale_c"]
    dtype = numpy_type(problem.out_dtype, architecture(arch))
    if problem.out_dtype.is_float8:
        largest = float(ml_dtypes.finfo(dtype).max)
        total = total.clip(-largest, largest)
    return total.astype(dtype)


def assert_exact(kernel, problem, device="cpu", seed=0):
    """On a device that takes host arrays. Any epilogue must keep small integers exact."""
    given = operands(problem, seed, kernel.arch)
    expected = result(problem, given, kernel.arch)
    scales = [given[name] for name in given if name.startswith(("scale", "zero"))]
    d_tensors = {d.name: given[d.name] for d in problem.d_tensors}
    extras = {"scales": scales or None, "d_tensors": d_tensors or None, "device": device}
    kernel.run(given["a"], given["b"], given["c"], problem, **extras)
    np.testing.assert_array_equal(given["c"].astype(float), expected.astype(float), str(problem))


def fault_of(kernel, problem, device="cpu"):
    """What cktune's own two passes find wrong with it, or None."""
    return proof.fault_of(kernel, problem, open_device(device))
