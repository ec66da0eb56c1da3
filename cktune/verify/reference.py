"""The fp64 reference on the device, and comparing an output with it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from cktune.model.fusion import Spread
from cktune.model.matrix import Matrix, Tensor
from cktune.model.plan import Pointer, ceil_div
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType, Scale
from cktune.ops.conv.problem import Axis, ConvProblem
from cktune.ops.elementwise.problem import ElementwiseProblem
from cktune.ops.gemm.problem import Problem
from cktune.runtime.buffers import GpuBuffer
from cktune.verify.bounds import Bound, limits, numpy_type
from cktune.verify.checks import Checks
from cktune.verify.validation import Mismatch, Validation

SLAB_BYTES = 1 << 30
_EXPECTED_BYTES = 8  # A value and its bound.
_FP32_OPERATION = 2.0**-23
_INDEX_MASK = (1 << 40) - 1


class _Slab(NamedTuple):
    """Whole matrices, or rows of one: either way consecutive lines of C."""

    first_batch: int
    batches: int
    first_row: int
    rows: int


class Reference:
    """What C must be for given inputs. A large GEMM's is made in slabs, for each comparison."""

    def __init__(
        self, checks: Checks, inputs: list[int], bound: Bound, tolerance: float | None = None
    ) -> None:
        """`inputs` are the addresses of A, B, the old C (read only with a beta) and the extras.

        A `tolerance` replaces the bound.
        """
        self._checks, self._inputs = checks, inputs
        problem = self._problem = checks.problem
        self._c = c = problem.operands[2]
        self._bound, self._final = (
            bound.around_formula(problem) if problem.fusion else (bound, bound)
        )
        if tolerance is not None:
            self._final = Bound(0.0, tolerance, tolerance)
            self._bound = self._bound if problem.fusion else self._final
        self._largest = 2.0**31 if c.dtype is DataType.INT32 else limits(c.dtype).max
        self._slabs = list(_slabs(problem))
        self._expected = GpuBuffer(expected_bytes(problem), checks.device)
        self._held: tuple[_Slab, float] | None = None
        self._compute(self._slabs[0])

    def checksum(self) -> int:
        """Of the first slab, which is the only one that can be left over from before a launch."""
        self._compute(self._slabs[0])
        return self._checks.checksum(self._expected)

    def compare(self, c: int, slack: float = 1.0) -> Validation:
        """With slack, a formula may also have been computed step by step in C's type."""
        matrix, (wrong, severest, worst) = self._c, (0, -1, None)
        stepwise = self._problem.fusion and slack > 1
        unit = max(_FP32_OPERATION, 4 * self._final.relative / slack if stepwise else 0.0)
        for slab in self._slabs:
            self._compute(slab, unit)
            first_line, lines = (
                slab.first_batch * matrix.rows + slab.first_row,
                slab.batches * slab.rows,
            )
            addresses = [self._element(c, first_line, 0), self._expected.address]
            scalars = lines, matrix.columns, matrix.ld, self._largest, float(slack)
            count, rank = self._checks.tally("compare", lines * matrix.columns, addresses, *scalars)
            wrong += count
            if count and rank >> 40 > severest:
                severest, worst = rank >> 40, self._mismatch(c, first_line, ~rank & _INDEX_MASK)
        return Validation(math.prod(matrix.shape), wrong, worst)

    def _compute(self, slab: _Slab, unit: float = _FP32_OPERATION) -> None:
        if (slab, unit) == self._held:
            return
        if isinstance(self._problem, Problem):
            self._multiply(self._problem, slab)
        elif isinstance(self._problem, ConvProblem):
            self._convolve(self._problem)
        if self._problem.fusion:
            self._apply_formula(slab, unit)
        self._held = slab, unit

    def _multiply(self, problem: Problem, slab: _Slab) -> None:
        a, b, c = problem.operands
        patches = slab.batches * ceil_div(slab.rows, 32) * 8 * ceil_div(problem.n, 8)
        self._checks.run(
            "reference",
            patches,
            [
                *self._inputs[:3],
                *(self._inputs[3:5] if problem.scales else (0, 0)),
                self._expected.address,
            ],
            *slab,
            problem.n,
            problem.k,
            a.batch_step,
            *a.strides[1:],
            b.batch_step,
            *b.strides[1:],
            *c.strides[:2],
            *([scale.batch_step for scale in problem.scales] or [0, 0]),
            int(problem.scale is Scale.ROW),
            problem.alpha,
            problem.beta,
            self._bound,
        )

    def _convolve(self, problem: ConvProblem) -> None:
        axes = (*[Axis(1, 1, 1, 1, 0, 0)] * 2, *problem.axes)[-3:]
        fields = [
            x for a in axes for x in (a.input, a.output, a.filter, a.stride, a.dilation, a.pad)
        ]
        pixels = [math.prod(sizes) for sizes in (problem.input, problem.filter, problem.output)]
        for channels, count in zip(
            (problem.g * problem.c, problem.c, problem.g * problem.k), pixels, strict=True
        ):
            fields += channels * count, *((1, channels) if problem.channels_last else (count, 1))
        self._checks.run(
            "convolve",
            ceil_div(math.prod(self._c.shape), min(problem.product.n, 8)),
            [*self._inputs[:2], self._expected.address],
            (*fields, problem.n, problem.g, problem.c, problem.k),
            problem.in_roles(*pixels)[2],
            self._bound,
        )

    def _apply_formula(self, slab: _Slab, unit: float) -> None:
        problem, c = self._problem, self._c
        assert problem.fusion
        addresses = self._inputs[3 + len(problem.scales) :]
        if isinstance(problem, ElementwiseProblem):
            addresses = [*self._inputs[:2], *addresses]
        tensors = [
            (Pointer(slot), *_indexing(problem, spread))
            for slot, spread in enumerate(problem.fusion.spreads, 1)
        ]
        first, count = (
            slab.first_batch * c.rows + slab.first_row,
            slab.batches * slab.rows * c.columns,
        )
        self._checks.run(
            "apply_formula",
            count,
            [self._expected.address],
            sum(tensors, ()) or (0,) * 4,
            first * c.columns,
            count,
            c.columns,
            c.ld,
            unit,
            self._largest,
            self._final,
            more=addresses,
        )

    def _element(self, c: int, line: int, column: int) -> int:
        return c + (line * self._c.ld + column) * self._c.dtype.size

    def _mismatch(self, c: int, first_line: int, index: int) -> Mismatch:
        matrix = self._c
        line, column = first_line + index // matrix.columns, index % matrix.columns
        found = self._fetch(self._element(c, line, column), numpy_type(matrix.dtype))
        expected = self._expected.address + index * _EXPECTED_BYTES
        value = self._fetch(expected, numpy_type(matrix.dtype.accumulator))
        bound = self._fetch(expected + 4, np.float32)
        position = np.unravel_index(line * matrix.columns + column, _stored_shape(matrix))
        return Mismatch(tuple(map(int, position)), found, value, bound)

    def _fetch(self, address: int, dtype: npt.DTypeLike) -> float:
        values = np.empty(1, dtype)
        self._checks.device.download(
            values.ctypes.data, address, values.nbytes, self._checks.stream
        )
        return float(values[0])


