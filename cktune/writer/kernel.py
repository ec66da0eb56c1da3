"""A finished kernel: its arguments, its code in each language, and how it is launched."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from cktune.errors import InputError
from cktune.model.arch import architecture
from cktune.model.plan import Launch, LaunchPlan, ceil_div
from cktune.model.source import Source
from cktune.writer import languages
from cktune.writer.arguments import Argument, StorageArgument
from cktune.writer.draft import Draft
from cktune.writer.folding import fold, value_of
from cktune.writer.ir import (
    SCALAR,
    Bounds,
    Declare,
    ElementType,
    Literal,
    Node,
    Storage,
    Transfer,
    Variable,
    variables,
    walk,
)
from cktune.writer.languages import Language, Program
from cktune.writer.tensors import LARGEST_DYNAMIC_SIZE, positive
from cktune.writer.tiles import Tile

MOST_ITEMS = (1 << 31) - (1 << 16)
"""Work item indices are 32-bit, including those of the idle items in the last block."""

Shapes = Sequence[Sequence[int]]
"""The shape of each tensor, in order of id."""


class Geometry(NamedTuple):
    """Blocks lie along one dimension. The code derives the global ids from an item's number."""

    blocks: int
    threads: int
    """The work items of a block, which host code runs one after another."""
    grid: tuple[int, ...]


class WrittenKernel:
    def __init__(self, draft: Draft) -> None:
        self.name = f"{draft.name}_kernel"
        self._threads, self._components = draft.threads, dict(draft.components)
        self._grid = draft.grid or (Literal(1, ElementType.INT32),) * 3
        body = tuple(draft.open_blocks[0].statements)
        sides = [Tile(_narrowed(side)) for side in self._grid]
        items = reduce(operator.mul, sides).node
        body = (*_global_ids(draft.ids, sides, variables(body)), *body)
        used = [self._components[v] for v in variables((items, body)) if v in self._components]
        transfers = [part for part in walk(body) if isinstance(part, Transfer)]
        self.tensors = tuple(
            _storage_argument(storage, [t for t in transfers if t.storage is storage])
            for storage in sorted(draft.storages, key=lambda storage: storage.id)
        )
        arguments: list[Argument] = [*self.tensors, *used]
        arguments.sort(key=lambda argument: argument.id)
        self._program = Program(self.name, tuple(arguments), self._threads, items, body)

    def arguments(self) -> tuple[Argument, ...]:
        """Tensors by id: each one's storage, then its components in order of first use."""
        return self._program.arguments

    @property
    def is_dynamic(self) -> bool:
        return not all(tensor.fixed_shape for tensor in self.tensors)

    def code(self, language: str) -> str:
        """A complete source file, which needs no header. It begins with how to call it."""
        return languages.translation_unit(self._program, Language.of(language))

    def geometry(self, language: str, shapes: Shapes | None = None) -> Geometry:
        """`shapes` are needed only where a tensor is dynamic."""
        by_id = self._shapes_by_id(shapes)
        values = {v: c.value(by_id[c.id]) for v, c in self._components.items()}
        grid = tuple(positive(value_of(side, values), "A grid's size") for side in self._grid)
        check_item_count(grid)
        threads = Language.of(language).items_per_block(self._threads)
        return Geometry(ceil_div(math.prod(grid), threads), threads, grid)

    def source(self, target: str) -> Source:
        """For cktune's compilers. The target is an architecture, or `emu:ARCH`."""
        text = languages.runnable(self._program, language_for(target), target.startswith("emu:"))
        return Source(text, target)

    def plan(self, target: str, shapes: Shapes | None = None) -> LaunchPlan:
        """It runs with one address for each tensor, in order of id."""
        language, by_id = language_for(target), self._shapes_by_id(shapes)
        blocks, threads, _ = self.geometry(language, shapes)
        slots = list(by_id)
        arguments = tuple(a.for_launch(slots.index(a.id), by_id[a.id]) for a in self.arguments())
        launch = Launch(self.name, blocks, 1 if language is Language.CPP else threads, arguments)
        return LaunchPlan((launch,), alignment=max((t.alignment for t in self.tensors), default=1))

    def _shapes_by_id(self, shapes: Shapes | None) -> dict[int, tuple[int, ...]]:
        if shapes is None and self.is_dynamic:
            raise InputError(f"{self.name} has dynamic tensors, so it needs their shapes.")
        given = [tensor.shape for tensor in self.tensors] if shapes is None else shapes
        if len(given) != len(self.tensors):
            raise InputError(f"{self.name} takes {len(self.tensors)} tensors, not {len(given)}.")
        named: dict[str, int] = {}
        return {t.id: _checked(t, s, named) for t, s in zip(self.tensors, given, strict=True)}


def language_for(target: str) -> Language:
    backend = architecture(target.removeprefix("emu:")).backend
    return Language.CPP if backend == "cpu" else Language(backend.value)


def check_item_count(grid: Sequence[int]) -> None:
    if math.prod(grid) > MOST_ITEMS:
        raise InputError(f"A grid may have up to {MOST_ITEMS:,} work items. Use larger tiles.")


def _checked(
    tensor: StorageArgument, shape: Sequence[object], named: dict[str, int]
) -> tuple[int, ...]:
    """The first tensor with a named size sets it for the rest."""
    sizes = tuple(positive(size, f"A size of {tensor.tensor}") for size in shape)
    for own, size in zip(tensor.shape, sizes, strict=False):
        if isinstance(own, str) and named.setdefault(own, size) > LARGEST_DYNAMIC_SIZE:
            raise InputError(
                f"A dynamic size may be up to {LARGEST_DYNAMIC_SIZE:,}, and {own} is {size:,}. "
                "Write the kernel for a fixed shape."
            )
    wanted = tuple(named.get(own, own) if isinstance(own, str) else own for own in tensor.shape)
    if sizes != wanted:
        raise InputError(f"{tensor.tensor} has shape {sizes}, not {wanted}.")
    return sizes


def _narrowed(side: Node) -> Node:
    """64-bit division is very slow on a GPU, and a launch checks that the grid fits 32 bits."""
    if side.dtype is ElementType.INT32:
        return side
    return fold(None, [side], ElementType.INT32, SCALAR)


def _global_ids(ids: Sequence[Node], sides: Sequence[Tile], used: list[Variable]) -> list[Declare]:
    rest = Tile(Variable(languages.ITEM, ElementType.INT32, bounds=Bounds(0, MOST_ITEMS)))
    declarations = []
    for axis, global_id in enumerate(ids):
        if isinstance(global_id, Variable) and global_id in used:
            is_last = not variables(tuple(ids[axis + 1 :]))
            declarations.append(Declare(global_id, (rest if is_last else rest % sides[axis]).node))
        rest //= sides[axis]
    return declarations


def _storage_argument(storage: Storage, transfers: Sequence[Transfer]) -> StorageArgument:
    alignment = max((transfer.alignment for transfer in transfers), default=storage.dtype.size)
    written = any(transfer.storing for transfer in transfers)
    return StorageArgument(
        storage.pointer, storage.id, storage.dtype, storage.shape, alignment, written
    )
