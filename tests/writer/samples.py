"""Seeded random expressions, and elementwise kernels of them."""

import random

import numpy as np

from cktune.writer import elementwise
from tests.writer.places import numpy_type

# Each keeps errors small: no pole is near, and a jump is only ever taken of an exact value.
_SMOOTH = (
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "({} / (abs({}) + 1))",
    "(-{})",
    "min({}, {})",
    "max({}, {})",
    "clamp({}, -1, {})",
    "leaky_relu({}, {})",
    "elu({}, 0.5)",
    "exp(min({}, 1))",
    "log(abs({}) + 0.5)",
    "sqrt(abs({}) + 0.5)",
    "tanh({})",
    "erf({})",
    "sigmoid({})",
    "relu({})",
    "gelu({})",
    "fast_gelu({})",
    "silu({})",
    "hard_swish({})",
    "select(a < 0.25, {}, {})",
    "select(floor(b), {}, {})",
    "((a >= b) * {} - {})",
    "(round(c) + {})",
    "((c != a) + (b == 1) - {})",
)


def random_expression(generator, depth):
    if not depth:
        return generator.choice(["a", "b", "c", "a", "b", "c", "0.75", "-1.5", "2"])
    form = generator.choice(_SMOOTH[:5] if generator.random() < 0.3 else _SMOOTH)
    return form.format(*(random_expression(generator, depth - 1) for _ in range(form.count("{}"))))


def random_problem(seed):
    """An expression, its kernel, and arrays for a, b, c and the result."""
    generator = random.Random(seed)
    expression = f"{random_expression(generator, 3)} + (a - b) * c"
    outer = [generator.choice([1, 2, 3, 5]) for _ in range(seed % 5)]
    shape = [*outer, generator.choice([3, 8, 13, 32, 50] if outer else [1, 777, 5120, 9001])]
    shapes = {"a": shape, "b": shape, "c": shape}
    for name in "bc" if generator.random() < 0.7 else "":
        kept = shape[generator.choice([0, generator.randrange(len(shape))]) :]
        shapes[name] = [generator.choice([1, size]) for size in kept]
    dtypes = {name: generator.choice(["fp32", "fp16", "bf16", "int8", "int32"]) for name in "bc"}
    dtypes |= {"a": "fp32", "out": generator.choice(["fp32", "fp32", "fp16", "bf16"])}
    tile, vector = generator.choice([1, 2, 3]), generator.choice([None, 1, 3, 4, 8])
    kernel = elementwise(expression, shape, shapes=shapes, dtypes=dtypes, tile=tile, vector=vector)
    values = np.random.default_rng(seed)
    arrays = [values.uniform(-2, 2, shapes[n]).astype(numpy_type(dtypes[n])) for n in "abc"]
    return expression, kernel, [*arrays, np.full(shape, np.nan, numpy_type(dtypes["out"]))]
