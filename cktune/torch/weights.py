"""A checkpoint's quantised weights, converted once to the operands that kernels take."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from cktune import checkpoints
from cktune.errors import InputError
from cktune.model.plan import ceil_div
from cktune.model.types import DataType
from cktune.model.weights import SCALE_BLOCK
from cktune.providers.torch.quantised import dequantised


class QuantisedWeights(nn.Module):  # type: ignore[misc]
    """A matrix of [N, K] weights, or one for each expert. Make it with a `from_` method.

    Its tensors are buffers, so they move with a model, and compiled code knows that they stay put.
    """

    weight: Tensor
    scales: Tensor
    zeros: Tensor | None
    k_order: Tensor | None
    """Where a checkpoint's groups were scattered along K: the input's columns, in their order."""

    def __init__(
        self,
        weight: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        k_order: Tensor | None = None,
    ) -> None:
        super().__init__()
        buffers = {"weight": weight, "scales": scales, "zeros": zeros, "k_order": k_order}
        for name, tensor in buffers.items():
            self.register_buffer(name, None if tensor is None else torch.as_tensor(tensor).detach())

    @classmethod
    def from_block_fp8(cls, weight: Tensor, weight_scale_inv: Tensor) -> Self:
        """float8_e4m3fn [..., N, K], with a scale for each block of 128 x 128."""
        if not (isinstance(weight, Tensor) and isinstance(weight_scale_inv, Tensor)):
            raise InputError("weight and weight_scale_inv must be tensors.")
        if weight.dtype is not torch.float8_e4m3fn or weight.dim() < 2:
            raise InputError(
                f"weight is {weight.dtype} of shape {tuple(weight.shape)}, "
                "but must be a matrix of torch.float8_e4m3fn."
            )
        blocks = *weight.shape[:-2], *(ceil_div(size, SCALE_BLOCK) for size in weight.shape[-2:])
        if weight_scale_inv.shape != blocks:
            raise InputError(
                f"weight_scale_inv has shape {tuple(weight_scale_inv.shape)}, but blocks of "
                f"{SCALE_BLOCK} x {SCALE_BLOCK} of {tuple(weight.shape)} weights need {blocks}."
            )
        return cls(weight.contiguous(), weight_scale_inv.float().contiguous())

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        weight_g_idx: Tensor | None = None,
    ) -> Self:
        tensors = weight_packed, weight_scale, weight_zero_point, weight_g_idx
        return cls._of(checkpoints.from_compressed_tensors(*tensors, reorder=True))

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor,
        g_idx: Tensor | None = None,
        *,
        version: int = 1,
    ) -> Self:
        """`version` is 1 for the `checkpoint_format` "gptq", and 2 for "gptq_v2"."""
        tensors = qweight, scales, qzeros, g_idx
        return cls._of(checkpoints.from_gptq(*tensors, version=version, reorder=True))

    @classmethod
    def from_awq(cls, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Self:
        return cls._of(checkpoints.from_awq(qweight, scales, qzeros))

    @classmethod
    def from_gpt_oss(cls, blocks: Tensor, scales: Tensor) -> Self:
        return cls._of(checkpoints.from_gpt_oss(blocks, scales))

    @classmethod
    def _of(cls, packed: checkpoints.PackedWeights) -> Self:
        return cls(packed.b, packed.scale_b, packed.zero_b, packed.k_order)

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        """The [..., N, K] weights, in the checkpoint's order."""
        weights = dequantised_weights(self.weight, self.scales, self.zeros, dtype)
        return weights if self.k_order is None else weights[..., self.k_order.argsort()]

    def extra_repr(self) -> str:
        return str(weight_type(self.weight, self.scales))

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.to(dtype)` must not cast fp8 weights or their fp32 scales, so it sees bytes."""
        if self.weight.dtype is not torch.float8_e4m3fn:
            return super()._apply(function, recurse)
        return super()._apply(lambda x: function(x.view(torch.uint8)).view(x.dtype), recurse)


def weight_type(weight: Tensor, scales: Tensor) -> DataType:
    if weight.dtype is not torch.uint8:
        return DataType.FP8
    return DataType.MXFP4 if scales.dtype is torch.uint8 else DataType.INT4


def format_fields(weight: Tensor, scales: Tensor, zeros: Tensor | None) -> dict[str, Any]:
    """The fields of a problem that has such weights."""
    if (b_dtype := weight_type(weight, scales)) is DataType.FP8:
        return {"b_dtype": b_dtype}
    group_size = 2 * weight.shape[-1] // scales.shape[-1]
    return {"b_dtype": b_dtype, "group_size": group_size, "zero_point": zeros is not None}


def logical_shape(weight: Tensor) -> tuple[int, ...]:
    """[..., N, K], where two 4-bit weights share a byte."""
    return *weight.shape[:-1], weight.shape[-1] * (2 if weight.dtype is torch.uint8 else 1)


def dequantised_weights(
    weight: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return dequantised(weight_type(weight, scales), weight, scales, zeros, dtype).to(dtype)
