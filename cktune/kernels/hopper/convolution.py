"""A convolution's operands as TMA sees them. native/hopper/im2col.h addresses these maps."""

import math
from dataclasses import replace

from cktune.kernels.hopper.algorithm import HopperKey
from cktune.kernels.hopper.geometry import Geometry
from cktune.kernels.hopper.relayouts import LINE, padded_product, relayout_of
from cktune.kernels.hopper.tma_operands import TmaOperand
from cktune.kernels.key import Epilogue
from cktune.kernels.relayout import Relayout
from cktune.kernels.window import gathered_channels, is_phased, walks_of, window_of
from cktune.model.fusion import Spread
from cktune.model.matrix import Matrix, dense
from cktune.model.plan import Pointer, Scalar, Slot, TensorMap, uint32
from cktune.model.types import Direction
from cktune.ops.conv.problem import ConvProblem

_FEWEST_GROUP_CHANNELS = 16  # Padding fewer to a whole line would never pay.
_LONGEST_STRIDE = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}
_MOST_CHANNELS = 2**29  # The kernel gets zeros by asking for a channel beyond these.


def why_not_convolution(key: HopperKey, problem: ConvProblem) -> str | None:
    if problem.g > 1 and gathered_channels(problem) < _FEWEST_GROUP_CHANNELS:
        return f"with groups, it needs to gather at least {_FEWEST_GROUP_CHANNELS} channels of each"
    algorithm = key.algorithm
    if algorithm.halo and (reason := why_not_halo(problem, algorithm.halo)):
        return reason
    relayout = relayout_of(problem, algorithm.halo)
    if reason := relayout.why_not():
        return reason
    problem = relayout.inner
    if problem.g * max(problem.c, problem.k) > _MOST_CHANNELS:
        return "it has too many channels for TMA's coordinates"
    limit = 2 ** (_CORNER_BITS[len(problem.input)] - 1)
    for walk, corners in zip(walks_of(problem), _corners(problem, algorithm.halo), strict=True):
        if walk.step > _LONGEST_STRIDE:
            return f"TMA's stride ends at {_LONGEST_STRIDE}"
        if not all(-limit <= corner < limit for corner in corners) or walk.extent >= 2 * limit - 1:
            return f"TMA's padding and filter must reach less than {limit} pixels"
    whole_k = key.signature.split_k == 1 and not algorithm.stream_k
    if is_phased(problem) and not (whole_k and algorithm.epilogue is Epilogue.CSHUFFLE):
        return "a strided bwd_data needs the cshuffle epilogue, and no split_k or stream_k"
    return None


def why_not_halo(problem: ConvProblem, halo: int) -> str | None:
    if problem.filter[-1] != halo + 1 or problem.dilation[-1] > 1 or max(problem.stride) > 1:
        return f"its halo needs a filter {halo + 1} wide, with no dilation that way and no stride"
    if problem.fusion and Spread.FULL in problem.fusion.spreads:
        return "with a halo, the epilogue cannot read a full tensor"
    return None


def implicit_operands(problem: ConvProblem, halo: int) -> tuple[Matrix, Matrix, Matrix]:
    """Only those that are plain matrices lie as these say. For the others it is their extents."""
    (m, n, k, batch), dtype, g = padded_product(problem, halo), problem.dtype, problem.g
    if problem.direction is Direction.BACKWARD_WEIGHT:
        return (
            Matrix("A", dtype, g, m, k, False, g * m, interleaved=True),
            Matrix("B", dtype, g, k, n, True, n),
            Matrix("C", dtype, g, m, n, True, n),
        )
    backward = problem.direction is Direction.BACKWARD_DATA
    return (
        Matrix("A", dtype, batch, m, k, True, k),
        Matrix("B", dtype, batch, k, n, backward, n if backward else k),
        Matrix("C", dtype, g, m, n, True, g * n, interleaved=True),
    )


def extent_members(relayout: Relayout, halo: int) -> tuple[Scalar | Pointer, ...]:
    """Those that a convolution adds to an Extent, in native/hopper/extent.h."""
    inputs = (Pointer(slot, relayout.inner_bytes(slot)) for slot in (Slot.A, Slot.B))
    channels = relayout.filter_channels, gathered_channels(relayout.problem)
    return *window_of(relayout.inner, LINE, halo), *inputs, *map(uint32, channels)


def tma_operand_of(geometry: Geometry, relayout: Relayout, slot: Slot) -> TmaOperand:
    matrix = implicit_operands(relayout.inner, geometry.halo)[slot]
    if relayout.inner.direction is Direction.BACKWARD_WEIGHT and slot is Slot.A:
        return TmaOperand(geometry, matrix, slot)
    return _ImplicitOperand(geometry, matrix, slot, relayout)


class _ImplicitOperand(TmaOperand):
    def __init__(self, geometry: Geometry, matrix: Matrix, slot: Slot, relayout: Relayout) -> None:
        super().__init__(geometry, matrix, slot)
        self._problem, self._filter_channels = relayout.inner, relayout.filter_channels

    def map(self) -> TensorMap:
        problem, tiled, size = self._problem, super().map(), self._problem.dtype.size
        if self.slot is Slot.B and problem.direction is not Direction.BACKWARD_WEIGHT:
            taps, channels = math.prod(problem.filter), self._filter_channels
            strides = taps * channels * size, channels * size
            return replace(
                tiled, sizes=(channels, problem.g * problem.k, taps), stride_bytes=strides
            )
        walks, channels = walks_of(problem), problem.g * gathered_channels(problem)
        shape, steps = dense((problem.n, *(walk.size for walk in walks), channels))
        return replace(
            tiled,
            sizes=shape[::-1],
            stride_bytes=tuple(step * size for step in steps[-2::-1]),
            box=tiled.box[:2],
            corners=tuple(zip(*reversed(_corners(problem, self._geometry.halo)), strict=True)),
            steps=(1, *(walk.step for walk in reversed(walks)), 1),
        )


def _corners(problem: ConvProblem, halo: int) -> list[tuple[int, int]]:
    """Positions run from the lower corner, and stop short of the tensor's size plus the upper."""
    if halo or problem.direction is Direction.BACKWARD_DATA:
        return [(w.corner, w.corner + w.positions - w.size) for w in walks_of(problem, halo)]
    return [(-axis.pad, axis.pad_right - axis.span + 1) for axis in problem.axes]
