"""Tile-family keys in which every choice, and every instruction of the chip, appears."""

from functools import cache

from cktune.kernels.families import space_for
from cktune.kernels.sampling import covering_sample, instruction_tiles
from cktune.kernels.tile.geometry import Geometry

AMD_ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]


def all_warps(arch):
    return instruction_tiles(space_for(arch, "mem"))


def plain_space(arch):
    """Without the quantised types, which have tests of their own."""
    space = space_for(arch, "mem")

    def b_types(fields):
        return [dtype for dtype in space.choices("b_dtype", fields) if not dtype.is_four_bit]

    def output_types(fields):
        offered = space.choices("out_dtype", fields)
        return offered[:1] if fields["dtype"] == "int8" else [x for x in offered if not x.is_float8]

    return space._replace(knobs={**space.knobs, "b_dtype": b_types, "out_dtype": output_types})


@cache
def tile_sample(arch):
    """Kernels that need half of their registers or less: nearer the limit a compiler may spill."""
    count = max(10, len(all_warps(arch)) + 3)
    return covering_sample(
        plain_space(arch),
        count,
        lambda key: Geometry(key).register_load() <= 0.5,
    )
