"""Finds the loops in llvm-objdump's listing of AMD machine code."""

import re
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

_LINE = re.compile(r"^\t(.+?)\s*// ([0-9A-F]+):", re.MULTILINE)
_FUNCTION = re.compile(r"^[0-9a-f]+ <.+>:$", re.MULTILINE)
_BRANCH = re.compile(r"s_c?branch\w* (\d+)")
_NO_FALL_THROUGH = ("s_branch", "s_endpgm", "s_setpc")


class Loop(NamedTuple):
    body: list[str]
    """Its instructions, in the order in which they run."""
    inner_loops: int


def loops(listing: str) -> list[Loop]:
    return [loop for function in _FUNCTION.split(listing) for loop in _loops_of(function)]


def _loops_of(function: str) -> list[Loop]:
    """The natural loops. A compiler may lay their blocks out in any order, so addresses alone
    would not show them."""
    blocks, successors = _control_flow(_LINE.findall(function))
    order = _reverse_postorder(successors) if blocks else []
    rank = {block: place for place, block in enumerate(order)}
    predecessors = defaultdict(list)
    for block in order:
        for successor in successors[block]:
            predecessors[successor].append(block)
    members: dict[int, set[int]] = {}
    for header in order:
        pending = [block for block in predecessors[header] if rank[block] >= rank[header]]
        while pending:
            inside = members.setdefault(header, {header})
            if (block := pending.pop()) not in inside:
                inside.add(block)
                pending += predecessors[block]
    return [
        Loop(
            [text for block in order if block in inside for text in blocks[block]],
            len(inside & members.keys()) - 1,
        )
        for inside in members.values()
    ]


def _control_flow(
    lines: list[tuple[str, str]],
) -> tuple[dict[int, list[str]], dict[int, list[int]]]:
    """Each basic block's instructions and successors, by the index of its first instruction."""
    index_at = {int(address, 16): index for index, (_, address) in enumerate(lines)}
    targets, starts = {}, {0, len(lines)}
    for index, (text, address) in enumerate(lines):
        if branch := _BRANCH.match(text):
            words = (int(branch[1]) ^ 0x8000) - 0x8000  # Signed, and from the next instruction.
            targets[index] = index_at[int(address, 16) + 4 + 4 * words]
            starts |= {targets[index], index + 1}
        elif text.startswith(_NO_FALL_THROUGH):
            starts.add(index + 1)
    blocks, successors = {}, {}
    for start, stop in pairwise(sorted(starts)):
        blocks[start] = [text for text, _ in lines[start:stop]]
        successors[start] = [targets[stop - 1]] if stop - 1 in targets else []
        if stop < len(lines) and not blocks[start][-1].startswith(_NO_FALL_THROUGH):
            successors[start].append(stop)
    return blocks, successors


def _reverse_postorder(successors: dict[int, list[int]]) -> list[int]:
    finished, seen, stack = [], {0}, [0]
    while stack:
        if unseen := [block for block in successors[stack[-1]] if block not in seen]:
            seen.add(unseen[0])
            stack.append(unseen[0])
        else:
            finished.append(stack.pop())
    return finished[::-1]
