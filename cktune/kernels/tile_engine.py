"""The JSON configurations of CK's tile_engine and dispatcher, as a pattern.

Their "warp" is this project's wave, and their "warp tile" its warp.
"""

import itertools
import math
import warnings
from typing import Any

from cktune.errors import InputError
from cktune.kernels.patterns import Among, Pattern, read_alternatives

_SHAPES = {"tile": "tile", "wave": "warp", "warp": "warp_tile"}
_TRAITS = ("pipeline", "scheduler", "epilogue", "pad_m", "pad_n", "pad_k", "persistent")
_TYPES = {"a": "dtype", "b": "b_dtype", "c": "out_dtype", "acc": "acc_dtype"}
_SECTIONS = {"tile_config", "trait_config", "datatype", "layout", "gpu_targets", "kernel_set_name"}
_MOST_SHAPES = 4096


def read_pattern(config: dict[str, Any], origin: object) -> Pattern:
    tiles, traits = dict(config["tile_config"]), dict(config["trait_config"])
    stated: dict[str, Any] = {
        name: _leaf(name, traits.pop(name)) for name in _TRAITS if name in traits
    }
    types = config.get("datatype", {})
    stated |= (
        {_TYPES[name]: value for name, value in types.items()}
        if isinstance(types, dict)
        else {"dtype": types}
    )
    stated |= {"layout": config["layout"]} if "layout" in config else {}
    for name, prefix in _SHAPES.items():
        sides = [_leaf(f"{prefix}_{axis}", tiles.pop(f"{prefix}_{axis}")) for axis in "mnk"]
        if math.prod(map(len, sides)) > _MOST_SHAPES:
            raise InputError(f"{prefix}_m, _n and _k make over {_MOST_SHAPES} shapes. List fewer.")
        stated[name] = list(itertools.product(*sides))
    if unused := [
        name for name in [*tiles, *traits, *config] if name not in _SECTIONS and name[:1] != "_"
    ]:
        warnings.warn(f"{origin}: ignoring {', '.join(unused)}.", stacklevel=1)
    pattern = {name: read_alternatives(name, value) for name, value in stated.items()}
    # Most of a product of instruction sides is no instruction, so it only narrows the real ones.
    return pattern | {"warp": (Among(pattern["warp"]),)} if len(pattern["warp"]) > 1 else pattern


def _leaf(name: str, leaf: Any) -> list[Any]:
    """A bare list, {"values": [...]}, or a range whose "max" is included."""
    if isinstance(leaf, dict) and "values" not in leaf:
        values = range(leaf["min"], leaf["max"] + 1, leaf.get("step", 1))
        if len(values) > _MOST_SHAPES:
            raise InputError(f"{name} has over {_MOST_SHAPES} values. Use a larger step.")
        return [value for value in values if value not in leaf.get("exclude", ())]
    listed = leaf["values"] if isinstance(leaf, dict) else leaf
    return listed if isinstance(listed, list) else [listed]
