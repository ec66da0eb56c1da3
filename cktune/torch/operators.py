"""`linear` and `matmul`: the custom operators, their derivatives, and a fast path around them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter, functional

from cktune.torch.router import SHARED, router_by_number

# A kernel is chosen inside the operator, from real sizes. So a compiled graph has no guard on
# what was tuned, and one with dynamic shapes serves them all.
_library = torch.library.Library("cktune", "DEF")
_library.define(
    "linear(Tensor input, Tensor weight, Tensor? bias=None, int router=0) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
_library.define(
    "matmul(Tensor input, Tensor other, int router=0) -> Tensor", tags=torch.Tag.pt2_compliant_tag
)
_library.define(
    "linear_if_graphed(Tensor input, Tensor weight, Tensor? bias, int router) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
_LINEAR, _MATMUL = torch.ops.cktune.linear.default, torch.ops.cktune.matmul.default


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, on a kernel that `prepare` or `patch` has loaded."""
    return routed_linear(input, weight, bias, SHARED)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`torch.matmul`, on a kernel that `prepare` or `patch` has loaded."""
    if needs_pytorch(input, other, None, SHARED):
        return torch.matmul(input, other)
    if _needs_operator(input, other, None):
        return _MATMUL(input, other, SHARED)
    output = router_by_number(SHARED).matmul(input, other)
    return torch.matmul(input, other) if output is None else output


def routed_linear(x: Tensor, weight: Tensor, bias: Tensor | None, router: int) -> Tensor:
    if is_ordinary_eager_mode():  # The usual call, in as few Python calls as it can take.
        owner = router_by_number(router)
        if route := owner.plain_route(x, weight, bias):
            if is_grad_enabled() and needs_gradient(x, weight, bias):
                return _LINEAR(x, weight, bias, router)
            if route.direct and (output := route.direct(x, weight, bias)) is not None:
                return output
            output = owner.run(route, x, weight, bias)
            return functional.linear(x, weight, bias) if output is None else output
    if needs_pytorch(x, weight, bias, router):
        return functional.linear(x, weight, bias)
    if _needs_operator(x, weight, bias):
        return _LINEAR(x, weight, bias, router)
    output = router_by_number(router).linear(x, weight, bias)
    return functional.linear(x, weight, bias) if output is None else output


def linear_if_graphed(x: Tensor, weight: Tensor, bias: Tensor | None, router: int) -> Tensor:
    """For code that is being compiled: cktune's operator if Inductor will make CUDA graphs."""
    if needs_pytorch(x, weight, bias, router):
        return functional.linear(x, weight, bias)
    return torch.ops.cktune.linear_if_graphed.default(x, weight, bias, router)


def _decompose_linear_if_graphed(
    x: Tensor, weight: Tensor, bias: Tensor | None, router: int
) -> Tensor:
    """Dynamo traces before `torch.compile`'s mode takes effect, and this is expanded after."""
    from torch._inductor import config

    if config.triton.cudagraphs:
        return _LINEAR(x, weight, bias, router)
    return functional.linear(x, weight, bias)


def needs_pytorch(a: Tensor, b: Tensor, bias: Tensor | None, router: int) -> bool:
    """Whether only PyTorch can handle the call. If so, the call is counted as PyTorch's."""
    reason = why_needs_pytorch(a, b, bias)
    if reason and not is_dynamo_compiling():
        router_by_number(router).count_fallback(reason)
    return reason is not None


def why_needs_pytorch(a: Tensor, b: Tensor, bias: Tensor | None) -> str | None:
    """The feature of the call that works only with PyTorch's own operators, if any."""
    if not (_is_plain(a) and _is_plain(b) and (bias is None or _is_plain(bias))):
        return "an operand is not a plain, dense tensor on a CPU or GPU"
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "it is under a torch.func transform or forward-mode autograd"
    if is_dynamo_compiling():
        return None
    if _len_torch_dispatch_stack() or _is_tracing():
        return "it is being traced or captured"
    return None


def is_ordinary_eager_mode() -> bool:
    """Whether no mode is on that `why_needs_pytorch` or `_needs_operator` would object to."""
    return not (
        is_dynamo_compiling()
        or _is_any_autocast_enabled()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _is_tracing()
    )


def _is_plain(tensor: Tensor) -> bool:
    kind = type(tensor)
    if not ((kind is Tensor or kind is Parameter) and (tensor.is_cuda or tensor.is_cpu)):
        return False
    return tensor.layout == torch.strided and not tensor.is_nested


