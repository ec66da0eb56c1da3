"""Loads and stores against a model that goes element by element, and the bounds behind them."""

import itertools
import operator
import random

import numpy as np
import pytest

from cktune import DeviceError
from cktune.writer import AddressMode, Sampler, Tile, Writer, apply
from cktune.writer.folding import value_of
from cktune.writer.ir import Bounds, ElementType, Variable
from tests.writer.places import IN_EACH_DIALECT, numpy_type, run

ITEMS, HELD = 6, 99
CHECKED = [mode for mode in AddressMode if mode is not AddressMode.NONE]


def as_sampled(array, layout, sampler_format):
    """The array's flat indices, by batch, z, y and x."""
    letters = layout[-array.ndim :]
    letters = "".join(letter for letter in "ndhwc" if letter not in letters) + letters
    indices = np.arange(array.size).reshape((1,) * (5 - array.ndim) + array.shape)
    n, d, h, w, c = (indices := np.einsum(f"{letters}->ndhwc", indices)).shape
    return indices.reshape((n, d * h, w, c) if sampler_format == "c_w_h" else (n, 1, d * h * w, c))


class Case:
    """Each work item loads a tile that may cross any edge. One also stores such a tile."""

    def __init__(self, generator):
        pick = generator.choice
        self.layout, self.dtype = pick(["nhwc", "ndhwc", "ndhwc", "nchw"]), pick(["fp32", "int8"])
        outer = [pick([1, 2, 3]) for _ in range(generator.randrange(len(self.layout)))]
        self.shape = (*outer, pick([1, 4, 7, 8, 16]))
        self.declared = [pick([size, size, size, f"n{size}"]) for size in self.shape]
        self.width, self.height = pick([1, 2, 3, 4, 4, 8]), pick([1, 2, 3])
        self.format, self.row_step = pick(["c_w_h", "c_wh_1"]), pick([(0, 1), (0, 2), (8, 0)])
        self.modes = [pick(CHECKED) for _ in range(4)]
        self.starts = pick([0, -self.width, -1]), pick([0, -1]), pick([0, -1]), pick([0, 0, -1])
        self.steps = pick([self.width, 1]), pick([0, 1]), pick([0, 1]), pick([0, 1])
        values = np.arange(np.prod(self.shape)).reshape(self.shape) % 90 + 1
        self.source = values.astype(numpy_type(self.dtype))

    def origin(self, item):
        turns = item, item % 3, item % 2, item // 3
        return [a + b * c for a, b, c in zip(self.starts, self.steps, turns, strict=True)]

    def write(self, writer):
        source, target = (
            writer.tensor(name, self.dtype, self.declared, layout=self.layout) for name in "st"
        )
        tiles = writer.tensor("tiles", self.dtype, (ITEMS, self.height, self.width))
        item, size = writer.global_id(0), (self.width, self.height)
        sampler = Sampler(*self.origin(item), *size, self.format, *self.modes, self.row_step)
        tile = writer.variable("tile", self.dtype, size[::-1], HELD)
        writer.store(tiles, writer.load(source, sampler, tile), Sampler(0, 0, item, 0, *size))
        with writer.if_(item == 1):
            writer.store(target, tile, sampler)

    def arrays(self):
        tiles = np.zeros((ITEMS, self.height, self.width), self.source.dtype)
        return self.source, np.zeros_like(self.source), tiles

    def expected(self):
        _, target, tiles = self.arrays()
        indices = as_sampled(self.source, self.layout, self.format).T
        for item, row, column in itertools.product(*map(range, tiles.shape)):
            place = np.array(self.origin(item))
            place[:2] += row * self.row_step[0] + column, row * self.row_step[1]
            nearest = np.clip(place, 0, np.array(indices.shape) - 1)
            crossed = {self.modes[axis] for axis in np.flatnonzero(place != nearest)}
            value = self.source.flat[indices[tuple(nearest)]]
            value = HELD if "skip" in crossed else 0 if "clamp_to_border" in crossed else value
            tiles[item, row, column] = value
            if item == 1 and not crossed:
                target.flat[indices[tuple(place)]] = value
        return target, tiles


def check_cases(place, seeds):
    cases, writer = [Case(random.Random(seed)) for seed in seeds], Writer("samplers", 64)
    writer.grid(ITEMS)
    for case in cases:
        case.write(writer.scope("case"))
    kernel, arrays = writer.kernel(), [array for case in cases for array in case.arrays()]
    results = iter(run(kernel, place, *arrays))
    found = [next(results) if t.written else a for t, a in zip(kernel.tensors, arrays, strict=True)]
    for index, case in enumerate(cases):
        for own, expected in zip(found[3 * index + 1 :], case.expected(), strict=False):
            np.testing.assert_array_equal(own, expected, err_msg=str(vars(case)))


@pytest.mark.parametrize("batch", range(3))
@pytest.mark.parametrize("place", IN_EACH_DIALECT)
def test_every_address_mode_format_and_layout(place, batch):
    check_cases(place, [f"{place} {batch} {number}" for number in range(10)])


