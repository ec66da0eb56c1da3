"""Live calls of PyTorch's operators, described so that `aten` can read them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from cktune.model.cells import UnsupportedError
from cktune.model.problems import AnyProblem
from cktune.model.reading import ProblemReading, Reading
from cktune.model.types import Scale
from cktune.ops.gemm.problem import Problem
from cktune.ops.gemm.reading import Gemm
from cktune.workloads.formats import aten

OWN_OPERATORS: dict[Any, Callable[..., AnyProblem]] = {}
"""`cktune.torch` lists its quantised and grouped operators here, each with its calls' problems."""


@cache
def is_composite(operator: Any) -> bool:
    """Whether it is only a recipe for calling other operators."""
    import torch

    has = torch._C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    is_known = torch._C._dispatch_has_kernel(name)
    return is_known and has(name, "CompositeImplicitAutograd") and not has(name, "CPU")


def read(
    operator: Any, arguments: Sequence[Any], options: Mapping[str, Any], result: Any
) -> list[Reading]:
    if problem_of_call := OWN_OPERATORS.get(operator):
        return [_reading_of(problem_of_call(*arguments))] if result.numel() else []
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten" or not aten.is_read(name):
        if aten.may_hide_products(name):
            raise UnsupportedError(aten.HIDDEN_PRODUCT)
        return []
    if _escapes_autocast(arguments[0]):
        raise UnsupportedError(
            "autocast does not apply on `meta`. Capture the model in the type that it runs in."
        )
    names = (argument.name for argument in operator._schema.arguments)
    given = dict(zip(names, arguments, strict=False)) | dict(options) | {"out": result}
    described = {argument: _described(value) for argument, value in given.items()}
    return aten.read(name, described, _backend(arguments[0]))


def _reading_of(problem: AnyProblem) -> Reading:
    if not isinstance(problem, Problem):
        return ProblemReading(problem, problem.dtype.value)
    gemm = Gemm(
        m=problem.m,
        n=problem.n,
        k=problem.k,
        dtype=problem.dtype.value,
        b_dtype=problem.b_dtype.value,
        out_dtype=problem.out_dtype.value,
        bias=bool(problem.epilogue),
        scale="block" if problem.scale is Scale.BLOCK else None,
        scale_order=problem.scale_order.value,
        group_size=problem.group_size,
        zero_point=problem.zero_point,
    )
    return gemm.checked()


def is_channels_last(x: Any, weight: Any) -> bool:
    """PyTorch convolves with channels last if either operand is stored that way."""
    return any(aten.has_channels_last(each.shape, each.stride()) for each in (x, weight))


def _described(value: Any) -> Any:
    import torch

    if isinstance(value, list):
        return [_described(item) for item in value]
    if isinstance(value, torch.dtype):
        return str(value)
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout is not torch.strided or value.is_nested:
        raise UnsupportedError(aten.NOT_DENSE)
    return aten.Tensor(tuple(value.shape), value.stride(), str(value.dtype))


def _escapes_autocast(operand: Any) -> bool:
    import torch

    if not (operand.is_meta and operand.dtype is torch.float32):
        return False
    with torch.overrides.enable_reentrant_dispatch():  # This brings back the caller's settings.
        return any(map(torch.is_autocast_enabled, ("cpu", "cuda")))


def _backend(operand: Any) -> aten.Backend:
    is_cpu = operand.device.type == "cpu"
    return aten.Backend(is_cpu, not is_cpu and _allows_tf32(), _convolves_in_tf32(operand))


def _allows_tf32() -> bool:
    """PyTorch refuses to show its older switch once the newer one has been used."""
    import torch

    settings = torch.backends.cuda.matmul
    precision = getattr(settings, "fp32_precision", None)
    return bool(precision == "tf32" if precision else settings.allow_tf32)


def _convolves_in_tf32(x: Any) -> bool:
    """cuDNN may, by default. cktune's convolutions and their baseline are in full fp32."""
    import torch

    if not x.is_cuda or torch.version.hip:
        return False
    cudnn = torch.backends.cudnn
    precision = getattr(getattr(cudnn, "conv", None), "fp32_precision", None)
    return bool(precision == "tf32" if precision else cudnn.allow_tf32)
