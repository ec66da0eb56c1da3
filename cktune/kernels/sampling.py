"""A small, fixed sample of a family's kernels in which every choice appears."""

import random
from collections import Counter
from collections.abc import Callable
from typing import Any

from cktune.kernels.families import Space
from cktune.kernels.key import KernelKey, Shape
from cktune.model.types import DataType

_ATTEMPTS = 60
_UNCOUNTED = ("tile", "wave")  # Too many to cover, and they vary by chance anyway.


def covering_sample(
    space: Space, count: int, wanted: Callable[[KernelKey], bool] = bool
) -> list[KernelKey]:
    """Each key is the legal random one whose choices have so far been used least."""
    generator = random.Random(f"{space.family.name} {space.arch}")
    uses: Counter[tuple[str, Any]] = Counter()
    keys: list[KernelKey] = []
    while len(keys) < count:
        drawn = (_draw(space, generator) for _ in range(_ATTEMPTS))
        legal = [
            key for key in drawn if key not in keys and not space.violation(key) and wanted(key)
        ]
        if legal:
            keys.append(
                max(
                    legal,
                    key=lambda key: sum(0.1 ** uses[choice] for choice in choices_of(space, key)),
                )
            )
            uses.update(choices_of(space, keys[-1]))
    return keys


def instruction_tiles(space: Space) -> set[tuple[DataType, Shape]]:
    """Each type with each warp tile that the family offers for its default key."""
    fields: dict[str, Any] = {}
    for name in space.knobs:
        fields[name] = space.choices(name, fields)[0]
    return {
        (dtype, warp)
        for dtype in space.choices("dtype", {})
        for warp in space.choices("warp", fields | {"dtype": dtype})
    }


def choices_of(space: Space, key: KernelKey) -> list[tuple[str, Any]]:
    """An instruction tile counts once for each type, since each pair is another instruction."""
    fields = key.fields | {"warp": (key.signature.dtype, key.algorithm.warp)}
    return [(name, fields[name]) for name in space.knobs if name not in _UNCOUNTED]


def _draw(space: Space, generator: random.Random) -> KernelKey:
    fields: dict[str, Any] = {}
    for name in space.knobs:
        choices = space.choices(name, fields)
        fields[name] = choices[0] if name == "wave" else generator.choice(choices)
    return space.key_of(fields)