def test_a_fresh_tile_is_zero_beyond_a_border():
    writer = Writer("border")
    a, out = writer.tensor("a", "int32", (2,)), writer.tensor("out", "int32", (4,))
    tile = writer.load(a, Sampler(x=-1, width=4, mode_x=AddressMode.CLAMP_TO_BORDER))
    writer.store(out, tile, Sampler(width=4))
    (found,) = run(writer.kernel(), "cpu", np.int32([7, 8]), np.int32([1] * 4))
    assert found.tolist() == [0, 7, 8, 0]


def test_the_emulator_catches_a_broken_promise():
    writer = Writer("overrun")
    a = writer.tensor("a", "fp32", (10,))
    writer.grid(3)
    writer.load(a, Sampler(x=writer.global_id(0) * 4, width=4, mode_x=AddressMode.NONE))
    with pytest.raises(DeviceError, match="thread 2 accesses 16 bytes out of range"):
        run(writer.kernel(), "emu:gfx942", np.zeros(10, np.float32))


def test_checks_vanish_where_tiles_fit():
    def code(shape):
        writer = Writer("fit", 64)
        tensor = writer.tensor("t", "fp32", shape)
        writer.store(tensor, 1, writer.cover(tensor, 4, 4, "c_w_h"))
        return writer.kernel().code("cuda").partition("__global__")[2]

    assert "if" not in code((2, 4, 8, 16))
    assert "store<4, 16>" in code((2, 4, 8, 16))
    assert code((2, 4, 7, 16)).count("if") == 1
    assert "store<4, 8>" in code((2, 4, 8, 14))


@pytest.mark.parametrize("sampler_format", ["c_w_h", "c_wh_1"])
def test_a_cover_visits_each_element_of_any_shape_once(sampler_format):
    writer = Writer("count")
    tensor = writer.tensor("t", "int32", ("n", "d", "h", "w", "c"))
    sampler = writer.cover(tensor, 2, 4, sampler_format)
    writer.store(tensor, writer.load(tensor, sampler) + 1, sampler)
    kernel = writer.kernel()
    for shape in ((1, 1, 1, 1, 1), (2, 3, 2, 5, 9), (3, 1, 7, 31, 8)):
        np.testing.assert_array_equal(run(kernel, "emu:sm90", np.zeros(shape, np.int32))[0], 1)


def _quotient(a, b):
    return a // b if isinstance(a, Tile) else int(a / b)


def _choose(condition, a, b):
    return apply("select", condition, a, b) if isinstance(a, Tile) else a if condition else b


_WHOLE_FORMS = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.and_,
    operator.or_,
    operator.xor,
    lambda a, b: -a,
    lambda a, b: ~a,
    lambda a, b: a * 4,
    lambda a, b: _quotient(a, -3),
    lambda a, b: _quotient(a, (b & 3) + 1),
    lambda a, b: a % 8 if isinstance(a, Tile) else a - 8 * int(a / 8),
    lambda a, b: apply("clamp", a, 0, b) if isinstance(a, Tile) else min(max(a, 0), b),
    lambda a, b: _choose((a < b) & (b >= 0), a, b),
    lambda a, b: _choose((a == b) | (a > 4), b, a),
    lambda a, b: _choose((a != 0) ^ (a <= b), b, a),
)


def test_folding_keeps_values_and_bounds_hold():
    ranges = (Bounds(0, 5), Bounds(-8, 12, 4), Bounds(6, 6, 6), Bounds(0, 0, 0), Bounds(1, 1))
    variables = [Variable("v", ElementType.INT64, bounds=bounds) for bounds in ranges]
    generator = random.Random(0)
    for _ in range(1500):
        values = [generator.randrange(r.low, r.high + 1, r.multiple or 1) for r in ranges]
        pool = list(zip(map(Tile, variables), values, strict=True))
        for _ in range(3):
            form, (a, x), (b, y) = generator.choice(_WHOLE_FORMS), *generator.sample(pool[-5:], 2)
            pool.append((form(a, b), form(x, y)))
        tile, value = pool[-1]
        low, high, multiple = tile.node.bounds
        assert low <= value <= high
        assert (value % multiple if multiple else value) == 0
        assert value_of(tile.node, dict(zip(variables, values, strict=True))) == value


@pytest.mark.parametrize("place", IN_EACH_DIALECT)
def test_by_default_a_load_gives_zero_outside_the_tensor(place):
    writer = Writer("padding")
    short, long = writer.tensor("short", "fp32", (3,)), writer.tensor("long", "fp32", (8,))
    sampler = writer.cover(long, height=1, width=4)
    writer.store(long, writer.load(short, sampler), sampler)
    (found,) = run(writer.kernel(), place, np.float32([1, 2, 3]), np.full(8, 9, np.float32))
    assert found.tolist() == [1, 2, 3, 0, 0, 0, 0, 0]
