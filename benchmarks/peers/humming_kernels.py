"""Humming 0.1.21 as a Python kernel. It compiles each new shape with NVRTC, in a few seconds."""

import json
from functools import cache
from typing import Any

import torch
from humming import ops
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

_ANY_M = 1 << 30


def transformed(b: Tensor, scale_b: Tensor) -> dict[str, Any]:
    """Humming's checkpoints hold int4 as cktune does: the value plus 8, the low nibble first."""
    n, k = b.shape[0], 2 * b.shape[1]
    groups = scale_b.shape[1]
    weight_config = {"dtype": "int4", "group_size": 0 if groups == 1 else k // groups}
    with b.device:
        layer = HummingLayer(n, k, weight_config, torch_dtype=scale_b.dtype)
    layer.load_from_tensors({"weight": b.view(torch.int32), "weight_scale": scale_b})
    layer.transform()
    return {
        "b": layer.weight,
        "scale_b": layer.weight_scale,
        "config": layer.humming_config.to_str(),
    }


def humming(a: Tensor, b: Tensor, c: Tensor, scale_b: Tensor, config: str) -> None:
    ops.humming_gemm(
        layer_config=config,
        tuning_config=_tuning_config(config, a.shape[0]),
        inputs=a,
        weight=b,
        weight_scale=scale_b,
        outputs=c,
        locks=_stream_k_locks(a.device),
    )


@cache
def _tuning_config(config: str, m: int) -> str:
    """What Humming picks for this M. Left to itself, it would compile its pick for every M."""
    return json.dumps([[0, _ANY_M, get_heuristics_config(json.loads(config), shape_m=m)]])


@cache
def _stream_k_locks(device: torch.device) -> Tensor:
    return torch.zeros(ops.get_stream_k_locks_numel(device), dtype=torch.int32, device=device)
