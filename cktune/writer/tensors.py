"""Tensors as components see them, and the samplers that place a tile in one."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import reduce
from typing import NamedTuple

from cktune.errors import InputError
from cktune.model.types import Choice
from cktune.writer.arguments import ComponentArgument
from cktune.writer.draft import Block, Draft
from cktune.writer.ir import Bounds, ElementType, Storage, TileShape, Variable
from cktune.writer.tiles import Tile, as_index, as_tile

LARGEST_DYNAMIC_SIZE = 1 << 30
"""It leaves room in an int32 for the part of a tile that hangs over the edge."""
_LARGEST_TILE = 1024


class AddressMode(Choice):
    """What a load gives outside the tensor. A store writes nothing there, unless it is NONE."""

    NONE = "none"
    SKIP = "skip"
    CLAMP_TO_BORDER = "clamp_to_border"
    CLAMP_TO_NEAREST = "clamp_to_nearest"


class SamplerFormat(Choice):
    C_W_H = "c_w_h"
    C_WH_1 = "c_wh_1"


class TensorLayout(Choice):
    """The axes, outermost first. A tensor with fewer axes omits the leading ones."""

    NHWC = "nhwc"
    NDHWC = "ndhwc"
    NCHW = "nchw"
    NCDHW = "ncdhw"


_FOLDED = {SamplerFormat.C_W_H: ("c", "w", "dh", "n"), SamplerFormat.C_WH_1: ("c", "dhw", "", "n")}
"""The tensor's axes along x, y, z and batch."""


@dataclass(frozen=True, eq=False)
class Sampler:
    """A tile's first element, its size, and what happens at each edge of the tensor."""

    x: Tile | int = 0
    y: Tile | int = 0
    z: Tile | int = 0
    batch: Tile | int = 0
    width: int = 1
    height: int = 1
    format: SamplerFormat = SamplerFormat.C_W_H
    mode_x: AddressMode = AddressMode.SKIP
    mode_y: AddressMode = AddressMode.SKIP
    mode_z: AddressMode = AddressMode.SKIP
    mode_batch: AddressMode = AddressMode.SKIP
    row_step: tuple[int, int] = (0, 1)
    """How far each row of the tile lies from the last, along x and y."""

    def __post_init__(self) -> None:
        checked: dict[str, object] = {"format": SamplerFormat.of(self.format)}
        for axis in ("x", "y", "z", "batch"):
            checked[axis] = as_index(getattr(self, axis), f"A sampler's {axis}")
            checked[f"mode_{axis}"] = AddressMode.of(getattr(self, f"mode_{axis}"))
        step = self.row_step
        if not (isinstance(step, tuple) and list(map(type, step)) == [int, int]):
            raise InputError(f"A sampler's row_step is two integers, not {step!r}.")
        checked["height"], checked["width"] = tile_shape(self.height, self.width)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def shape(self) -> TileShape:
        return TileShape(self.height, self.width)

    @property
    def modes(self) -> tuple[AddressMode, ...]:
        return self.mode_x, self.mode_y, self.mode_z, self.mode_batch

    def same_as(self, other: "Sampler") -> bool:
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return all(a.node == b.node if isinstance(a, Tile) else a == b for a, b in pairs)


class Axis(NamedTuple):
    size: Tile
    stride: Tile
    """In elements."""


class Held(NamedTuple):
    tile: Tile
    sampler: Sampler
    block: Block


class Tensor:
    """A component's argument. A real one is in memory, and a virtual one only in registers."""

    def __init__(self, draft: Draft, name: str) -> None:
        self.draft, self.name = draft, name
        self.held: Held | None = None

    @property
    def has_tile(self) -> bool:
        """Whether an earlier load or store left a tile that is still valid here."""
        return self.held is not None and self.held.block in self.draft.open_blocks

    @property
    def tile(self) -> Tile:
        return self._holding().tile

    @property
    def sampler(self) -> Sampler:
        return self._holding().sampler

    @property
    def is_virtual(self) -> bool:
        return not isinstance(self, RealTensor)

    def size(self, axis: int) -> Tile:
        raise InputError(f"{self.name} is virtual, so it has no size.")

    def _holding(self) -> Held:
        if not (self.held and self.has_tile):
            raise InputError(f"{self.name} holds no tile here. Load it or store to it first.")
        return self.held


