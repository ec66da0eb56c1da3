"""A model of CDNA's LDS banks, and the swizzle that it chooses for an operand's tile.

LDS serves a wave's access in phases, each a fixed set of lanes. Lanes of one phase conflict when
they need different words of one bank. The phases are those of Composable Kernel's guide to bank
conflicts for 32 banks, and those that HipKittens measured for 64.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

_LANES, _WORD_BYTES, _CHUNK_BYTES = 64, 4, 16
_WRITE_BANKS = 32
_LINE_BITS = 7  # Of a line's number, those that a swizzle may use.

# The first phase of ds_read_b128, by the number of banks. XORing its lanes with any one number
# gives another phase.
_WIDE_READ_PHASE = {
    32: (*range(4), *range(20, 24)),
    64: (*range(4), *range(12, 16), *range(20, 28)),
}

Swizzle = tuple[int, ...]
"""For each bit of a line's number, what it XORs into the numbers of the line's 16-byte chunks."""


class TileAccess(NamedTuple):
    """How a wave uses one operand's tile, whose lines are A's rows or B's columns."""

    banks: int
    line_bytes: int
    warp_side: int
    fragment_bytes: int
    """What each lane reads of its line for one warp tile."""
    write_stride: int
    """How many lines apart neighbouring lanes write a transposed operand. Otherwise 0."""


def offset(access: TileAccess, swizzle: Swizzle, line: int, byte: int) -> int:
    """As SwizzledTile::offset in native/tile/shared_tile.h."""
    for bit, mask in enumerate(swizzle):
        if line >> bit & 1:
            byte ^= mask * _CHUNK_BYTES
    return line * access.line_bytes + byte


def read_conflicts(access: TileAccess, swizzle: Swizzle) -> int:
    """How many ways a fragment's read conflicts. 1 is free of conflicts.

    Addresses are linear in the lane's bits, so every phase of every read conflicts like the first.
    """
    width = min(access.fragment_bytes, _CHUNK_BYTES)
    lanes: Sequence[int] = range(min(_LANES // 2, access.banks * _WORD_BYTES // width))
    if width == _CHUNK_BYTES:
        lanes = _WIDE_READ_PHASE[access.banks]
    places = [divmod(lane, access.warp_side) for lane in lanes]
    starts = [
        offset(access, swizzle, line, share * access.fragment_bytes) for share, line in places
    ]
    return _ways(starts, access.banks)


def _write_conflicts(access: TileAccess, swizzle: Swizzle) -> int:
    """Of eight neighbouring lanes. Those of an operand that is not transposed never conflict."""
    starts = [offset(access, swizzle, lane * access.write_stride, 0) for lane in range(8)]
    return _ways(starts, _WRITE_BANKS)


def _ways(starts: Sequence[int], banks: int) -> int:
    """Accesses are aligned to their common width, so their first words decide."""
    return max(Counter(start // _WORD_BYTES % banks for start in set(starts)).values())


@cache
def best_swizzle(access: TileAccess) -> Swizzle:
    """Starts from the usual swizzle, which XORs chunks with the number of their row of banks, and
    changes one mask at a time while that removes conflicts: of reads first, then of writes."""
    row_bytes = access.banks * _WORD_BYTES
    chunks = min(access.line_bytes, row_bytes) // _CHUNK_BYTES
    lines_in_row = max(1, row_bytes // access.line_bytes)
    best = tuple((1 << bit) // lines_in_row % chunks for bit in range(_LINE_BITS))

    def conflicts(swizzle: Swizzle) -> tuple[int, int]:
        return read_conflicts(access, swizzle), _write_conflicts(access, swizzle)

    while conflicts(best) != (1, 1):
        neighbours = [
            (*best[:bit], mask, *best[bit + 1 :])
            for bit in range(_LINE_BITS)
            for mask in range(chunks)
        ]
        better = min(neighbours, key=conflicts)
        if conflicts(better) >= conflicts(best):
            break
        best = better
    return best


def packed(swizzle: Swizzle) -> int:
    """Four bits for each mask, as the kernel takes them."""
    return sum(mask << 4 * bit for bit, mask in enumerate(swizzle))