def expected_bytes(problem: AnyProblem) -> int:
    slab = next(_slabs(problem))
    return slab.batches * slab.rows * problem.operands[2].columns * _EXPECTED_BYTES


def _stored_shape(matrix: Matrix) -> tuple[int, ...]:
    return matrix.forms[-1][0] if isinstance(matrix, Tensor) else matrix.shape[matrix.batch == 1 :]


def _indexing(problem: AnyProblem, spread: Spread) -> tuple[int, int, int]:
    """A Tensor's run, count and block, in native/verify/formula.h."""
    c = problem.operands[2]
    total, channels = math.prod(c.shape), c.columns
    if spread is Spread.FULL:
        return 0, 0, 0
    if isinstance(problem, ConvProblem) and not problem.channels_last:
        channels, pixels = problem.g * problem.k, math.prod(problem.output)
        return (pixels, channels, total) if spread is Spread.ROW else (1, pixels, channels * pixels)
    return (1, channels, total) if spread is Spread.ROW else (channels, total, total)


def _slabs(problem: AnyProblem) -> Iterator[_Slab]:
    count, height, width = problem.operands[2].shape
    whole = isinstance(problem, ConvProblem)
    lines = height if whole else max(1, SLAB_BYTES // (_EXPECTED_BYTES * width))
    batches, rows = max(1, lines // height), min(lines, height)
    for batch in range(0, count, batches):
        for row in range(0, height, rows):
            yield _Slab(batch, min(batches, count - batch), row, min(rows, height - row))
