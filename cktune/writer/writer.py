"""The writer that components call. Each call checks its operands and adds to one kernel."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cktune.errors import InputError
from cktune.writer import access
from cktune.writer.draft import Draft, checked_name
from cktune.writer.folding import value_of
from cktune.writer.ir import (
    SCALAR,
    Assign,
    Bounds,
    Comment,
    Declare,
    ElementType,
    For,
    If,
    Literal,
    Node,
    Storage,
    TileShape,
    Variable,
    variables,
)
from cktune.writer.kernel import MOST_ITEMS, WrittenKernel, check_item_count
from cktune.writer.tensors import (
    AddressMode,
    Held,
    RealTensor,
    Sampler,
    SamplerFormat,
    Tensor,
    TensorLayout,
    positive,
    tile_shape,
)
from cktune.writer.tiles import Tile, Value, as_index, as_tile, broadcast, common_type

_WIDEST_WAVE, _MOST_THREADS = 64, 1024
_MOST_BYTES = 1 << 48


class Writer:
    """Writes the code of one work item. `threads` of them make a block."""

    def __init__(self, name: str, threads: int = 256) -> None:
        if positive(threads, "threads") % _WIDEST_WAVE or threads > _MOST_THREADS:
            raise InputError(
                f"threads must be a multiple of {_WIDEST_WAVE} up to {_MOST_THREADS}, "
                f"not {threads}."
            )
        self._draft, self._prefix = Draft(checked_name(name), int(threads)), ""

    def scope(self, name: str) -> "Writer":
        """A writer of the same kernel, for one component. Its names start with the scope's."""
        scoped = copy.copy(self)
        scoped._prefix = f"{self._name(name)}_"
        self._draft.emit(Comment(self._name(name)))
        return scoped

    def kernel(self) -> WrittenKernel:
        if len(self._draft.open_blocks) > 1:
            raise InputError("The kernel is not finished: an if_ or a for_ is still open.")
        return WrittenKernel(self._draft)

    def tensor(
        self,
        name: str,
        dtype: object,
        shape: Sequence[int | str],
        *,
        layout: str | None = None,
        id: int | None = None,
        alignment: int = access.VECTOR_BYTES,
    ) -> Tensor:
        """An argument of the kernel. A named size is given at launch, and tensors may share it."""
        element, taken = ElementType.of(dtype), [storage.id for storage in self._draft.storages]
        if element in (ElementType.BOOL, ElementType.INT64):
            raise InputError(f"A tile may be {element}, but a tensor may not.")
        if not (isinstance(shape, tuple | list) and 1 <= len(shape) <= 5):
            raise InputError(f"{name}'s shape must be one to five sizes, not {shape!r}.")
        sizes = tuple(
            checked_name(s) if isinstance(s, str) else positive(s, f"A size of {name}")
            for s in shape
        )
        if math.prod(s for s in sizes if isinstance(s, int)) * element.size > _MOST_BYTES:
            raise InputError(f"{name} is larger than any memory.")
        order = TensorLayout.of(layout or ("ndhwc" if len(sizes) == 5 else "nhwc"))
        if len(sizes) > len(order):
            raise InputError(f"{name} has {len(sizes)} axes, and {order} only {len(order)}.")
        id = max(taken, default=-1) + 1 if id is None else id
        if not isinstance(id, int) or id < 0 or id in taken:
            raise InputError(f"{name}'s id must be an unused integer from 0 up, not {id!r}.")
        if positive(alignment, "alignment").bit_count() > 1 or alignment < element.size:
            raise InputError(f"{name}'s alignment must be a power of two from {element.size} up.")
        storage = Storage(self._draft.tensor_name(self._name(name)), id, element, sizes)
        self._draft.storages.append(storage)
        return RealTensor(self._draft, storage, order, alignment)

    def virtual(self, name: str) -> Tensor:
        """A tensor that passes a tile from one component to the next, and is not an argument."""
        return Tensor(self._draft, self._name(name))

    def grid(self, x: Tile | int, y: Tile | int = 1, z: Tile | int = 1) -> None:
        """How many work items lie along each axis. Components that set it must agree."""
        draft = self._draft
        sides = [as_index(side, "A grid's size").node for side in (x, y, z)]
        if not set(variables(tuple(sides))) <= set(draft.components):
            raise InputError("A grid's size may depend only on the sizes of this kernel's tensors.")
        check_item_count(
            [positive(value_of(side, {}), "A grid's size") for side in sides if not variables(side)]
        )
        if draft.grid and draft.grid != tuple(sides):
            raise InputError("The kernel already has a different grid.")
        if not draft.grid:
            draft.grid = tuple(sides)
            draft.ids = tuple(_global_id(axis, side) for axis, side in enumerate(sides))
            draft.open_blocks[0].declared.update(variables(draft.ids))

    def global_id(self, axis: int) -> Tile:
        if not self._draft.grid:
            raise InputError("The kernel has no grid yet. Call grid or cover first.")
        if axis not in range(3):
            raise InputError(f"A grid's axes are 0, 1 and 2, not {axis!r}.")
        return Tile(self._draft.ids[axis])

    def cover(
        self, tensor: Tensor, height: int, width: int, format: str = SamplerFormat.C_WH_1
    ) -> Sampler:
        """Sets a grid with a work item for each tile of the tensor, and returns its sampler."""
        format, (height, width) = SamplerFormat.of(format), tile_shape(height, width)
        real = self.real(tensor)
        columns, rows, planes, batches = (axis.size for axis in real.sampled_axes(format))
        layers = planes.cast(real.index_type) * batches.cast(real.index_type)
        self.grid((columns + (width - 1)) // width, (rows + (height - 1)) // height, layers)
        x, y = self.global_id(0).cast(columns.dtype), self.global_id(1).cast(rows.dtype)
        layer, depth = self.global_id(2), planes.cast("int32")
        return Sampler(x * width, y * height, layer % depth, layer // depth, width, height, format)

    def tile(self, name: str, value: Value) -> Tile:
        """Computes the value here, once, under a name."""
        node = self._visible(as_tile(value))
        variable = self._declare(name, node.dtype, node.shape, node.bounds)
        self._draft.emit(Declare(variable, node))
        return Tile(variable)

    def constant(self, name: str, rows: Sequence[Sequence[float]], dtype: object) -> Tile:
        try:
            (width,) = {len(row) for row in rows}
        except (TypeError, ValueError):
            raise InputError(f"{name} must be a list of rows, all of one length.") from None
        shape, element = tile_shape(len(rows), width), ElementType.of(dtype)
        written = element if element.limits else ElementType.FP32
        nodes = [as_tile(number, written, name).node for row in rows for number in row]
        literals = tuple(node for node in nodes if isinstance(node, Literal))
        if len(literals) < len(nodes):
            raise InputError(f"{name} must hold only numbers.")
        variable = self._declare(name, written, shape)
        self._draft.emit(Declare(variable, literals))
        return Tile(variable).cast(element)

    def variable(
        self, name: str, dtype: object, shape: tuple[int, int] = SCALAR, value: Value = 0
    ) -> Tile:
        """A tile that `assign` and `load` can change."""
        if not (isinstance(shape, tuple) and len(shape) == 2):
            raise InputError(f"{name}'s shape must be a height and a width, not {shape!r}.")
        element, sides = ElementType.of(dtype), tile_shape(*shape)
        start = self._fitting(value, element, sides, name)
        variable = self._declare(name, element, sides)
        self._draft.emit(Declare(variable), Assign(variable, start))
        return Tile(variable, lambda tile: self.tile("value", tile))

    def assign(self, variable: Tile, value: Value) -> None:
        target = self._assignable(variable)
        self._draft.emit(
            Assign(target, self._fitting(value, target.dtype, target.shape, target.name))
        )

    def load(self, tensor: Tensor, sampler: Sampler, into: Tile | None = None) -> Tile:
        real = self.real(tensor)
        self._check_sampler(sampler)
        if into is not None:
            target = self._assignable(into)
            if (target.dtype, target.shape) != (real.storage.dtype, sampler.shape):
                raise InputError(
                    f"{sampler.shape} of {real.storage.dtype} cannot be loaded into a {into!r}."
                )
            self._draft.emit(*access.load(real, sampler, target, fresh=False))
            return into
        target = self._declare(real.name, real.storage.dtype, sampler.shape, prefixed=False)
        self._draft.emit(Declare(target), *access.load(real, sampler, target, fresh=True))
        self._hold(real, Tile(target), sampler)
        return Tile(target)

    def load_once(self, tensor: Tensor, sampler: Sampler) -> Tile:
        """The tile that the tensor holds for that sampler. It is loaded if there is none."""
        self._check_sampler(sampler)
        if self._own(tensor).has_tile and tensor.sampler.same_as(sampler):
            return tensor.tile
        if tensor.is_virtual:
            raise InputError(f"{tensor.name} is virtual, and holds no tile for that sampler.")
        return self.load(tensor, sampler)

    def store(self, tensor: Tensor, value: Value, sampler: Sampler) -> None:
        """Stores to memory for a real tensor. A virtual one keeps the tile in registers."""
        self._check_sampler(sampler)
        real = None if self._own(tensor).is_virtual else self.real(tensor)
        dtype = real.storage.dtype if real else common_type([value])
        node = self._fitting(value, dtype, sampler.shape, tensor.name)
        held = tensor.held if tensor.has_tile else None
        if not real and held and held.block is not self._draft.open_blocks[-1]:
            raise InputError(
                f"{tensor.name} got its tile outside this block, and the new one would not last. "
                "Use a writer.variable."
            )
        may_change = isinstance(value, Tile) and value.snapshot is not None
        if isinstance(node, Variable) and node.shape == sampler.shape and not may_change:
            tile = node
        else:
            tile = self._declare(tensor.name, dtype, sampler.shape, prefixed=False)
            self._draft.emit(Declare(tile, node))
        self._hold(tensor, Tile(tile), sampler)
        if real:
            self._draft.emit(*access.store(real, sampler, tile))
            if not set(sampler.modes) <= {AddressMode.NONE, AddressMode.SKIP}:
                real.held = None  # Outside the tensor, a load would give other values.

    @contextmanager
    def if_(self, condition: Tile | bool) -> Iterator[None]:
        node = self._fitting(condition, ElementType.BOOL, SCALAR, "a condition")
        with self._draft.block() as block:
            yield
        self._draft.emit(statement := If(node, tuple(block.statements)))
        self._draft.open_blocks[-1].open_if = statement

    @contextmanager
    def else_(self) -> Iterator[None]:
        outer = self._draft.open_blocks[-1]
        last = outer.statements[-1] if outer.statements else None
        if not (isinstance(last, If) and last is outer.open_if):
            raise InputError("else_ must come straight after an if_.")
        with self._draft.block() as block:
            yield
        outer.statements[-1] = dataclasses.replace(last, otherwise=tuple(block.statements))

    @contextmanager
    def for_(self, start: Tile | int, stop: Tile | int, step: int = 1) -> Iterator[Tile]:
        """Gives the counter, which runs as Python's `range` does."""
        dtype, step = common_type([start, stop]), positive(step, "A loop's step")
        first, end = (
            self._visible(as_index(as_tile(limit, dtype, "A loop's limit"), "A loop's limit"))
            for limit in (start, stop)
        )
        assert first.bounds
        assert end.bounds
        low, multiple = first.bounds.low, math.gcd(first.bounds.multiple, step)
        high = max(low, (end.bounds.high - 1) // multiple * multiple)
        with self._draft.block(is_loop=True) as block:
            counter = self._declare("i", dtype, SCALAR, Bounds(low, high, multiple))
            yield Tile(counter)
        self._draft.emit(For(counter, first, end, step, tuple(block.statements)))

    def _name(self, name: str) -> str:
        return self._prefix + checked_name(name)

    def _declare(
        self,
        name: str,
        dtype: ElementType,
        shape: TileShape,
        bounds: Bounds | None = None,
        prefixed: bool = True,
    ) -> Variable:
        unique = self._draft.variable_name(self._name(name) if prefixed else name)
        variable = Variable(unique, dtype, shape, bounds or dtype.limits)
        self._draft.declare(variable)
        return variable

    def _visible(self, tile: Tile) -> Node:
        self._draft.check_visible(tile.node)
        return tile.node

    def _fitting(self, value: Value, dtype: ElementType, shape: TileShape, target: str) -> Node:
        node = self._visible(as_tile(value, dtype, f"The value for {target}"))
        if broadcast(node.shape, shape) != shape:
            raise InputError(f"The value for {target} is {node.shape} where {shape} is needed.")
        return node

    def _assignable(self, tile: Tile) -> Variable:
        if not (isinstance(tile, Tile) and tile.snapshot and isinstance(tile.node, Variable)):
            raise InputError("Only a tile from writer.variable can be changed.")
        self._visible(tile)
        return tile.node

    def _check_sampler(self, sampler: Sampler) -> None:
        if not isinstance(sampler, Sampler):
            raise InputError(f"A Sampler is needed, not {sampler!r}.")
        for coordinate in (sampler.x, sampler.y, sampler.z, sampler.batch):
            self._visible(as_tile(coordinate))

    def _own(self, tensor: Tensor) -> Tensor:
        if not (isinstance(tensor, Tensor) and tensor.draft is self._draft):
            raise InputError(f"{getattr(tensor, 'name', tensor)} is not a tensor of this kernel.")
        return tensor

    def real(self, tensor: Tensor) -> RealTensor:
        if not isinstance(real := self._own(tensor), RealTensor):
            raise InputError(f"{tensor.name} is virtual, so it has no memory and no size.")
        return real

    def _hold(self, tensor: Tensor, tile: Tile, sampler: Sampler) -> None:
        tensor.held = Held(tile, sampler, self._draft.open_blocks[-1])


def _global_id(axis: int, side: Node) -> Node:
    assert side.bounds
    last = min(side.bounds.high, MOST_ITEMS) - 1
    if last <= 0:
        return Literal(0, ElementType.INT32)
    return Variable(f"id{axis}", ElementType.INT32, bounds=Bounds(0, last))
