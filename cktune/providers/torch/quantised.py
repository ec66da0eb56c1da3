"""Quantised GEMMs as the calls that a PyTorch program would make."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from cktune.model.arch import Backend
from cktune.model.fusion import BIAS
from cktune.model.plan import Slot
from cktune.model.types import DataType, Layout, Scale, ScaleOrder
from cktune.model.weights import SCALE_BLOCK
from cktune.ops.gemm.problem import Problem
from cktune.providers.torch.eager import EagerProgram
from cktune.runtime.device import Device

_PACKED_GROUPS = 32, 64, 128, 256
_PACKED_K_TILES = 8  # Tiles of 16 weights that lie together, so that a thread loads 16 bytes.
# That kernel reads the weights again for every 16 rows, so beyond this dequantising is faster.
_MOST_PACKED_ROWS = 128
_LEAST_INT_MM_ROWS = 32  # On a GPU it refuses 16 or fewer.
_WIDE_OUTPUTS = DataType.FP16, DataType.BF16, DataType.FP32


class Method(Enum):
    """Each value is the method's label in tables."""

    BLOCK_SCALED_MM = "_scaled_mm"
    PACKED_INT4_MM = "_weight_int4pack_mm"
    INT_MM = "_int_mm, then its scales"
    DEQUANTISED = "dequantising for every call"


def method_for(problem: Problem, device: Device) -> Method | None:
    """PyTorch's fastest way to compute it, if it is quantised and PyTorch has a sensible one."""
    on_cpu = device.backend is Backend.CPU
    if problem.weight_format:
        if problem.out_dtype is not problem.dtype:
            return None
        is_packed = device.backend is Backend.CUDA and _suits_packed_int4_mm(problem)
        return Method.PACKED_INT4_MM if is_packed else Method.DEQUANTISED
    if not (_is_plain(problem) and problem.out_dtype in _WIDE_OUTPUTS):
        return None
    if problem.scale is Scale.BLOCK and on_cpu:
        return Method.DEQUANTISED
    if problem.scale is Scale.BLOCK:
        is_possible = has_block_scaled_mm(torch.device("cuda", device.index))
        return Method.BLOCK_SCALED_MM if is_possible and suits_block_scaled_mm(problem) else None
    if problem.dtype is DataType.INT8 and problem.scale is not Scale.NONE:
        is_aligned = problem.layout is Layout.RCR and problem.n % 8 == problem.k % 8 == 0
        return Method.INT_MM if on_cpu or is_aligned else None
    return None


def _is_plain(problem: Problem) -> bool:
    scalars = problem.batch, problem.alpha, problem.beta
    return scalars == (1, 1, 0) and problem.epilogue in ("", BIAS)


def _is_tight(problem: Problem) -> bool:
    return problem.layout is Layout.RCR and problem.lda == problem.ldb == problem.k


def _suits_packed_int4_mm(problem: Problem) -> bool:
    """It takes a zero point as a bf16 offset, which would round each weight a second time."""
    return (
        (problem.dtype, problem.b_dtype) == (DataType.BF16, DataType.INT4)
        and problem.group_size in _PACKED_GROUPS
        and not problem.zero_point
        and problem.m <= _MOST_PACKED_ROWS
        and problem.n % 8 == problem.k % (16 * _PACKED_K_TILES) == 0
        and _is_plain(problem)
        and _is_tight(problem)
    )


def has_block_scaled_mm(device: torch.device) -> bool:
    """cuBLASLt has such kernels for Hopper alone, from CUDA 12.9."""
    if device.type != "cuda" or not torch.version.cuda:
        return False
    version = tuple(map(int, torch.version.cuda.split(".")[:2]))
    return version >= (12, 9) and torch.cuda.get_device_capability(device)[0] == 9


def suits_block_scaled_mm(problem: Problem) -> bool:
    """cuBLASLt reads both operands' scales in lines of 16 bytes."""
    return (
        problem.dtype is problem.b_dtype is DataType.FP8
        and problem.scale_order is ScaleOrder.MK
        and problem.m % 4 == problem.k % (4 * SCALE_BLOCK) == problem.n % 16 == 0
        and _is_tight(problem)
    )


