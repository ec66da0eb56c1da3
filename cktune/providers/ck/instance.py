"""One CK Tile GEMM instance, as a candidate."""

from functools import cache
from typing import cast

from cktune.errors import DeviceError
from cktune.kernels.candidate import Candidate
from cktune.kernels.key import KernelKey
from cktune.kernels.tile.algorithm import TileAlgorithm, TileKey
from cktune.model.accuracy import Accuracy
from cktune.model.arch import Backend, architecture
from cktune.model.origin import Origin
from cktune.model.plan import Alignments
from cktune.model.problems import AnyProblem
from cktune.model.source import CodeObject, Source
from cktune.model.types import GEMM_LAYOUTS, Scale
from cktune.ops.gemm import GEMM
from cktune.ops.gemm.problem import Problem
from cktune.providers.ck.dialect import Dialect, probe_dialect
from cktune.providers.ck.planner import VECTOR_BYTES, plan_of
from cktune.providers.ck.source import CK_TYPES, constants_text, instance_text
from cktune.providers.ck.toolchain import InstanceCompiler, find_toolchain
from cktune.runtime.device import Device
from cktune.runtime.program import CompiledProgram

# Other headers make other code of an id, which has not been verified and may refuse the problem.
ORIGIN = Origin("ck", is_library=True, ids_outlive_upgrades=False)

_PROBED_ID = "fp16_rcr_compv3_cshuffle_intrawave_False_False_False_False_64x64x32_2x2x1_16x16x16"
_LARGEST_OPERAND_BYTES = 2**31 - 1  # CK's offsets are 32-bit, and it does not check them.
_SHALLOWEST_SLICE = 64  # The error bound of rounded partial sums assumes at least this.


def has_instance(key: KernelKey) -> bool:
    """Whether CK's universal GEMM has the key's choices. Its compiler judges their combination."""
    signature, algorithm = key.signature, key.algorithm
    if not isinstance(algorithm, TileAlgorithm) or algorithm.stream_k:
        return False
    types = signature.dtype, signature.b_dtype, signature.acc_dtype, signature.out_dtype
    return (
        architecture(key.arch).backend is Backend.HIP
        and signature.op == GEMM
        and signature.layout in GEMM_LAYOUTS
        and all(dtype in CK_TYPES for dtype in types)
        and min(signature.split_k, *algorithm.tile, *algorithm.wave, *algorithm.warp) > 0
    )


def dialect_for(arch: str) -> Dialect:
    example = constants_text(cast(TileKey, KernelKey.parse(_PROBED_ID, arch)), loop_steps=4)
    return probe_dialect(find_toolchain(), arch, example)


@cache
def why_not_installed(arch: str) -> str | None:
    try:
        dialect_for(arch)
    except DeviceError as error:
        return str(error)
    return None


class Instance(Candidate):
    origin = ORIGIN

    def __init__(self, key: TileKey) -> None:
        self.key, self.arch = key, key.arch
        self.id = self.name = f"{ORIGIN.provider}:{key.id}"

    def accuracy(self, problem: AnyProblem) -> Accuracy:
        """Split-K adds its slices atomically, in C's own type."""
        signature = self.key.signature
        rounds = signature.split_k > 1 and signature.out_dtype is not signature.acc_dtype
        return Accuracy.ROUNDED_PARTIAL_SUMS if rounds else Accuracy.FULL

    def why_not(self, problem: AnyProblem) -> str | None:
        """What CK refuses is known only once it is compiled. These are what it does not check."""
        if reason := problem.why_invalid():
            return reason
        if not isinstance(problem, Problem) or self.key.variant != problem.variant.unrounded:
            return f"it computes {self.key.variant}"
        is_scaled = problem.alpha != 1 or problem.beta != 0 or problem.scale is not Scale.NONE
        if is_scaled or problem.batch > 1 or problem.epilogue:
            return "CK's universal GEMM has no batch, alpha, beta, scales or epilogue"
        reason = self._why_not_sizes(problem) or why_not_installed(self.arch)
        return reason and reason.rstrip(".")

    def _why_not_sizes(self, problem: Problem) -> str | None:
        for matrix in problem.matrices:
            if matrix.span_bytes > _LARGEST_OPERAND_BYTES:
                return f"{matrix.name} takes 2 GiB or more, and CK's offsets have 32 bits"
            if matrix.ld != matrix.inner and matrix.ld * matrix.dtype.size % VECTOR_BYTES:
                return f"{matrix.name}'s lines must be a multiple of {VECTOR_BYTES} bytes apart"
        if (slices := self.key.signature.split_k) > 1:
            depth = self.key.algorithm.tile.k
            if problem.k % (slices * depth):  # One ending of the main loop must suit them all.
                return f"for slices of equal depth, K must be a multiple of {slices * depth}"
            if problem.k // slices < _SHALLOWEST_SLICE:
                return f"each of its {slices} slices of K must be at least {_SHALLOWEST_SLICE} deep"
        return None

    def why_not_here(
        self, problem: AnyProblem, device: Device | None, alignments: Alignments | None
    ) -> str | None:
        if device and device.target != self.arch:
            return f"it is machine code for {self.arch}, which {device.spec} cannot run"
        if alignments and (least := min(alignments)) < VECTOR_BYTES:
            return f"it needs operands aligned to {VECTOR_BYTES} bytes, and one has only {least}"
        return None

    def source(self, problem: AnyProblem | None = None) -> Source:
        k = problem.product.k if problem else 64 * self.key.algorithm.tile.k
        text = instance_text(self.key, dialect_for(self.arch), k)
        return Source(text, self.arch, compiler=InstanceCompiler(find_toolchain(), self.arch))

    def build(
        self, problem: AnyProblem, alignments: Alignments, code: CodeObject | None
    ) -> CompiledProgram:
        assert code
        assert isinstance(problem, Problem)
        return CompiledProgram(code, plan_of(self.key, problem, code.planner))
