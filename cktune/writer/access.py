"""Loads and stores: from a tensor and a sampler to guarded transfers of rows and elements."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from cktune.errors import InputError
from cktune.writer.ir import (
    Assign,
    Bounds,
    ElementType,
    For,
    If,
    Literal,
    Statement,
    Transfer,
    Variable,
)
from cktune.writer.tensors import AddressMode, RealTensor, Sampler
from cktune.writer.tiles import Tile, apply, as_tile

VECTOR_BYTES = 16
"""The widest load or store of a GPU thread."""

_ALWAYS = as_tile(True)


def load(tensor: RealTensor, sampler: Sampler, tile: Variable, fresh: bool) -> list[Statement]:
    """A new tile has no earlier values, so it gets zeros wherever it is not loaded."""
    access = _Access(tensor, sampler, tile, storing=False)
    zero = Tile(Literal(0, tile.dtype))
    zeroed = [AddressMode.CLAMP_TO_BORDER, *([AddressMode.SKIP] if fresh else [])]
    if _is(access.inside(zeroed), True):
        return access.statements()
    replaced = _ALWAYS if fresh else access.inside([AddressMode.SKIP])
    start = zero if _is(replaced, True) else apply("select", replaced, zero, Tile(tile))
    return [Assign(tile, start.node), *access.statements()]


def store(tensor: RealTensor, sampler: Sampler, tile: Variable) -> list[Statement]:
    return _Access(tensor, sampler, tile, storing=True).statements()


class _Access:
    """Each list has an item for x, y, z and batch."""

    def __init__(self, tensor: RealTensor, sampler: Sampler, tile: Variable, storing: bool) -> None:
        self._tensor, self._tile, self._storing = tensor, tile, storing
        self._axes = tensor.sampled_axes(sampler.format)
        self._modes = [
            AddressMode.SKIP if storing and mode is not AddressMode.NONE else mode
            for mode in sampler.modes
        ]
        self._row, self._column = _counter("y", sampler.height), _counter("x", sampler.width)
        types = [axis.size.dtype for axis in self._axes]
        given = map(as_tile, (sampler.x, sampler.y, sampler.z, sampler.batch))
        origin, steps = list(map(Tile.cast, given, types)), (*sampler.row_step, 0, 0)
        self._refuse_unchecked_overrun(origin, steps)
        self._row_start = [
            start + self._row.cast(start.dtype) * step
            for start, step in zip(origin, steps, strict=True)
        ]
        self._element = [self._row_start[0] + self._column.cast(types[0]), *self._row_start[1:]]

    def inside(self, modes: Sequence[AddressMode], axes: Sequence[int] = range(4)) -> Tile:
        """Whether the element is within the tensor, along those axes that have one of the modes."""
        checks = (
            (self._element[axis] >= 0) & (self._element[axis] < self._axes[axis].size)
            for axis in axes
            if self._modes[axis] in modes
        )
        return reduce(operator.and_, checks, _ALWAYS)

    def statements(self) -> list[Statement]:
        guarded = (AddressMode.SKIP, AddressMode.CLAMP_TO_BORDER)
        row_inside, column_inside = self.inside(guarded, (1, 2, 3)), self.inside(guarded, (0,))
        if _is(row_inside & column_inside, False):
            return []
        row = _each(self._column, _when(column_inside, [self._transfer(self._element, 1)]))
        whole, always_whole = self._whole_row()
        if not _is(whole, False):
            transfer = self._transfer(self._row_start, self._tile.shape.width)
            if always_whole:
                row_inside, row = row_inside & whole, [transfer]
            else:
                row = _when(whole, [transfer], row)
        return _each(self._row, _when(row_inside, row))

    def _whole_row(self) -> tuple[Tile, bool]:
        """The condition for a vector access to a row, and whether the row is skipped otherwise."""
        x, width, (size, stride) = self._row_start[0], self._tile.shape.width, self._axes[0]
        if width == 1 or not _is(stride == 1, True):
            return as_tile(False), False
        if self._modes[0] is AddressMode.NONE:
            return _ALWAYS, True
        never_straddles = _multiple(x) % width == 0 and _multiple(size) % width == 0
        if never_straddles and self._modes[0] is not AddressMode.CLAMP_TO_NEAREST:
            return (x >= 0) & (x < size), True
        return (x >= 0) & (x <= size - width), False

    def _transfer(self, place: Sequence[Tile], count: int) -> Transfer:
        offset = as_tile(0, self._tensor.index_type)
        for axis in reversed(range(4)):
            coordinate, (size, stride) = place[axis], self._axes[axis]
            # A whole row is known to be inside along x, and a clamp would hide its alignment.
            if self._modes[axis] is AddressMode.CLAMP_TO_NEAREST and (axis or count == 1):
                coordinate = apply("clamp", coordinate, 0, size - 1)
            if not _is(size == 1, True):
                offset += coordinate.cast(stride.dtype) * stride
        storage = self._tensor.storage
        run = math.gcd(_multiple(offset), count) * storage.dtype.size
        alignment = math.gcd(run, self._tensor.alignment, VECTOR_BYTES)
        return Transfer(self._storing, self._tile, storage, offset.node, count, alignment)

    def _refuse_unchecked_overrun(self, origin: Sequence[Tile], steps: Sequence[int]) -> None:
        height, width = self._tile.shape
        for axis, name in enumerate(("x", "y", "z", "batch")):
            if self._modes[axis] is not AddressMode.NONE:
                continue
            before, after = sorted((0, (height - 1) * steps[axis]))
            after += width - 1 if axis == 0 else 0
            start, size = origin[axis], self._axes[axis].size
            if _is((start + before < 0) | (start + after >= size), True):
                raise InputError(
                    f"A {self._tile.shape} tile always extends outside {self._tensor.name} "
                    f"along {name}, where the address mode is none."
                )


def _counter(name: str, count: int) -> Tile:
    bounds = Bounds(0, count - 1)
    return Tile(Variable(name, ElementType.INT32, bounds=bounds)) if count > 1 else as_tile(0)


def _each(counter: Tile, body: list[Statement]) -> list[Statement]:
    if not (isinstance(variable := counter.node, Variable) and variable.bounds):
        return body
    start, stop = as_tile(0).node, as_tile(variable.bounds.high + 1).node
    return [For(variable, start, stop, 1, tuple(body), unrolled=True)]


def _when(
    condition: Tile, then: list[Statement], otherwise: Sequence[Statement] = ()
) -> list[Statement]:
    return then if _is(condition, True) else [If(condition.node, tuple(then), tuple(otherwise))]


def _is(condition: Tile, truth: bool) -> bool:
    return condition.node == Literal(truth, ElementType.BOOL)


def _multiple(number: Tile) -> int:
    assert number.node.bounds
    return number.node.bounds.multiple
