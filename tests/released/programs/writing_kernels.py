"""Uses each name of writer.md."""

import numpy as np

from cktune import CompiledKernel
from cktune.writer import (
    AddressMode,
    Sampler,
    SamplerFormat,
    Tile,
    Writer,
    WrittenKernel,
    apply,
    elementwise,
)

GENERATOR = np.random.default_rng(0)


def add(writer, lhs, rhs, dst):
    sampler = lhs.sampler if lhs.has_tile else writer.cover(lhs, height=4, width=4, format="c_wh_1")
    total = writer.load_once(lhs, sampler) + writer.load_once(rhs, sampler)
    writer.store(dst, total, sampler)


def exp(writer, src, dst):
    writer.store(dst, apply("exp", src.tile), src.sampler)


def store(writer, src, dst):
    writer.store(dst, src.tile, src.sampler)


def from_components():
    shape = (20, 10, 3)
    writer = Writer("example", threads=256)
    a, b, out = (writer.tensor(name, "fp32", shape) for name in ("a", "b", "out"))
    result = writer.virtual("result")
    add(writer.scope("add"), a, b, result)
    exp(writer.scope("exp"), result, result)
    store(writer.scope("store"), result, out)
    kernel = writer.kernel()
    assert isinstance(kernel, WrittenKernel)
    for language in ("hip", "cuda", "opencl", "cpp"):
        assert kernel.name in kernel.code(language)

    x, y, z = (GENERATOR.random(shape, np.float32) for _ in range(3))
    assert CompiledKernel(kernel, "cpu").run(x, y, z, stream=None) >= 0
    np.testing.assert_allclose(z, np.exp(x + y), rtol=1e-5)


def with_control_flow():
    """Sums each row with the next two, times (1, 2, 3, 4), and negates the odd rows."""
    writer = Writer("windows")
    source = writer.tensor("source", "fp32", ("rows", 4), layout="nhwc", id=0, alignment=4)
    target = writer.tensor("target", "int32", ("rows", 4), id=1, alignment=4)
    writer.grid(source.size(0), y=1, z=1)
    row = writer.global_id(0)

    def sampler_at(y):
        return Sampler(
            x=0,
            y=y,
            z=0,
            batch=0,
            width=4,
            height=1,
            format=SamplerFormat.C_W_H,
            mode_x=AddressMode.NONE,
            mode_y=AddressMode.CLAMP_TO_BORDER,
            mode_z=AddressMode.CLAMP_TO_NEAREST,
            mode_batch=AddressMode.SKIP,
            row_step=(0, 1),
        )

    total = writer.variable("total", "fp32", shape=(1, 4), value=0)
    with writer.for_(0, 3, step=1) as offset:
        writer.assign(total, total + writer.load(source, sampler_at(row + offset), into=None))
    scaled = writer.tile("scaled", total * writer.constant("weights", [[1, 2, 3, 4]], "fp32"))
    assert isinstance(scaled, Tile)
    assert (scaled.dtype, scaled.shape) == ("fp32", (1, 4))
    with writer.if_(row % 2 == 0):
        writer.store(target, scaled.cast("int32"), sampler_at(row))
    with writer.else_():
        writer.store(target, (0 - scaled).cast("int32"), sampler_at(row))
    kernel = writer.kernel()
    assert SamplerFormat.C_WH_1 != SamplerFormat.C_W_H

    storage, size, *_ = kernel.arguments()
    assert (storage.kind, storage.id, storage.dtype) == ("storage", 0, "fp32")
    assert (storage.alignment, storage.written, len(storage.shape)) == (4, False, 2)
    assert (size.kind, size.axis, bool(size.name)) == ("size", 0, True)

    x, y = GENERATOR.integers(0, 9, (6, 4)).astype(np.float32), np.zeros((6, 4), np.int32)
    CompiledKernel(kernel, device="cpu").launch(x, y)
    sums = np.array([x[index : index + 3].sum(axis=0) for index in range(6)])
    assert np.array_equal(y, sums * [1, 2, 3, 4] * np.array([[1], [-1]] * 3))


def from_an_expression():
    kernel = elementwise(
        "relu(x + bias)",
        (8, 16),
        "fp32",
        shapes={"bias": (16,)},
        dtypes={"out": "fp16"},
        tile=1,
        vector=None,
        threads=256,
    )
    geometry = kernel.geometry("cuda", shapes=None)
    assert (geometry.blocks, geometry.threads, len(geometry.grid)) == (1, 256, 3)
    bias, x = (GENERATOR.integers(-9, 9, shape).astype(np.float32) for shape in (16, (8, 16)))
    out = np.zeros((8, 16), np.float16)
    CompiledKernel(kernel, "cpu").run(bias, x, out)
    assert np.array_equal(out, np.maximum(x + bias, 0))


from_components()
with_control_flow()
from_an_expression()
