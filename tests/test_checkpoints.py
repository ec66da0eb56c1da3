"""Words for GPTQ and AWQ are packed here, and those of compressed-tensors by that package."""

import numpy as np
import pytest

from cktune import Dispatcher, InputError, checkpoints
from tests import quantised

N, K, GROUP = 24, 256, 64
generator = np.random.default_rng(0)
VALUES = generator.integers(0, 16, (K, N))
ZEROS = generator.integers(1, 16, (K // GROUP, N))
SCALES = generator.choice(np.float16([0.5, 1, 2]), (K // GROUP, N))
IN_ORDER = np.arange(K) // GROUP


def words(nibbles, order=range(8)):
    """Along the last axis. Nibble i of a word holds element order[i] of its eight."""
    packed = sum(nibbles[..., element::8] << 4 * i for i, element in enumerate(order))
    return packed.astype(np.uint32).view(np.int32)


def dense(groups=IN_ORDER):
    return ((VALUES - ZEROS[groups]) * SCALES[groups].astype(float)).T


def dequantised(weights):
    arrays = {name: np.asarray(x) for name, x in weights.operands.items()}
    return quantised.weights(weights.problem(1, "fp16"), arrays)


@pytest.fixture(params=["numpy", "torch"])
def array(request):
    return np.asarray if request.param == "numpy" else pytest.importorskip("torch").from_numpy


@pytest.mark.parametrize("version", [1, 2])
def test_gptq(array, version):
    stored = words(VALUES.T).T.copy(), SCALES, words(ZEROS - (version == 1)), IN_ORDER
    weights = checkpoints.from_gptq(*map(array, stored), version=version)
    np.testing.assert_array_equal(dequantised(weights), dense())
    assert weights.k_order is None


def test_symmetric_gptq_needs_no_zero_points():
    sevens = words(np.full_like(ZEROS, 7))
    assert checkpoints.from_gptq(words(VALUES.T).T, SCALES, sevens).zero_b is None


def test_scattered_groups_are_refused_or_sorted(array):
    groups = np.random.default_rng(1).permutation(IN_ORDER)
    stored = list(map(array, (words(VALUES.T).T.copy(), SCALES, words(ZEROS - 1), groups)))
    with pytest.raises(InputError, match="reorder=True"):
        checkpoints.from_gptq(*stored)
    weights = checkpoints.from_gptq(*stored, reorder=True)
    order = np.asarray(weights.k_order)
    np.testing.assert_array_equal(dequantised(weights), dense(groups)[:, order])


def test_awq(array):
    order = 0, 2, 4, 6, 1, 3, 5, 7
    weights = checkpoints.from_awq(*map(array, (words(VALUES, order), SCALES, words(ZEROS, order))))
    np.testing.assert_array_equal(dequantised(weights), dense())


def test_gpt_oss_keeps_its_experts(array):
    blocks = np.random.default_rng(2).integers(0, 256, (3, N, 2, 16), np.uint8)
    scales = np.random.default_rng(3).integers(125, 130, (3, N, 2), np.uint8)
    codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(3, N, 2, 32)
    expected = np.ldexp(quantised.E2M1[codes], scales[..., None].astype(int) - 127)
    weights = checkpoints.from_gpt_oss(array(blocks), array(scales))
    np.testing.assert_array_equal(dequantised(weights), expected.reshape(3, N, 64))


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ((words(VALUES.T).T, SCALES.T, words(ZEROS)), "each row of weights must have a row"),
        ((words(VALUES.T).T, SCALES[:3], words(ZEROS)), "divides it evenly"),
        ((words(VALUES.T).T, SCALES, words(ZEROS)[:2]), "one for each scale"),
        ((VALUES, SCALES, words(ZEROS)), "qweight is int64, not int32"),
        ((words(VALUES.T).T, SCALES, words(ZEROS), IN_ORDER // 2), "puts 64 of the 256 columns"),
    ],
)
def test_tensors_that_do_not_belong_together_are_refused(stored, cause):
    with pytest.raises(InputError, match=cause):
        checkpoints.from_gptq(*stored)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_compressed_tensors_gives_the_product_of_its_own_dequantised_weights(symmetric, group_size):
    torch = pytest.importorskip("torch")
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    torch.manual_seed(0)
    weight = (torch.randn(21, K) + 0.5).bfloat16()  # N is no multiple of 8, so zeros are padded.
    arguments = QuantizationArgs(num_bits=4, symmetric=symmetric, group_size=group_size)
    groups = weight.reshape(21, -1, group_size if group_size > 0 else K)
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    stored = PackedQuantizationCompressor.compress(state, scheme)
    theirs = PackedQuantizationCompressor.decompress(stored, scheme)["weight"]

    del stored["weight_shape"]
    weights = checkpoints.from_compressed_tensors(**stored)
    assert weights.format.zero_point is not symmetric
    x = torch.cat([torch.eye(K), torch.randn(5, K)]).bfloat16()
    c = torch.empty(len(x), 21, dtype=torch.bfloat16)
    Dispatcher(device="cpu").call(weights.problem(len(x)), a=x, c=c, **weights.operands)
    assert torch.equal(c[:K], theirs.T)
    torch.testing.assert_close(c, (x.double() @ theirs.double().T).bfloat16())