class RealTensor(Tensor):
    def __init__(
        self, draft: Draft, storage: Storage, layout: TensorLayout, alignment: int
    ) -> None:
        super().__init__(draft, storage.name)
        self.storage, self.alignment, self._layout = storage, alignment, layout
        self.view_as(storage.shape)

    def view_as(self, shape: Sequence[int | str]) -> None:
        """Sets the axes that samplers see. A fixed tensor may take any shape of its length."""
        self._axes: list[Axis] = []
        named, inner, is_fixed = self.draft.named_sizes, 1, True
        for axis, size in reversed(list(enumerate(shape))):
            stride = as_tile(inner) if is_fixed else self._component("stride", axis, inner)
            if isinstance(size, int):
                extent, inner = as_tile(size), inner * size
            else:
                if size not in named:
                    named[size] = self._component("size", axis, 1).node
                extent, is_fixed = Tile(named[size]), False
            self._axes.insert(0, Axis(extent, stride))

    @property
    def has_tile(self) -> bool:
        """A tile from before a loop is invalid inside it: an earlier iteration may have stored."""
        blocks = self.draft.open_blocks
        return (
            self.held is not None
            and self.held.block in blocks
            and not any(block.is_loop for block in blocks[blocks.index(self.held.block) + 1 :])
        )

    @property
    def index_type(self) -> ElementType:
        """The type of an offset into it."""
        return _index_type(self._axes)

    def size(self, axis: int) -> Tile:
        """The length of an axis, numbered as in NumPy."""
        if axis not in range(-len(self._axes), len(self._axes)):
            raise InputError(f"{self.name} has {len(self._axes)} axes, so none is {axis!r}.")
        return self._axes[axis].size

    def sampled_axes(self, sampler_format: SamplerFormat) -> list[Axis]:
        """Along x, y, z and batch. A size has the type that coordinates along it need."""
        named = dict(zip(self._layout[-len(self._axes) :], self._axes, strict=True))
        sampled = []
        for letters in _FOLDED[sampler_format]:
            axes = [named[letter] for letter in letters if letter in named]
            one, stride = as_tile(1, _index_type(axes)), axes[-1].stride if axes else as_tile(1)
            size = reduce(operator.mul, (axis.size.cast(one.dtype) for axis in axes), one)
            sampled.append(Axis(size, stride.cast(self.index_type)))
        return sampled

    def _component(self, kind: str, axis: int, multiple: int) -> Tile:
        dtype = ElementType.INT32 if kind == "size" else ElementType.INT64
        bounds = Bounds(multiple, LARGEST_DYNAMIC_SIZE if kind == "size" else 1 << 62, multiple)
        variable = Variable(f"{self.name}_{kind}{axis}", dtype, bounds=bounds)
        argument = ComponentArgument(variable.name, kind, self.storage.id, dtype, axis)
        self.draft.add_component(variable, argument)
        return Tile(variable)


def _index_type(axes: Sequence[Axis]) -> ElementType:
    """64-bit arithmetic takes a GPU several instructions, so it is used only where needed."""
    most = math.prod(bounds.high for axis in axes if (bounds := axis.size.node.bounds))
    return ElementType.INT32 if most <= LARGEST_DYNAMIC_SIZE else ElementType.INT64


def positive(value: object, role: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 1:
        raise InputError(f"{role} must be a whole number from 1 up, not {value!r}.")
    return operator.index(value)


def tile_shape(height: int, width: int) -> TileShape:
    shape = TileShape(positive(height, "A tile's height"), positive(width, "A tile's width"))
    if shape.height * shape.width > _LARGEST_TILE:
        raise InputError(f"A tile may have up to {_LARGEST_TILE} elements, not {shape}.")
    return shape
