"""How far a right output may lie from the reference."""

import math
from typing import NamedTuple, Self

from cktune.model.accuracy import Accuracy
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
    DataType.FP8: (3, 4),
    DataType.BF8: (2, 5),
}
_LARGEST_FP8 = 448.0  # It has no infinity, and so one more exponent.

_FP32_OPERATION = 2.0**-23
_MOST_SPLITS, _LEAST_K_PER_SPLIT = 64, 64
# The root mean square of one product of test data, for small integers and for random values.
INTEGER_TERM, _RANDOM_TERM = 2.5, 1 / 3
_APPROXIMATE_TANH = 2.0**-9


class Limits(NamedTuple):
    """Of a floating-point type that C may have."""

    eps: float
    smallest_subnormal: float
    max: float


def limits(dtype: DataType) -> Limits:
    fraction, exponent = _FRACTION_AND_EXPONENT_BITS[dtype.stored]
    eps, bias = 2.0**-fraction, 2 ** (exponent - 1) - 1
    largest = _LARGEST_FP8 if dtype is DataType.FP8 else (2 - eps) * 2.0**bias
    return Limits(eps, eps * 2.0 ** (1 - bias), largest)


def has_quantised_weights(problem: AnyProblem) -> bool:
    """Whether B is dequantised to A's type."""
    return problem.variant.b_dtype.bits < problem.dtype.bits == 16


def _weight_rounding(problem: AnyProblem) -> float:
    """The `sum_error` of weights that are each off by up to a last place, at random."""
    if not has_quantised_weights(problem):
        return 0.0
    return limits(problem.dtype).eps * min(1, 6 / math.sqrt(problem.product.k))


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
        spread = coarse * min(2, 16 / math.sqrt(problem.product.k)) + _weight_rounding(problem)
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

    def allowing(
        self, accuracy: Accuracy, problem: AnyProblem, integers: bool, largest_whole_sum: float
    ) -> "Bound":
        """This bound on test data, widened by what a kernel has declared.

        Partial sums round to themselves if they are whole numbers that C's type holds.
        """
        out_dtype, k = problem.variant.out_dtype, problem.product.k
        if out_dtype is DataType.INT32:
            return self
        sum_error, relative, absolute = self
        roundoff = limits(out_dtype).eps / 2
        if Accuracy.FAST_MATH in accuracy:
            sum_error *= 4
        if Accuracy.WEIGHT_ROUNDING in accuracy and not integers:
            sum_error += _weight_rounding(problem)
        stays_exact = largest_whole_sum <= 1 / roundoff
        if Accuracy.ROUNDED_PARTIAL_SUMS in accuracy and not stays_exact:
            # The roundings add up at random. Each is of a partial sum, whose usual size is the
            # sum of the terms' magnitudes times 4 / (3 sqrt(K)). Five such sizes are allowed.
            splits = min(_MOST_SPLITS, max(2, k / _LEAST_K_PER_SPLIT))
            error = roundoff * math.sqrt(splits)
            sum_error += 5 * error * 4 / (3 * math.sqrt(k))
            relative += error
        if Accuracy.TRANSFORMS in accuracy:
            # A transform mixes neighbouring outputs, so its error goes by their usual size.
            usual_output = math.sqrt(k) * (INTEGER_TERM if integers else _RANDOM_TERM)
            absolute += usual_output * (2.0**-8 if out_dtype is DataType.FP32 else 2.0**-3)
        return Bound(sum_error, relative, absolute)

    def around_formula(self, problem: AnyProblem, accuracy: Accuracy) -> tuple["Bound", "Bound"]:
        """The bound on the sum that a formula is given, and what storing its value adds.

        In the second, `sum_error` scales the error that the formula carries forward.
        """
        stored = self._after(0, problem)
        relative, absolute = (
            max(mine - part, 0.0) for mine, part in zip(self[1:], stored[1:], strict=True)
        )
        # The reference stores the sum in fp32, which adds rounding error unless the sum is exact.
        kept = 2 * _FP32_ROUNDOFF if any(self) else 0.0
        floor = stored.absolute
        if Accuracy.STEPWISE_FORMULA in accuracy:
            floor *= 64  # Any step may underflow in C's type.
        if Accuracy.FAST_MATH in accuracy:
            floor += _APPROXIMATE_TANH
        on_the_sum = Bound(self.sum_error, relative + kept, absolute)
        return on_the_sum, Bound(1.0, stored.relative + 2 * _FP32_ROUNDOFF, floor)


def step_error(problem: AnyProblem, accuracy: Accuracy) -> float:
    """The relative error of one operation of a formula."""
    if Accuracy.STEPWISE_FORMULA not in accuracy:
        return _FP32_OPERATION
    steps_in = DataType.BF16 if problem.variant.out_dtype.is_float8 else problem.variant.out_dtype
    return max(4 * _FP32_OPERATION, limits(steps_in).eps)