def dequantised(
    weight_type: DataType, weights: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The [..., N, K] weights of a `WeightFormat`, each rounded once to `dtype`."""
    if weight_type is DataType.FP8:
        rows = scales.repeat_interleave(SCALE_BLOCK, -2)[..., : weights.shape[-2], :]
        return _scaled_along_k(weights, rows).to(dtype)
    nibbles = torch.stack((weights & 15, weights >> 4), -1).view(*scales.shape, -1)
    if weight_type is DataType.INT4:
        centred = nibbles.to(dtype) - (8 if zeros is None else zeros.unsqueeze(-1))
        return (centred * scales.unsqueeze(-1)).flatten(-2)
    # The e2m1 codes stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6: three straight lines.
    codes = (nibbles & 7).float()
    sizes = torch.maximum(torch.maximum(codes / 2, codes - 2), 2 * codes - 8)
    factors = scales.view(torch.float8_e8m0fnu).float().unsqueeze(-1)
    return (torch.where(nibbles < 8, sizes, -sizes) * factors).flatten(-2).to(dtype)


def _scaled_along_k(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * scales.repeat_interleave(SCALE_BLOCK, -1)[..., : values.shape[-1]]


def dequantised_block_product(
    a: Tensor, scale_a: Tensor, weights: Tensor, scales: Tensor
) -> Tensor:
    """In fp32, for `weights` of [N, K]."""
    b = dequantised(DataType.FP8, weights, scales, None, torch.float32)
    return _scaled_along_k(a, scale_a) @ b.T


def packed_for_int4_mm(constants: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """PyTorch packs from the high nibble first, and takes scales and offsets as [K/group, N, 2]."""
    b, scales = constants["b"], constants["scale_b"].T
    return {
        "weights": torch._convert_weight_to_int4pack(b << 4 | b >> 4, _PACKED_K_TILES),
        "scales": torch.stack((scales, torch.zeros_like(scales)), -1).contiguous(),
    }


class QuantisedProgram:
    """Called with the operands by slot, it returns a result that PyTorch allocates.

    For `PACKED_INT4_MM`, B's slot holds what `packed_for_int4_mm` returned.
    """

    def __init__(self, device: torch.device, problem: Problem, method: Method) -> None:
        self._problem, self._method = problem, method
        self._slots = {operand.name: operand.slot for operand in problem.operands}
        self._dense_program = EagerProgram(torch, device, problem)

    def __call__(self, tensors: Mapping[int, Any]) -> Tensor:
        problem, named = self._problem, {x: tensors[slot] for x, slot in self._slots.items()}
        if self._method is Method.DEQUANTISED and problem.weight_format:
            stored = named["b"], named["scale_b"], named.get("zero_b")
            b = dequantised(problem.b_dtype, *stored, named["a"].dtype)
            return self._dense_program({**tensors, Slot.B: b.mT})
        product = self._product(named)
        if "bias" in named:
            product += named["bias"]
        return product.to(named["c"].dtype)

    def _product(self, operands: Mapping[str, Any]) -> Tensor:
        a, b, scale_b = operands["a"], operands["b"], operands["scale_b"]
        if self._method is Method.PACKED_INT4_MM:
            return torch._weight_int4pack_mm(a, b["weights"], self._problem.group_size, b["scales"])
        scale_a = operands["scale_a"]
        if self._method is Method.BLOCK_SCALED_MM:
            return torch._scaled_mm(a, b, scale_a, scale_b.T, out_dtype=operands["c"].dtype)
        if self._method is Method.DEQUANTISED:
            return dequantised_block_product(a, scale_a, b.T, scale_b)
        rows = a.shape[0]
        if a.is_cuda and rows < _LEAST_INT_MM_ROWS:
            a = torch.nn.functional.pad(a, (0, 0, 0, _LEAST_INT_MM_ROWS - rows))
        return (torch._int_mm(a, b)[:rows] * scale_a).mul_(scale_b)
