"""The one place where a reading becomes a `Problem`. It does so exactly, or not at all."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from cktune.errors import InputError
from cktune.model.fusion import ACTIVATIONS, library_epilogue
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType, Direction
from cktune.model.workload import NamedProblem, distinctly_named
from cktune.ops.conv.problem import CONVOLUTION_TYPES, layout_name
from cktune.ops.elementwise.problem import ElementwiseProblem
from cktune.ops.gemm.problem import Problem
from cktune.workloads.readings import (
    Convolution,
    Elementwise,
    Gemm,
    Reading,
    UnsupportedError,
    WorkloadCall,
    plain_type,
)

_ACTIVATIONS = {"none": "none", "swish": "silu"} | {name: name for name in ACTIVATIONS}
_SCALES = {"tensor": "tensor", "rowwise": "row"}
NO_TYPE = "it states no data type. Add a dtype column, or pass --dtype."


def why_not_runnable(reading: Reading) -> str | None:
    """What the reading says that a problem cannot, or None."""
    if isinstance(reading, Elementwise):
        return _why_not_type("an elementwise problem", reading.dtype)
    if reading.ignored:
        return f"cktune cannot run it with {reading.ignored}."
    if isinstance(reading, Convolution):
        return _why_not_type("a convolution", reading.dtype) or _why_not_layouts(reading)
    return _why_not_scales(reading) or _why_not_epilogue(reading) or _why_not_storage(reading)


def problem_of(reading: Reading) -> AnyProblem:
    """Where alpha and beta are not stated, they are 1 and 0."""
    if reading.dtype is None:
        raise InputError(NO_TYPE)
    if reason := why_not_runnable(reading):
        raise UnsupportedError(reason)
    if isinstance(reading, Gemm):
        return _gemm(reading)
    if isinstance(reading, Elementwise):
        return ElementwiseProblem(*reading)
    biased = reading.bias and reading.direction == Direction.FORWARD
    epilogue = reading.epilogue or library_epilogue(bool(biased), "none")
    return replace(
        reading.geometry, dtype=DataType(reading.dtype), layout=reading.layout, epilogue=epilogue
    )


def named_problem(call: WorkloadCall) -> NamedProblem:
    problem = problem_of(call.reading)
    return NamedProblem(call.name or problem.title, problem, call.times)


def workload_of(calls: Iterable[WorkloadCall]) -> list[NamedProblem]:
    """Those that can run; the caller names the others. Equal problems add their counts."""
    found: dict[AnyProblem, NamedProblem] = {}
    for call in calls:
        if why_not_runnable(call.reading):
            continue
        item = named_problem(call)
        if first := found.get(item.problem):
            item = replace(first, count=first.count + item.count)
        found[item.problem] = item
    return distinctly_named(list(found.values()))


def _gemm(reading: Gemm) -> Problem:
    names = "m", "n", "k", "layout", "batch", "alpha", "beta", "lda", "ldb", "ldc"
    fields: dict[str, Any] = {name: getattr(reading, name) for name in names}
    for name in ("dtype", "b_dtype", "out_dtype"):
        fields[name] = (dtype := getattr(reading, name)) and plain_type(dtype)
    if reading.compute:
        fields["dtype"] = reading.compute
    fields["scale"] = reading.scale and _SCALES[reading.scale]
    fields["broadcast"] = _broadcast(reading)
    activation = _ACTIVATIONS[reading.activation or "none"]
    fields["epilogue"] = reading.epilogue or library_epilogue(bool(reading.bias), activation)
    return Problem(**{name: value for name, value in fields.items() if value is not None}).checked()


def _broadcast(gemm: Gemm) -> str | None:
    return "b" if gemm.batch_stride_b == 0 else "a" if gemm.batch_stride_a == 0 else None


def _why_not_type(kind: str, dtype: str | None) -> str | None:
    if dtype and dtype not in CONVOLUTION_TYPES:
        return f"no kernel has {dtype} for {kind}."
    return None


def _why_not_layouts(convolution: Convolution) -> str | None:
    layout = convolution.layout
    known = [layout_name(len(convolution.input), last) for last in (True, False)]
    if layout.replace("GC", "C") not in known:
        return f"the layout {layout} is neither {' nor '.join(known)}."
    # With one channel or one pixel, both orders are the same memory.
    tensors = (
        ("filter", convolution.filter_layout, convolution.c, convolution.filter),
        ("output", convolution.out_layout, convolution.g * convolution.k, convolution.output),
    )
    for name, own, channels, size in tensors:
        if own and not (own in known and 1 in (channels, math.prod(size))):
            return f"the input is {layout} and the {name} {own}, but a problem has one layout."
    return None


def _why_not_scales(gemm: Gemm) -> str | None:
    if not gemm.scale:
        return None
    for dtype in filter(None, (gemm.dtype, gemm.b_dtype)):
        if not plain_type(dtype).is_float8:
            return f"scales on {dtype} operands are not supported."
    if gemm.scale not in _SCALES:
        return "it does not say which scales it has. Add a scale column: tensor or rowwise."
    return None


def _why_not_epilogue(gemm: Gemm) -> str | None:
    activation = gemm.activation or "none"
    if activation not in _ACTIVATIONS:
        return (
            f"the activation {activation} is unknown, or its parameters are not stated. "
            "Write it as an epilogue, such as clamp(acc + bias, 0, 6)."
        )
    has_epilogue = gemm.epilogue or gemm.bias or activation != "none"
    if has_epilogue and gemm.with_output().out_dtype == DataType.INT32:
        return "a bias or an epilogue with int32 output is not supported."
    return None


def _why_not_storage(gemm: Gemm) -> str | None:
    for operand in "abc":
        if getattr(gemm, f"batch_stride_{operand}") is not None and operand != _broadcast(gemm):
            return f"the matrices of {operand.upper()}'s batch do not follow one another."
    types = (gemm.dtype, gemm.b_dtype, gemm.out_dtype)
    if {name.partition("_")[2] for name in types if name} >= {"ocp", "fnuz"}:
        return "it mixes the OCP and FNUZ encodings, and a device has only one."
    return None
