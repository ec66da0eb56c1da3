"""A convolution layer's forward pass on cktune's kernel. Its backward pass is PyTorch's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cktune.torch.operators import autocast_type, needs_gradient, needs_pytorch
from cktune.torch.products import Geometry
from cktune.torch.router import Route, Router, router_by_number


def routed_convolution(
    layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None, number: int
) -> Tensor:
    if needs_pytorch(x, weight, bias, number):
        return layer._conv_forward(x, weight, bias)
    padded, geometry = padded_input(layer, x)
    if torch._C._is_any_autocast_enabled():
        padded, weight = padded.to(autocast_type(padded)), weight.to(autocast_type(weight))
        bias = None if bias is None else bias.to(autocast_type(bias))
    router = router_by_number(number)
    route = router.convolution_route(padded, weight, bias, geometry)
    if route.loaded is None:
        route.tally.count += 1
        return layer._conv_forward(x, weight, bias)
    if needs_gradient(padded, weight, bias):
        return _Convolution.apply(padded, weight, bias, geometry, router, route)
    return _convolve(padded, weight, bias, geometry, router, route)


def padded_input(layer: nn.Module, x: Tensor) -> tuple[Tensor, Geometry]:
    """Pads the input where PyTorch does, so that the problem is the one that `capture` saw."""
    padding = layer.padding
    if layer.padding_mode != "zeros":
        x = functional.pad(x, layer._reversed_padding_repeated_twice, mode=layer.padding_mode)
        padding = (0,) * len(layer.kernel_size)
    elif padding == "valid":
        padding = (0,) * len(layer.kernel_size)
    elif padding == "same":
        dilations = for_each_axis(layer, layer.dilation)
        totals = [
            step * (size - 1) for step, size in zip(dilations, layer.kernel_size, strict=True)
        ]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):
            x = functional.pad(x, [side for total in totals[::-1] for side in (0, total % 2)])
    stride, dilation = for_each_axis(layer, layer.stride), for_each_axis(layer, layer.dilation)
    return x, Geometry(stride, for_each_axis(layer, padding), dilation, layer.groups)


def for_each_axis(layer: nn.Module, sizes: Any) -> tuple[int, ...]:
    """Programs also assign a single number, or a list, to a layer's `stride` and the like."""
    return (sizes,) * len(layer.kernel_size) if isinstance(sizes, int) else tuple(sizes)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, router: Router, route: Route
) -> Tensor:
    output = router.run(route, x, weight, bias)
    if output is None:
        return torch.convolution(x, weight, bias, *_aten_arguments(geometry))
    # PyTorch's 1-D convolutions return a contiguous tensor, and callers may `view` it.
    return output.contiguous() if output.dim() == 3 else output


def _aten_arguments(geometry: Geometry) -> tuple[Any, ...]:
    stride, padding, dilation, groups = geometry
    transposed, output_padding = False, [0] * len(stride)
    return stride, padding, dilation, transposed, output_padding, groups


class _Convolution(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        router: Router,
        route: Route,
    ) -> Tensor:
        ctx.geometry = geometry
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias, geometry, router, route)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        gradients = torch.ops.aten.convolution_backward(
            gradient, x, weight, weight.shape[:1], *_aten_arguments(ctx.geometry), wanted
        )
        kept = [
            each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True)
        ]
        return *kept, None, None, None
