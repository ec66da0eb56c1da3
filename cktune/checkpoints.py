"""From the packings of 4-bit checkpoints to the operands of cktune's problems.

Each function takes NumPy arrays or PyTorch tensors, and returns the same kind on the same device.
Leading axes, such as the experts', are kept. model/weights.py describes the result.
"""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from cktune.errors import InputError
from cktune.model.types import DataType
from cktune.model.weights import WeightFormat
from cktune.ops.gemm.problem import Problem

Array = Any
"""A NumPy array or a PyTorch tensor."""

_SYMMETRIC_ZERO = 8
_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]  # Its nibbles hold columns 0, 2, 4, 6, 1, 3, 5, 7.


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """The constant operands of a 4-bit GEMM."""

    dtype: DataType
    b: Array
    """uint8 [..., N, K/2]."""
    scale_b: Array
    """[..., N, K/group]."""
    zero_b: Array | None = None
    """uint8, of the scales' shape. None where every zero is 8."""
    k_order: Array | None = None
    """Where the columns were reordered: multiply `x[..., k_order]`, and not `x`."""

    def __post_init__(self) -> None:
        groups = self.scale_b.shape[-1]
        if self.scale_b.shape[:-1] != self.b.shape[:-1] or groups == 0 or self.k % groups:
            weights = *self.b.shape[:-1], self.k
            raise InputError(
                f"The scales come to {tuple(self.scale_b.shape)} and the weights to {weights}, "
                "but each row of weights must have a row of scales that divides it evenly."
            )
        if self.zero_b is not None and self.zero_b.shape != self.scale_b.shape:
            raise InputError(
                f"The zero points come to {tuple(self.zero_b.shape)} and the scales to "
                f"{tuple(self.scale_b.shape)}, but there must be one for each scale."
            )
        if reason := self.format.why_invalid(DataType.FP16, self.k):
            raise InputError(f"These weights are not supported: {reason}.")

    @property
    def n(self) -> int:
        return int(self.b.shape[-2])

    @property
    def k(self) -> int:
        return 2 * int(self.b.shape[-1])

    @property
    def format(self) -> WeightFormat:
        group_size = self.k // int(self.scale_b.shape[-1])
        return WeightFormat(self.dtype, group_size, self.zero_b is not None)

    @property
    def operands(self) -> dict[str, Array]:
        """By the names that `Dispatcher.call` takes."""
        zeros = {} if self.zero_b is None else {"zero_b": self.zero_b}
        return {"b": self.b, "scale_b": self.scale_b, **zeros}

    def problem(self, m: int, dtype: object = None, **fields: Any) -> Problem:
        """Their product with `m` rows of `dtype`: by default int4's scales' type, or else bf16."""
        if dtype is None:
            dtype = self.scale_b.dtype if self.dtype is DataType.INT4 else DataType.BF16
        weights = self.format
        fields |= {"group_size": weights.group_size, "zero_point": weights.zero_point}
        return Problem(m, self.n, self.k, dtype, b_dtype=self.dtype, **fields).checked()


def from_compressed_tensors(
    weight_packed: Array,
    weight_scale: Array,
    weight_zero_point: Array | None = None,
    weight_g_idx: Array | None = None,
    *,
    reorder: bool = False,
) -> PackedWeights:
    """The `pack-quantized` format with four bits. `reorder` is as for `from_gptq`.

    The weights are int32 [N, K/8], the scales [N, K/group], and the zero points int32
    [N/8, K/group]. Contiguous weights are not copied.
    """
    _check("weight_scale", weight_scale)
    b, zeros = _bytes_of("weight_packed", weight_packed), None
    if weight_zero_point is not None:
        _check("weight_zero_point", weight_zero_point, "int32")
        padded = _nibbles(_bytes_of("weight_zero_point", _transposed(weight_zero_point)))
        rows = b.shape[-2]
        zeros = _transposed(padded[..., :rows] if padded.shape[-1] < rows + 8 else padded)
    weights = PackedWeights(DataType.INT4, b, _contiguous(weight_scale), _unless_symmetric(zeros))
    return _grouped_in_order(weights, weight_g_idx, reorder)


def from_gptq(
    qweight: Array,
    scales: Array,
    qzeros: Array,
    g_idx: Array | None = None,
    *,
    version: int = 1,
    reorder: bool = False,
) -> PackedWeights:
    """The weights are int32 [K/8, N], the scales [K/group, N], and the zeros int32 [K/group, N/8].

    `version` is 1 for the `checkpoint_format` "gptq", which stores each zero less one, and 2 for
    "gptq_v2". A `g_idx` that scatters the groups (`desc_act`) is refused unless `reorder` is set.
    The columns are then sorted into groups, and the caller must apply the result's `k_order`.
    """
    if version not in (1, 2):
        raise InputError(f"GPTQ's version is 1 or 2, not {version!r}.")
    _check("qweight", qweight, "int32")
    _check("scales", scales)
    zeros = _nibbles(_bytes_of("qzeros", qzeros))
    if version == 1:
        zeros = (zeros + 1) & 15
    b = _bytes_of("qweight", _transposed(qweight))
    zero_b = _unless_symmetric(_transposed(zeros))
    weights = PackedWeights(DataType.INT4, b, _transposed(scales), zero_b)
    return _grouped_in_order(weights, g_idx, reorder)


