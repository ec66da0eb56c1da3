"""The self-test: a sample of every family that the device has, on problems made to suit each."""

from typing import Any

from cktune.kernels.families import Space, spaces
from cktune.kernels.kernel import Kernel
from cktune.kernels.sampling import covering_sample, instruction_tiles
from cktune.model.key import KernelKey, Pipeline
from cktune.model.problems import AnyProblem
from cktune.model.types import Op
from cktune.model.workload import NamedProblem
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.elementwise.problem import ElementwiseProblem
from cktune.ops.gemm.problem import gemm_of
from cktune.tuning.candidates import CandidateSource

_FEWEST_KERNELS = 16
_OTHER_KERNELS = {Op.CONV: 3, Op.ELEMENTWISE: 1}
_GROUPS_AND_CHANNELS = {Pipeline.PATCH: (12, 2), Pipeline.TMA: (2, 64), Pipeline.PINGPONG: (2, 64)}


def self_test(arch: str) -> tuple[list[NamedProblem], CandidateSource]:
    """Each problem is named after the family whose kernel runs it."""
    kernels: dict[AnyProblem, list[Kernel]] = {}
    workload = []
    for op, space in [(kind, space) for kind in Op for space in spaces(arch, kind)]:
        size = _sample_size(space) if op is Op.GEMM else _OTHER_KERNELS[op]
        name = f"{space.family.name} convolution" if op is Op.CONV else space.family.name
        for kernel in map(Kernel, covering_sample(space, size, _has_a_problem)):
            for problem in filter(kernel.supports, problems_for(kernel.key)):
                if problem not in kernels:
                    workload.append(NamedProblem(name, problem))
                kernels.setdefault(problem, []).append(kernel)
    return workload, kernels.__getitem__


def _sample_size(space: Space) -> int:
    return max(_FEWEST_KERNELS, len(instruction_tiles(space)) + 3)


def _has_a_problem(key: KernelKey) -> bool:
    return any(map(Kernel(key).supports, problems_for(key)))


def _convolution_for(key: KernelKey) -> ConvProblem:
    signature, rank = key.signature, key.signature.layout.rank
    g, c = _GROUPS_AND_CHANNELS.get(key.algorithm.pipeline, (2, 37))
    return ConvProblem(
        n=3,
        c=c,
        k=c,
        input=(5, 9, 19)[-rank:],
        filter=(2, 2, 3)[-rank:],
        g=g,
        pad=(1, 0, 2)[-rank:],
        pad_right=1,
        direction=signature.direction,
        dtype=signature.dtype,
    )


def problems_for(key: KernelKey) -> list[AnyProblem]:
    """Whole tiles; ragged but aligned; and odd in every way. Not every kernel takes all three."""
    tile, signature = key.algorithm.tile, key.signature
    if signature.op is Op.ELEMENTWISE:
        return [ElementwiseProblem("exp(a) * bias + b", (37, 301), signature.dtype)]
    if signature.op is Op.CONV:
        return [_convolution_for(key)]
    pads = key.algorithm.pad_m, key.algorithm.pad_n, key.algorithm.pad_k
    whole = 2 * tile.m, 2 * tile.n, (signature.split_k + 4) * tile.k

    def problem(excess: int, **fields: Any) -> AnyProblem:
        m, n, k = (
            size + excess if padded else size for size, padded in zip(whole, pads, strict=True)
        )
        return gemm_of(key.variant, m, n, k, **fields)

    tensor, row = ("tensor", "row") if signature.dtype.is_float8 else ("none", "none")
    batched = problem(16, batch=2, broadcast="b", alpha=2, beta=1, scale=row)
    return [problem(0, scale=tensor), batched, problem(-3)]
