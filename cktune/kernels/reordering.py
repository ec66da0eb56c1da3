"""Running a channels-last kernel on channels-first tensors, by way of copies in the workspace."""

import math
from collections.abc import Callable

from cktune.model.matrix import Tensor
from cktune.model.plan import (
    FULL_ALIGNMENT,
    Alignments,
    Launch,
    LaunchPlan,
    Pointer,
    Slot,
    ceil_div,
    int64,
    round_up,
    uint32,
)
from cktune.ops.conv.problem import ConvProblem

_SECTOR_BYTES, _BLOCKS_PER_UNIT = 32, 16


def reordered(
    plan_for: Callable[[ConvProblem, Alignments], LaunchPlan],
    problem: ConvProblem,
    alignments: Alignments,
    threads: int,
) -> LaunchPlan:
    """A tensor of one channel, or of one pixel, is the same either way and is used where it is."""
    slots = (Slot.A, Slot.B, Slot.C, *range(Slot.WORKSPACE + 1, 32))
    shapes = {
        slot: (shape[0], shape[1], math.prod(shape[2:]))
        for slot, tensor in zip(slots, (*problem.operands, *problem.d_tensors), strict=False)
        if isinstance(tensor, Tensor)
        and len(shape := tensor.forms[0][0]) == len(problem.input) + 2
        and min(shape[1], math.prod(shape[2:])) > 1
    }
    aligned = (FULL_ALIGNMENT if slot in shapes else x for slot, x in enumerate(alignments))
    inner = plan_for(problem.with_channels_last(), tuple(aligned))
    end, places = inner.workspace_bytes, {}
    before: list[Launch] = []
    after: list[Launch] = []
    for slot, (count, channels, pixels) in shapes.items():
        size, start = count * channels * pixels * problem.dtype.size, round_up(end, FULL_ALIGNMENT)
        places[slot], end = (int(Slot.WORKSPACE), start), start + size
        ends = Pointer(slot, size), Pointer(Slot.WORKSPACE, size, start)
        rows, columns = (pixels, channels) if slot is Slot.C else (channels, pixels)
        items = count * columns * ceil_div(rows * problem.dtype.size, _SECTOR_BYTES)
        arguments = (*(ends[::-1] if slot is Slot.C else ends), int64(count))
        (after if slot is Slot.C else before).append(
            Launch(
                "reorder",
                min(ceil_div(items, threads), 1 << 20),
                threads,
                (*arguments, uint32(rows), uint32(columns)),
                blocks_per_unit=_BLOCKS_PER_UNIT,
            )
        )
    alignment = 1 if {Slot.A, Slot.B, Slot.C} <= shapes.keys() else inner.alignment
    return LaunchPlan((*before, *inner.moved(places).launches, *after), end, alignment)
