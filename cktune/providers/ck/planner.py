"""An instance's launch plan, from CK's own host code: its refusals, its arguments and its grid.

The plan is plain data, so it is launched, timed and stored like one of cktune's own.
"""

import ctypes
import math
import struct
from functools import cache
from typing import Any

from cktune.compile.cache import load_library
from cktune.errors import NoKernelError
from cktune.kernels.tile.algorithm import TileKey
from cktune.model.arch import architecture
from cktune.model.plan import Group, Launch, LaunchPlan, Pointer, Scalar, Slot, ceil_div, uint32
from cktune.model.source import CodeObject
from cktune.ops.gemm.problem import Problem
from cktune.providers.ck.toolchain import GEMM_ENTRY

VECTOR_BYTES = 16

_CLEAR_THREADS = 256
_AS_MANY_AS_FIT = 32
_REFUSALS = {
    1: "CK's IsSupportedArgument refuses it: a size is no multiple of the instance's tile or of "
    "its vector width. Set CK_TILE_LOGGING=1 to see which",
    2: "these CK headers end the main loop for this K in a way that cktune did not compile",
}
# CK is given these addresses, which show where its arguments hold each operand.
_PLACEHOLDERS = {0x7CAFE0000000 + (slot << 16): slot for slot in (Slot.A, Slot.B, Slot.C)}


class _Request(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("a", "b", "c")),
        *((name, ctypes.c_int32) for name in ("m", "n", "k", "lda", "ldb", "ldc")),
    )


class _Answer(ctypes.Structure):
    _fields_ = (
        ("arguments", ctypes.c_uint64 * 64),
        ("argument_bytes", ctypes.c_uint32),
        ("grid", ctypes.c_uint32 * 3),
    )


def plan_of(key: TileKey, problem: Problem, planner: bytes) -> LaunchPlan:
    """Raises NoKernelError if CK refuses the problem."""
    sizes = problem.m, problem.n, problem.k, problem.lda, problem.ldb, problem.ldc
    request, answer = _Request(*_PLACEHOLDERS, *sizes), _Answer()
    if verdict := _planning_function(planner)(ctypes.byref(request), ctypes.byref(answer)):
        raise NoKernelError(_REFUSALS[verdict])
    arguments = (_arguments(bytes(answer.arguments)[: answer.argument_bytes]),)
    threads = math.prod(key.algorithm.wave) * architecture(key.arch).wave_size
    x, y, z = answer.grid
    if key.algorithm.persistent:
        gemm = Launch(GEMM_ENTRY, x * y * z, threads, arguments, blocks_per_unit=_AS_MANY_AS_FIT)
    else:
        gemm = Launch(GEMM_ENTRY, x, threads, arguments, blocks_yz=(y, z))
    launches = (_clearing(problem), gemm) if key.signature.split_k > 1 else (gemm,)
    return LaunchPlan(launches, alignment=VECTOR_BYTES)


@cache  # A library is never unloaded, so each is loaded only once.
def _planning_function(planner: bytes) -> Any:
    return load_library(CodeObject(planner)).cktune_plan


def _arguments(packed: bytes) -> Group:
    """CK's struct, whose layout differs between releases, with pointers for the placeholders."""
    members: list[Scalar | Pointer] = []
    for low, high in struct.iter_unpack("II", packed):
        slot = _PLACEHOLDERS.get(high << 32 | low)
        members += [uint32(low), uint32(high)] if slot is None else [Pointer(int(slot))]
    return Group(tuple(members))


def _clearing(problem: Problem) -> Launch:
    arguments = Pointer(int(Slot.C)), uint32(problem.m), uint32(problem.n), uint32(problem.ldc)
    blocks = ceil_div(problem.m * problem.n, _CLEAR_THREADS)
    return Launch("clear", blocks, _CLEAR_THREADS, arguments)
