"""The manual's example, and what components can rely on."""

import re

import numpy as np
import pytest

from cktune import InputError
from cktune.writer import Sampler, Writer, apply
from tests.support import ROOT
from tests.writer.places import IN_EACH_DIALECT, IN_EACH_LANGUAGE, run


@pytest.fixture(scope="module")
def example():
    manual = (ROOT / "docs" / "writer.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(code, names := {})
    return names


def accesses(kernel, tensor):
    return kernel.code("cuda").count(f"&{tensor}_data[")


@pytest.mark.parametrize("place", IN_EACH_LANGUAGE)
def test_the_example_equals_numpy_and_stays_inside_its_buffers(example, place):
    a, b = np.random.default_rng(0).uniform(-2, 2, (2, 20, 10, 3)).astype(np.float32)
    (out,) = run(example["kernel"], place, a, b, np.full_like(a, np.nan))
    np.testing.assert_allclose(out, np.exp(a + b), rtol=1e-6)


def test_the_example_touches_each_tensor_once(example):
    kernel = example["kernel"]
    assert [argument.name for argument in kernel.arguments()] == ["a_data", "b_data", "out_data"]
    assert [accesses(kernel, name) for name in ("a", "b", "out")] == [1, 1, 1]
    assert kernel.geometry("cuda") == (1, 256, (1, 50, 1))


def test_components_reuse_what_others_loaded_and_stored(example):
    writer = Writer("reuse")
    a, total, out = (writer.tensor(name, "fp32", (8, 8)) for name in ("a", "total", "out"))
    example["add"](writer.scope("add"), a, a, total)
    example["add"](writer.scope("add"), total, a, total)
    example["exp"](writer.scope("exp"), total, out)
    kernel = writer.kernel()
    assert [accesses(kernel, name) for name in ("a", "total", "out")] == [1, 2, 1]
    x = np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8)
    tripled, result = run(kernel, "cpu", x, np.zeros_like(x), np.zeros_like(x))
    np.testing.assert_array_equal(tripled, x + x + x)
    np.testing.assert_allclose(result, np.exp(3 * x), rtol=1e-6)


def test_a_tile_is_reused_only_where_it_is_good():
    writer = Writer("stale")
    a = writer.tensor("a", "int32", (4,))
    first, second = Sampler(x=0), Sampler(x=1)
    assert not a.has_tile
    tile = writer.load_once(a, first)
    assert writer.load_once(a, Sampler(x=0)) is a.tile
    with writer.for_(0, 3):
        writer.store(a, writer.load_once(a, first) * 2, first)
    with writer.if_(tile > 0):
        writer.load_once(a, second)
        assert a.has_tile
    assert not a.has_tile
    writer.store(a, writer.load_once(a, first) + writer.load_once(a, second), second)
    assert run(writer.kernel(), "cpu", np.int32([3, 5, 0, 0]))[0].tolist() == [24, 29, 0, 0]