def _needs_operator(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    """PyTorch's dispatcher takes microseconds, so a call that has no use for it skips it."""
    if is_dynamo_compiling() or _is_any_autocast_enabled():
        return True
    return needs_gradient(a, b, bias)


def needs_gradient(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    return bool(
        is_grad_enabled()
        and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad))
    )


def needs_any_gradient(*tensors: Tensor | None) -> bool:
    return is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _run_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, router: int = SHARED
) -> Tensor:
    output = router_by_number(router).linear(x, weight, bias)
    return _as_output(functional.linear(x, weight, bias)) if output is None else output


def _run_matmul(a: Tensor, b: Tensor, router: int = SHARED) -> Tensor:
    output = router_by_number(router).matmul(a, b)
    return _as_output(torch.matmul(a, b)) if output is None else output


def _as_output(tensor: Tensor) -> Tensor:
    """Compiled code relies on the strides, and autograd forbids changing a view in place."""
    return tensor.contiguous().detach()


def _fake_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, router: int = SHARED
) -> Tensor:
    return x.new_empty(functional.linear(x, weight, bias).shape)


def _fake_matmul(a: Tensor, b: Tensor, router: int = SHARED) -> Tensor:
    return a.new_empty(torch.matmul(a, b).shape)


def _autocast(operator: Callable[..., Tensor], kind: str, *arguments: Any) -> Tensor:
    """`torch.library.register_autocast` would fix the type, which is the caller's choice."""
    cast = [
        each.to(autocast_type(each)) if isinstance(each, Tensor) else each for each in arguments
    ]
    with torch.autocast(kind, enabled=False):
        return operator(*cast)


def autocast_type(tensor: Tensor) -> torch.dtype:
    """The type in which PyTorch would multiply it."""
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    if eligible and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def as_autocast(tensor: Tensor) -> Tensor:
    """Autocast does not apply on `meta`."""
    return tensor if tensor.is_meta else tensor.to(autocast_type(tensor))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Each operand is kept only for the other's gradient: a frozen layer holds no activation."""
    a, b, *_, ctx.router = inputs
    ctx.shapes = [each.shape for each in inputs if isinstance(each, Tensor)]
    ctx.b_is_transposed = b.dim() == 2 and not b.is_contiguous() and b.T.is_contiguous()
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The same problems as in PyTorch's own backward pass, which are those that `capture` saw."""
    x, weight = ctx.saved_tensors
    for_x = for_weight = for_bias = None
    if any(ctx.needs_input_grad[2:3]):
        for_bias = gradient.sum_to_size(ctx.shapes[2])
    if len(ctx.shapes[1]) == 1:
        gradient = gradient.unsqueeze(-1)
    if weight is not None:
        for_x = _MATMUL(gradient, _rows(weight).conj(), ctx.router)
    if x is not None and ctx.b_is_transposed:  # The gradient is laid out as the weight is.
        for_weight = _MATMUL(_rows(x).mH, _rows(gradient), ctx.router).T
    elif x is not None:
        for_weight = _MATMUL(_rows(gradient).T, _rows(x).conj(), ctx.router).view(ctx.shapes[1])
    return for_x, for_weight, for_bias, None


def _matmul_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    for_a = for_b = None
    # A vector is a matrix of one row on the left, and of one column on the right.
    left, right = ctx.shapes
    if len(right) == 1:
        gradient, right = gradient.unsqueeze(-1), (*right, 1)
    if len(left) == 1:
        gradient, left = gradient.unsqueeze(-2), (1, *left)
    if b is not None:
        for_a = _MATMUL(gradient, b.view(right).mH, ctx.router)
        for_a = for_a.sum_to_size(left).view(ctx.shapes[0])
    if a is not None:
        a, gradient = (_rows(a), _rows(gradient)) if len(right) == 2 else (a.view(left), gradient)
        for_b = _MATMUL(a.mH, gradient, ctx.router).sum_to_size(right).view(ctx.shapes[1])
    return for_a, for_b, None


def _register(
    operator: Any, run: Callable[..., Any], fake: Callable[..., Any], backward: Callable[..., Any]
) -> None:
    _library.impl(operator, run, "CompositeExplicitAutograd")
    for kind in ("cpu", "cuda"):
        _library.impl(operator, partial(_autocast, operator, kind), f"Autocast{kind.upper()}")
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_autograd(operator, backward, setup_context=_save, lib=_library)


_library.impl("linear_if_graphed", _decompose_linear_if_graphed, "CompositeImplicitAutograd")
_register(_LINEAR, _run_linear, _fake_linear, _linear_backward)
_register(_MATMUL, _run_matmul, _fake_matmul, _matmul_backward)
