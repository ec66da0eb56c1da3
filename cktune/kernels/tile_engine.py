"""The JSON configurations of CK's tile_engine and dispatcher, as a pattern.

Their "warp" is this project's wave, and their "warp tile" its warp.
"""

import itertools
import math
import warnings
from collections.abc import Collection
from typing import Any

from cktune.errors import InputError, unknown_name
from cktune.kernels.key import key_fields
from cktune.kernels.patterns import Pattern, RestrictedWildcard, read_alternatives
from cktune.model.arch import Backend, architectures

_SHAPES = {"tile": "tile", "wave": "warp", "warp": "warp_tile"}
_TRAITS = ("pipeline", "scheduler", "epilogue", "pad_m", "pad_n", "pad_k", "persistent")
_TYPES = {"a": "dtype", "b": "b_dtype", "c": "out_dtype", "acc": "acc_dtype"}
_SECTIONS = {"tile_config", "trait_config", "datatype", "layout", "gpu_targets", "kernel_set_name"}
_LEAF_KEYS = ("values", "min", "max", "step", "exclude")
_MOST_SHAPES = 4096


def read_pattern(config: dict[str, Any], origin: object) -> Pattern:
    tiles, traits = dict(config["tile_config"]), dict(config["trait_config"])
    stated: dict[str, Any] = {
        name: _leaf(name, traits.pop(name)) for name in _TRAITS if name in traits
    }
    if "pipeline" in stated:
        stated["pipeline"] = _known("pipeline", stated["pipeline"], key_fields().records, origin)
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
    return (
        pattern | {"warp": (RestrictedWildcard(pattern["warp"]),)}
        if len(pattern["warp"]) > 1
        else pattern
    )


def read_targets(config: dict[str, Any], origin: object) -> list[str]:
    if "gpu_targets" not in config:
        return [Backend.HIP, Backend.CUDA]
    return _known(
        "gpu_targets", _leaf("gpu_targets", config["gpu_targets"]), architectures(), origin
    )


def _known(name: str, values: list[Any], ours: Collection[str], origin: object) -> list[Any]:
    """CK has pipelines and targets that cktune lacks. They are refused only when alone."""
    kept = [value for value in values if str(value).lower() in ours]
    if kept and (lacking := [str(value) for value in values if value not in kept]):
        warnings.warn(f"{origin}: cktune has no {name} {', '.join(lacking)}.", stacklevel=1)
    return kept or values


def _leaf(name: str, leaf: Any) -> list[Any]:
    """A bare list, {"values": [...]}, or a range whose "max" is included."""
    if not isinstance(leaf, dict):
        return leaf if isinstance(leaf, list) else [leaf]
    for key in leaf.keys() - _LEAF_KEYS:
        raise unknown_name(f"key of {name}", key, _LEAF_KEYS)
    values = _leaf(name, leaf["values"]) if "values" in leaf else _range(name, leaf)
    return [value for value in values if value not in leaf.get("exclude", ())]


def _range(name: str, leaf: dict[str, Any]) -> range:
    low, high, step = leaf.get("min"), leaf.get("max"), leaf.get("step", 1)
    if not (type(low) is int and type(high) is int and type(step) is int and step > 0):
        raise InputError(f"{name} needs values, or whole numbers for min, max and step.")
    if (high - low) // step >= _MOST_SHAPES:
        raise InputError(f"{name} has over {_MOST_SHAPES} values. Use a larger step.")
    return range(low, high + 1, step)