def from_awq(qweight: Array, scales: Array, qzeros: Array) -> PackedWeights:
    """AWQ's `gemm` version: int32 [K, N/8], scales [K/group, N] and zeros int32 [K/group, N/8]."""

    def unpacked(name: str, words: Array) -> Array:
        nibbles = _nibbles(_bytes_of(name, words))
        by_word = nibbles.reshape(*nibbles.shape[:-1], -1, 8)
        return _transposed(by_word[..., _AWQ_NIBBLE_OF_COLUMN].reshape(nibbles.shape))

    _check("scales", scales)
    values, zeros = unpacked("qweight", qweight), unpacked("qzeros", qzeros)
    if values.shape[-1] % 2:
        raise InputError(f"qweight has {values.shape[-1]} rows, but K must be even.")
    zero_b = _unless_symmetric(zeros)
    return PackedWeights(DataType.INT4, _packed(values), _transposed(scales), zero_b)


def from_gpt_oss(blocks: Array, scales: Array) -> PackedWeights:
    """MXFP4: uint8 [..., N, K/32, 16] and uint8 [..., N, K/32]. Nothing contiguous is copied."""
    _check("blocks", blocks, "uint8")
    _check("scales", scales, "uint8")
    if tuple(blocks.shape) != (*scales.shape, 16):
        raise InputError(
            f"blocks has shape {tuple(blocks.shape)} and scales {tuple(scales.shape)}, "
            "but there must be 16 bytes for each scale."
        )
    b = _contiguous(blocks).reshape(*blocks.shape[:-2], -1)
    return PackedWeights(DataType.MXFP4, b, _contiguous(scales))


def _grouped_in_order(weights: PackedWeights, g_idx: Array | None, reorder: bool) -> PackedWeights:
    """`g_idx` names each column's group."""
    if g_idx is None:
        return weights
    group_size = weights.format.group_size
    in_order = [column // group_size for column in range(weights.k)]
    if (groups := g_idx.tolist()) == in_order:
        return weights
    if g_idx.ndim != 1 or sorted(groups) != in_order:
        raise InputError(
            f"g_idx must be one list that puts {group_size} of the {weights.k} columns "
            "in each group."
        )
    if not reorder:
        raise InputError(
            "g_idx scatters each group's columns along K. Pass reorder=True, and multiply "
            "x[..., k_order] in place of x."
        )
    order = sorted(range(weights.k), key=groups.__getitem__)
    library = _library(weights.b)
    k_order = np.asarray(order) if library is np else library.tensor(order, device=weights.b.device)
    b = _packed(_nibbles(weights.b)[..., k_order])
    return PackedWeights(weights.dtype, b, weights.scale_b, weights.zero_b, k_order)


def _unless_symmetric(zeros: Array | None) -> Array | None:
    """Kernels without zero points read less."""
    return None if zeros is None or bool((zeros == _SYMMETRIC_ZERO).all()) else zeros


def _library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def _check(name: str, array: Array, dtype: str | None = None) -> None:
    torch = sys.modules.get("torch")
    if not (isinstance(array, np.ndarray) or (torch and isinstance(array, torch.Tensor))):
        raise InputError(f"{name} is a {type(array).__name__}, not an array or a tensor.")
    if array.ndim < 2 or 0 in array.shape:
        raise InputError(f"{name} has shape {tuple(array.shape)}, and must be a matrix.")
    if dtype and (found := str(array.dtype).removeprefix("torch.")) != dtype:
        raise InputError(f"{name} is {found}, not {dtype}.")


def _contiguous(array: Array) -> Array:
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array.contiguous()


def _transposed(matrices: Array) -> Array:
    return _contiguous(matrices.swapaxes(-1, -2))


def _bytes_of(name: str, words: Array) -> Array:
    """The bytes of int32 words, lowest first."""
    _check(name, words, "int32")
    # Flat, since PyTorch cannot view a last axis of length one whose stride is not one.
    flat = _contiguous(words).reshape(-1).view(_library(words).uint8)
    return flat.reshape(*words.shape[:-1], -1)


def _nibbles(packed: Array) -> Array:
    """One to a byte, the low one first."""
    pairs = _library(packed).stack([packed & 15, packed >> 4], -1)
    return pairs.reshape(*packed.shape[:-1], -1)


def _packed(nibbles: Array) -> Array:
    return _contiguous(nibbles[..., 0::2] | nibbles[..., 1::2] << 4)
