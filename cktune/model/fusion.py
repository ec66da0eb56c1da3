"""A formula fused into a kernel's stores, and the tensors that its names stand for."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache

from cktune.errors import InputError
from cktune.model.formula import Formula

ACCUMULATOR = "acc"
BIAS = "acc + bias"
ACTIVATIONS = ("relu", "gelu", "fast_gelu", "silu", "sigmoid", "tanh", "hard_swish")
_EPILOGUE_NAMES = (
    ACCUMULATOR,
    "bias",
    *(f"{kind}{place}" for kind in ("d", "row", "col") for place in range(4)),
)


class Spread(IntEnum):
    """How a tensor covers the output. native/common/fusion.h has the same numbers."""

    FULL = 0
    ROW = 1
    """One row, which serves every row."""
    COLUMN = 2

    @classmethod
    def of(cls, name: str) -> "Spread":
        if re.fullmatch(r"bias|row\d", name):
            return cls.ROW
        return cls.COLUMN if re.fullmatch(r"col\d", name) else cls.FULL


@dataclass(frozen=True)
class Fusion:
    formula: Formula

    @cached_property
    def tensors(self) -> tuple[str, ...]:
        return tuple(name for name in self.formula.names if name != ACCUMULATOR)

    @cached_property
    def spreads(self) -> tuple[Spread, ...]:
        return tuple(map(Spread.of, self.tensors))


@lru_cache(256)
def fusion_of(text: str) -> Fusion | None:
    return Fusion(Formula.parse(text)) if text else None


def canonical_epilogue(text: object) -> str:
    """The one spelling under which it is ranked. An epilogue that changes nothing is empty."""
    return _canonical(str(text).strip()) if text else ""


@lru_cache(256)
def _canonical(text: str) -> str:
    formula = Formula.parse(text or ACCUMULATOR, _EPILOGUE_NAMES)
    if ACCUMULATOR not in formula.names:
        raise InputError(f"The epilogue {formula} never uses acc, which is the product.")
    return "" if formula.root == ACCUMULATOR else str(formula)


def library_epilogue(bias: bool, activation: str) -> str:
    """What BLAS libraries offer: a bias, and then an activation."""
    total = f"{ACCUMULATOR} + bias" if bias else ACCUMULATOR
    return canonical_epilogue(total if activation == "none" else f"{activation}({total})")


@lru_cache(256)
def library_terms(epilogue: str) -> tuple[bool, str]:
    """The bias and activation that say the same, or else False and "none"."""
    pairs = ((bias, name) for name in ("none", *ACTIVATIONS) for bias in (False, True))
    return next((pair for pair in pairs if library_epilogue(*pair) == epilogue), (False, "none"))
