"""The launches around a GPU family's products: sorting rows into tiles, and the final sum.

An expert layer's source includes experts/sort.h and experts/sum.h, and a grouped GEMM's
experts/offsets.h, outside any namespace. Its plan is then

    workspace = WorkspaceLayout()
    sort = sort_slots(problem, arch, workspace, tile_height)
    gated = workspace.add(...)
    terms = workspace.add(...)
    launches = *sort.launches, first_product, second_product, sum_terms(problem, arch, sort, terms)

Where the architecture has dependent launches, these kernels release the next one as they start.
"""

from typing import NamedTuple

from cktune.model.arch import Architecture, Backend
from cktune.model.plan import (
    FULL_ALIGNMENT,
    Group,
    Launch,
    Pointer,
    Scalar,
    Slot,
    ceil_div,
    int32,
    int64,
    round_up,
)
from cktune.ops.grouped.problem import GroupedProblem
from cktune.ops.moe.problem import MoeProblem

TERM_ALIGNMENT = 8
"""A row of terms is padded to a multiple of this many elements."""

# As in native/experts/.
_SORT_THREADS, _SORT_WORDS, _SCAN_WORDS = 512, 12 << 10, 64
_SUM_THREADS = 128
_ROW_TILE_BYTES = 16
_SELF_COUNTED_SLOTS = 8192
"""Up to here every block counts all the slots, which costs less than another launch."""
_MOST_SORT_BLOCKS = 64
"""Each reads all the others' counts."""


class WorkspaceLayout:
    """Hands out the parts of a plan's workspace, each aligned as an allocation is."""

    def __init__(self) -> None:
        self.size = 0

    def add(self, size: int) -> Pointer:
        part = Pointer(Slot.WORKSPACE, size, self.size)
        self.size += round_up(size, FULL_ALIGNMENT)
        return part


class RowTiles(NamedTuple):
    """Where a RowTiles of native/experts/row_tiles.h lies."""

    starts: Pointer
    first_tiles: Pointer
    tiles: Pointer
    experts: int
    height: int
    capacity: int
    """The most tiles that any routing needs."""

    @classmethod
    def added_to(
        cls, workspace: WorkspaceLayout, rows: int, experts: int, height: int
    ) -> "RowTiles":
        # The worst routing gives one row to each expert that it can, and fills tiles with the rest.
        started = min(rows, experts)
        capacity = started + (rows - started) // height
        starts, first_tiles = workspace.add(4 * (experts + 1)), workspace.add(4 * (experts + 1))
        tiles = workspace.add(_ROW_TILE_BYTES * capacity)
        return cls(starts, first_tiles, tiles, experts, height, capacity)

    @property
    def argument(self) -> Group:
        sizes = map(int32, (self.experts, self.height, self.capacity))
        return Group((self.starts, self.first_tiles, self.tiles, *sizes))


class GroupTiles(NamedTuple):
    launch: Launch
    tiles: RowTiles


class SlotSort(NamedTuple):
    """The sort's launches, and where they leave their results. The lists are of int32."""

    launches: tuple[Launch, ...]
    tiles: RowTiles
    token_of_row: Pointer
    row_of_slot: Pointer


def list_group_tiles(
    problem: GroupedProblem, arch: Architecture, workspace: WorkspaceLayout, tile_height: int
) -> GroupTiles:
    """Tiles over the rows that the offsets divide. Bad offsets are clamped."""
    tiles = RowTiles.added_to(workspace, problem.load, problem.groups, tile_height)
    arguments = problem.operand("offsets").pointer, tiles.argument, int32(problem.load)
    words = _tile_words(problem.groups) + problem.groups
    return GroupTiles(_sorting_launch("list_group_tiles", 1, arguments, words, arch), tiles)


def sort_slots(
    problem: MoeProblem, arch: Architecture, workspace: WorkspaceLayout, tile_height: int
) -> SlotSort:
    slots, experts = problem.slots, problem.experts
    tiles = RowTiles.added_to(workspace, slots, experts, tile_height)
    lists = [workspace.add(4 * slots) for _ in range(2)]

    other_words = _tile_words(experts) + 2 * experts
    mask_words = min(_SORT_THREADS // 32, (_SORT_WORDS - other_words) // experts)
    if slots <= 32:
        mask_words = 1
    # These sizes hold for every number of tokens in a range, so that a bundle can serve it.
    round_length = 32 * mask_words
    if slots <= _MOST_SORT_BLOCKS * round_length:
        length, blocks = round_length, ceil_div(slots, round_length)
    else:
        length = round_length * ceil_div(slots, _MOST_SORT_BLOCKS * round_length)
        blocks = _MOST_SORT_BLOCKS
    ids = problem.operand("topk_ids").pointer
    runs = Group((ids, int32(slots), int32(problem.top_k), int32(length)))

    launches: list[Launch] = []
    counts: Pointer | Scalar = int64(0)
    if slots > _SELF_COUNTED_SLOTS:
        pitch = round_up(experts, 4)
        counts = workspace.add(4 * pitch * blocks)
        counting = runs, counts, int32(experts)
        launches.append(_sorting_launch("count_slots", blocks, counting, pitch, arch))
    arguments = runs, counts, Group(tuple(lists)), tiles.argument, int32(mask_words)
    words = other_words + mask_words * experts
    launches.append(_sorting_launch("sort_slots", blocks, arguments, words, arch))
    return SlotSort(tuple(launches), tiles, *lists)


def term_pitch(problem: MoeProblem) -> int:
    """Elements from one row of the second product's output to the next."""
    return round_up(problem.hidden, TERM_ALIGNMENT)


def sum_terms(problem: MoeProblem, arch: Architecture, sort: SlotSort, terms: Pointer) -> Launch:
    """Adds `terms`, times `topk_weights`, into y.

    They are [slots, `term_pitch`], in the order of the sort's rows, and have y's type. The source
    must define `Summed` as that type.
    """
    weights = problem.operand("topk_weights").pointer
    pointers = terms, sort.row_of_slot, weights, problem.result.pointer
    sizes = int64(term_pitch(problem)), int32(problem.top_k), int32(problem.hidden)
    return Launch(
        "sum_terms",
        problem.tokens * ceil_div(problem.hidden, _SUM_THREADS * TERM_ALIGNMENT),
        _SUM_THREADS,
        (Group((*pointers, *sizes)),),
        dependent=arch.dependent_launch,
    )


def _tile_words(experts: int) -> int:
    """The shared memory of a TileMemory."""
    return _SCAN_WORDS + 3 * experts + 2


def _sorting_launch(
    entry: str,
    blocks: int,
    arguments: tuple[Scalar | Pointer | Group, ...],
    shared_words: int,
    arch: Architecture,
) -> Launch:
    shared_bytes = 0 if arch.backend is Backend.HIP else 4 * shared_words  # AMD's is static.
    return Launch(
        entry, blocks, _SORT_THREADS, arguments, shared_bytes, dependent=arch.dependent_launch
    )
