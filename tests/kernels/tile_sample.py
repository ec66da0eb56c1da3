"""Tile-family keys in which every choice, and every instruction of the chip, appears."""

from functools import cache

from cktune.kernels.families import space_for
from cktune.kernels.sampling import covering_sample, instruction_tiles
from cktune.kernels.tile.geometry import Geometry

AMD_ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]


def all_warps(arch):
    return instruction_tiles(space_for(arch, "mem"))


@cache
def tile_sample(arch):
    """Kernels that need half of their registers or less: nearer the limit a compiler may spill."""
    count = max(10, len(all_warps(arch)) + 3)
    return covering_sample(
        space_for(arch, "mem"), count, lambda key: Geometry(key).register_load() <= 0.5
    )