@pytest.mark.parametrize("place", IN_EACH_DIALECT)
def test_control_flow_variables_constants_and_broadcasting(place):
    """It also takes dynamic shapes, a gather, and names that the languages keep for themselves."""
    writer = Writer("select", threads=64)
    table = writer.tensor("float", "fp32", ("rows", 4))
    picks = writer.tensor("x", "int32", ("items", "picks"))
    out = writer.scope("M").tensor("PI", "fp32", ("items", 2, 4))
    writer.grid(out.size(0))
    item = writer.global_id(0)
    total = writer.variable("item", "fp32", (2, 4), 0.5)
    before = total + 0
    signs = writer.constant("y", [[1], [-2]], "bf16").cast("fp32")
    with writer.for_(1, picks.size(1), 2) as turn:
        pick = writer.load(picks, Sampler(x=turn, y=item))
        with writer.if_((pick % 2 == 0) ^ ~(pick < 5)):
            writer.assign(total, total + writer.load(table, Sampler(y=pick, width=4)) * signs)
        with writer.else_(), writer.if_(pick != 1):
            writer.assign(total, total - (-pick // 2).cast("fp32"))
    scale = writer.constant("item", [[1, 2, 3, 4], [5, 6, 7, 8]], "fp32")
    result = apply("select", total > 0, total * scale, before)
    writer.store(out, result, Sampler(z=item, width=4, height=2))

    generator = np.random.default_rng(1)
    rows, chosen = generator.integers(-9, 9, (9, 4)), generator.integers(0, 9, (70, 7))
    expected = np.full((70, 2, 4), 0.5)
    for own, pick in ((expected[i], pick) for i in range(70) for pick in chosen[i, 1::2]):
        if (pick % 2 == 0) != (pick >= 5):
            own += rows[pick] * [[1], [-2]]
        elif pick != 1:
            own += pick // 2
    expected = np.where(expected > 0, expected * np.arange(1, 9).reshape(2, 4), 0.5)
    arrays = np.float32(rows), np.int32(chosen), np.zeros((70, 2, 4), np.float32)
    np.testing.assert_array_equal(run(writer.kernel(), place, *arrays)[0], expected)


def test_arguments_go_by_id_and_hold_only_the_components_in_use():
    writer = Writer("few")
    late = writer.tensor("t", "fp16", ("n", "h", "w", 8), id=7)
    writer.tensor("t", "int8", ("unused",), id=2)
    unchecked = dict.fromkeys(("mode_y", "mode_batch"), "none")
    writer.store(late, 1, Sampler(y=1, z=1, width=8, **unchecked))
    kernel = writer.kernel()
    assert [(a.name, a.kind, a.id) for a in kernel.arguments()] == [
        ("t_0_data", "storage", 2),
        ("t_data", "storage", 7),
        ("t_size1", "size", 7),
        ("t_stride1", "stride", 7),
    ]
    assert [(t.alignment, t.written) for t in kernel.tensors] == [(1, False), (16, True)]


def _fp32(writer, shape=(1, 1)):
    return writer.variable("v", "fp32", shape)


def _tensor(writer, dtype="fp32"):
    return writer.tensor("t", dtype, (4, 3))


def _escaped(writer):
    with writer.if_(True):
        inner = writer.tile("inner", 1.0)
    writer.tile("outer", inner + 1)


def _replaced_in_a_block(writer):
    writer.store(virtual := writer.virtual("v"), 1.0, Sampler())
    with writer.for_(0, 2):
        writer.store(virtual, virtual.tile + 1, Sampler())


def _else_after_a_load(writer):
    writer.load(writer.tensor("t", "fp32", ("n",)), Sampler(x=5))
    writer.else_().__enter__()


def _unfinished(writer):
    with writer.if_(True):
        writer.kernel()


def _squared_often(writer):
    tile = writer.tile("t", 1.5)
    for _ in range(40):
        tile = tile * tile


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: _fp32(w, (2, 4)) + _fp32(w, (2, 3)), "2x4 and 2x3 do not broadcast"),
        (lambda w: _fp32(w) + w.variable("i", "int32"), "is int32 where fp32 is needed"),
        (lambda w: w.variable("h", "fp16") * 2, "not fp16. Cast it first"),
        (lambda w: w.variable("i", "int32") * 0.5, "0.5, which int32 cannot hold"),
        (lambda w: w.variable("i", "int32") / 2, "is int32 where fp32 is needed"),
        (lambda w: w.variable("i", "int32") // 0, "divided by zero"),
        (lambda w: w.tile("i", 1 << 30) * 4, "overflows int32"),
        (lambda w: _fp32(w) + "1", "a tile or a number"),
        (lambda w: _fp32(w) + float("nan"), "finite"),
        (lambda w: _fp32(w).cast("int64"), "no cast to int64"),
        (lambda w: bool(_fp32(w) > 0), "no value until the kernel runs"),
        (lambda w: apply("epx", 1.0), "Did you mean exp"),
        (lambda w: apply("min", 1.0), "takes 2 operand"),
        (lambda w: apply("select", _fp32(w), 1, 2), "where bool is needed"),
        (lambda w: w.assign(_fp32(w), _fp32(w, (2, 2))), "2x2 where 1x1 is needed"),
        (lambda w: w.assign(w.tile("t", 1.0), 2.0), "Only a tile from writer.variable"),
        (lambda w: w.if_(_fp32(w, (1, 4)) > 0).__enter__(), "1x4 where 1x1 is needed"),
        (lambda w: w.for_(0, _fp32(w)).__enter__(), "one int32 or int64"),
        (lambda w: w.constant("c", [[1, 2], [3]], "fp32"), "all of one length"),
        (lambda w: w.store(_tensor(w, "fp16"), _fp32(w), Sampler()), "fp32 where fp16 is needed"),
        (lambda w: w.load(_tensor(w), Sampler(width=2), _fp32(w)), "cannot be loaded into"),
        (
            lambda w: w.load(_tensor(w), Sampler(width=4, mode_x="none")),
            "extends outside t along x",
        ),
        (lambda w: w.load(_tensor(Writer("other")), Sampler()), "not a tensor of this kernel"),
        (lambda w: w.load_once(w.virtual("v"), Sampler()), "v is virtual"),
        (lambda w: w.virtual("v").tile, "holds no tile"),
        (lambda w: _tensor(w).size(2), "has 2 axes"),
        (lambda w: Sampler(x=_fp32(w)), "x must be one int32"),
        (lambda w: Sampler(width=0), "width must be a whole number"),
        (lambda w: Sampler(mode_y="wrap"), "Unknown address mode"),
        (lambda w: w.tensor("a b", "fp32", (1,)), "not a name"),
        (lambda w: w.tensor("t", "fp8", (1,)), "Unknown element type"),
        (lambda w: w.tensor("t", "fp32", (1,) * 6), "one to five sizes"),
        (lambda w: w.tensor("t", "fp32", (1,) * 5, layout="nhwc"), "nhwc only 4"),
        (lambda w: w.tensor("t", "fp32", (1,), alignment=2), "power of two from 4"),
        (lambda w: [w.tensor("t", "fp32", (1,), id=3) for _ in range(2)], "an unused integer"),
        (lambda w: w.global_id(0), "no grid yet"),
        (lambda w: (w.grid(4), w.grid(5)), "a different grid"),
        (lambda w: w.grid(1 << 16, 1 << 16), "Use larger tiles"),
        (lambda w: w.grid(w.variable("n", "int32")), "only on the sizes"),
        (lambda w: Writer("k", threads=100), "multiple of 64"),
        (_escaped, "inner_0 belongs to a block that has ended"),
        (_replaced_in_a_block, "would not last"),
        (_else_after_a_load, "straight after an if_"),
        (_unfinished, "still open"),
        (_squared_often, "over 300 terms"),
    ],
)
def test_a_mistake_is_an_error_at_its_call(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(Writer("mistaken"))
