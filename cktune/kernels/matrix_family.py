"""What the families for GEMMs and convolutions share: the problems that stand for a kernel."""

from collections.abc import Sequence
from typing import Any

from cktune.kernels.family import A, Family, P, SelfTest
from cktune.kernels.key import KernelKey
from cktune.model.plan import round_up
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType
from cktune.ops.conv import CONV
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.gemm.problem import Problem, gemm_of


class MatrixFamily(Family[A, P]):
    is_tiled_product = True
    self_test_groups, self_test_channels = 2, 37
    """Of a convolution that its kernels can run."""

    def nominal_problems(self, key: KernelKey[A]) -> Sequence[AnyProblem]:
        """One tile. A kernel's block and shared memory are the same for any problem."""
        signature = key.signature
        if signature.op == CONV:
            pixel, direction = (1,) * signature.layout.rank, signature.direction
            return [ConvProblem(1, 64, 64, pixel, 1, direction=direction, dtype=signature.dtype)]
        return [gemm_of(key.variant, *key.algorithm.tile)]

    def self_test(self, op: str) -> SelfTest:
        return SelfTest(f"{self.name} convolution", 3) if op == CONV else SelfTest(self.name, None)

    def self_test_problems(self, key: KernelKey[A]) -> Sequence[AnyProblem]:
        return [self.self_test_convolution(key)] if key.signature.op == CONV else _gemms_for(key)

    def self_test_convolution(self, key: KernelKey[A]) -> ConvProblem:
        signature, rank = key.signature, key.signature.layout.rank
        return ConvProblem(
            n=3,
            c=self.self_test_channels,
            k=self.self_test_channels,
            input=(5, 9, 19)[-rank:],
            filter=(2, 2, 3)[-rank:],
            g=self.self_test_groups,
            pad=(1, 0, 2)[-rank:],
            pad_right=1,
            direction=signature.direction,
            dtype=signature.dtype,
        )


def _gemms_for(key: KernelKey) -> list[Problem]:
    """Whole tiles; ragged but aligned; and odd in every way."""
    tile, signature = key.algorithm.tile, key.signature
    pads = [key.fields[f"pad_{axis}"] for axis in "mnk"]
    whole = 2 * tile.m, 2 * tile.n, (signature.split_k + 4) * tile.k

    def problem(excess: int, **fields: Any) -> Problem:
        m, n, k = (
            size + excess if padded else size for size, padded in zip(whole, pads, strict=True)
        )
        return gemm_of(key.variant, m, n, k, **fields)

    if signature.b_dtype.is_four_bit:
        m, n, k = *whole[:2], round_up(whole[2], 128)
        ragged = gemm_of(key.variant, m - 3, n - 3, k + 32, group_size=32)
        return [gemm_of(key.variant, m, n, k), ragged]
    is_scaled = signature.dtype.bits == 8 and signature.out_dtype is not DataType.INT32
    tensor, row = ("tensor", "row") if is_scaled else ("none", "none")
    beta = 0 if signature.out_dtype.is_float8 else 1
    batched = problem(16, batch=2, broadcast="b", alpha=2, beta=beta, scale=row)
    return [problem(0, scale=tensor), batched, problem(-3)]
