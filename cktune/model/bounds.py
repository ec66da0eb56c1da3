"""How far a right output may lie from the reference."""

import math
from typing import NamedTuple, Self

from cktune.model.arch import Architecture
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType

_FP32_ROUNDOFF = 2.0**-24
_COARSE_ROUNDOFF = {DataType.TF32: 2.0**-10, DataType.FP8: 2.0**-10, DataType.BF8: 2.0**-10}
"""tf32 rounds its inputs. An fp8 instruction may keep only 14 bits over a run of 128 terms."""
_FRACTION_AND_EXPONENT_BITS = {
    DataType.FP16: (10, 5),
    DataType.BF16: (7, 8),
    DataType.FP32: (23, 8),
}


class Limits(NamedTuple):
    """Of a floating-point type that C may have."""

    eps: float
    smallest_subnormal: float
    max: float


def limits(dtype: DataType) -> Limits:
    fraction, exponent = _FRACTION_AND_EXPONENT_BITS[dtype.stored]
    eps, bias = 2.0**-fraction, 2 ** (exponent - 1) - 1
    return Limits(eps, eps * 2.0 ** (1 - bias), (2 - eps) * 2.0**bias)


class Bound(NamedTuple):
    """An element may be off by `sum_error * sum(|terms|) + relative * |value| + absolute`."""

    sum_error: float
    relative: float
    absolute: float

    @classmethod
    def _after(cls, roundings: float, problem: AnyProblem) -> Self:
        """The bound after `roundings` in fp32, a few for alpha and beta, and one to C's type."""
        if problem.variant.out_dtype is DataType.INT32:
            return cls(0.0, 0.0, 0.0)
        output = limits(problem.variant.out_dtype)
        underflow = max(output.smallest_subnormal / 2, 2.0**-126)
        return cls((roundings + 8) * _FP32_ROUNDOFF, output.eps / 2, underflow)

    @classmethod
    def for_any_data(cls, problem: AnyProblem) -> Self:
        """Roundings all lean one way only when the terms do, and then the value is large itself.

        The textbook worst case, K roundings of the sum of magnitudes, would pass an all-zero C
        at a deep K.
        """
        bound = cls._after(4 * math.sqrt(problem.product.k), problem)
        drift = problem.product.k / 4 * _FP32_ROUNDOFF if any(bound) else 0.0
        coarse = _COARSE_ROUNDOFF.get(problem.dtype, 0.0)
        spread = coarse * min(2, 16 / math.sqrt(problem.product.k))
        return cls(bound.sum_error + spread, bound.relative + drift + 8 * coarse, bound.absolute)

    @classmethod
    def for_random_data(cls, problem: AnyProblem) -> Self:
        """With terms of mean zero the errors grow no faster than the square root of K."""
        bound = cls._after(2 * math.sqrt(problem.product.k), problem)
        # Coarse errors add up at random, and so ever more slowly than the terms' magnitudes do.
        coarse = _COARSE_ROUNDOFF.get(problem.dtype, 0.0) * min(2, 8 / math.sqrt(problem.product.k))
        return bound._replace(sum_error=bound.sum_error + coarse)

    @classmethod
    def for_small_integers(
        cls, problem: AnyProblem, arch: Architecture, alpha: float = 1.0, beta: float = 0.0
    ) -> Self:
        """The sum is exact, and so is the result unless alpha or beta has many digits."""
        rounded = cls._after(0, problem)
        if arch.inexact_sums and any(rounded):  # A lost term is four times this.
            return rounded._replace(absolute=rounded.absolute + abs(alpha) / 4)
        exact = all(abs(x) <= 16 and (16 * x).is_integer() for x in (alpha, beta))
        return cls(0.0, 0.0, 0.0) if exact else rounded

    def around_formula(self, problem: AnyProblem) -> tuple["Bound", "Bound"]:
        """The bound on the sum that a formula is given, and what storing its value adds.

        In the second, `sum_error` scales the error that the formula carries forward.
        """
        stored = self._after(0, problem)
        relative, absolute = (
            max(mine - part, 0.0) for mine, part in zip(self[1:], stored[1:], strict=True)
        )
        # The reference stores the sum in fp32, which adds rounding error unless the sum is exact.
        kept = 2 * _FP32_ROUNDOFF if any(self) else 0.0
        return Bound(self.sum_error, relative + kept, absolute), Bound(
            1.0, stored.relative + 2 * _FP32_ROUNDOFF, stored.absolute
        )
