"""Find the fastest correct kernel for each problem, rank it and dispatch it.

The names in `__all__` are the public interface, with `cktune.writer`'s. Each is imported on first
use, which keeps the command line quick to start.
"""

import importlib
from typing import TYPE_CHECKING

from cktune.version import __version__

if TYPE_CHECKING:
    from cktune.dispatch.dispatcher import Dispatcher, SelectionStrategy
    from cktune.dispatch.ranking import Ranking
    from cktune.errors import (
        CktuneError,
        CompileError,
        DeviceError,
        InputError,
        NoKernelError,
        NotComparableError,
    )
    from cktune.kernels.builders import Algorithm, KernelKeyBuilder, Signature, bf16_rcr, fp16_rcr
    from cktune.kernels.kernel import Kernel
    from cktune.kernels.key import KernelKey
    from cktune.kernels.registry import Priority, Registry
    from cktune.kernels.sets import KernelSet
    from cktune.ops.conv.problem import ConvProblem, ConvProblemBuilder
    from cktune.ops.elementwise.problem import ElementwiseProblem
    from cktune.ops.gemm.problem import Problem, calculate_tflops
    from cktune.ops.grouped.problem import GroupedProblem
    from cktune.ops.moe.problem import MoeProblem
    from cktune.report.dataframe import load_records
    from cktune.runtime.buffers import GpuBuffer, GpuTimer
    from cktune.runtime.compiled_kernel import CompiledKernel
    from cktune.verify.validation import validate_result
    from cktune.workloads.capture import capture

__all__ = [
    "Algorithm",
    "CktuneError",
    "CompileError",
    "CompiledKernel",
    "ConvProblem",
    "ConvProblemBuilder",
    "DeviceError",
    "Dispatcher",
    "ElementwiseProblem",
    "GpuBuffer",
    "GpuTimer",
    "GroupedProblem",
    "InputError",
    "Kernel",
    "KernelKey",
    "KernelKeyBuilder",
    "KernelSet",
    "MoeProblem",
    "NoKernelError",
    "NotComparableError",
    "Priority",
    "Problem",
    "Ranking",
    "Registry",
    "SelectionStrategy",
    "Signature",
    "__version__",
    "bf16_rcr",
    "calculate_tflops",
    "capture",
    "fp16_rcr",
    "load_records",
    "validate_result",
]

# Searched in order, so the lightest come first.
_HOMES = (
    "errors",
    "ops.gemm.problem",
    "ops.conv.problem",
    "ops.elementwise.problem",
    "ops.grouped.problem",
    "ops.moe.problem",
    "kernels.key",
    "kernels.builders",
    "kernels.registry",
    "dispatch.ranking",
    "runtime.buffers",
    "verify.validation",
    "runtime.compiled_kernel",
    "dispatch.dispatcher",
    "workloads.capture",
    "report.dataframe",
)


def __getattr__(name: str) -> object:
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"cktune.{home}")
            if (found := getattr(module, name, None)) is not None:
                globals()[name] = found
                return found
    raise AttributeError(f"module 'cktune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
