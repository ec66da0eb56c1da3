"""A sum and its bias are rounded together, once, whichever problem the ranking has."""

import pytest

from cktune import Kernel, KernelKeyBuilder
from cktune.compile import cache
from cktune.runtime.discovery import open_device
from tests.pytorch.samples import (
    PLAIN,
    K,
    N,
    layer_problem,
    patch_always,
    ranking_of,
    taken,
    torch,
    whole,
)
from tests.support import cpu_kernel

ck = pytest.importorskip("cktune.torch")

BIAS = "acc + bias"


def overflowing_layer(**options):
    """On inputs of 32 its sums are 81920, past fp16's range, and its outputs 51680."""
    layer = torch.nn.Linear(K, N, dtype=torch.half, **options).requires_grad_(False)
    layer.weight.fill_(64)
    layer.bias.fill_(-30240)
    return layer


@pytest.mark.parametrize("rows", [8, 5])
@pytest.mark.parametrize("patched", [True, False])
def test_a_sum_past_fp16s_range_is_brought_back_by_its_bias(monkeypatch, patched, rows):
    kernel, layer = cpu_kernel("fp16").id, overflowing_layer()
    x = torch.full((rows, K), 32, dtype=torch.half)
    ranking = ranking_of({layer_problem(8, "fp16"): kernel})
    if patched:
        patch_always(layer, ranking)
    else:
        ck.prepare(ranking)
    monkeypatch.setattr(cache, "compiled", lambda *_: pytest.fail("a request compiled"))
    y = layer(x) if patched else ck.linear(x, layer.weight, layer.bias)
    assert y.unique().tolist() == [51680]
    assert taken() == {(layer_problem(rows, "fp16", epilogue=BIAS), kernel): 1}


def test_a_bf16_sum_keeps_the_bits_that_its_bias_uncovers():
    ck.prepare(ranking_of({layer_problem(8, "bf16"): cpu_kernel("bf16").id}))
    x, weight = torch.ones(8, K).bfloat16(), torch.ones(N, K).bfloat16()
    weight[:, 0] = 1024  # The sum is 1063, which bf16 would round to 1064.
    assert ck.linear(x, weight, -weight[:, 0]).unique().tolist() == [39]


def test_a_bias_that_came_after_patching_leaves_the_call_to_pytorch():
    layer = overflowing_layer()
    bias, layer.bias = layer.bias, None
    patch_always(layer, ranking_of({layer_problem(8, "fp16"): cpu_kernel("fp16").id}))
    layer.bias = bias
    assert layer(torch.full((8, K), 32, dtype=torch.half)).unique().tolist() == [51680]
    assert taken() == {(layer_problem(8, "fp16", epilogue=BIAS), None): 1}


def test_a_negated_bias_is_not_fused_as_it_lies_in_memory():
    ck.prepare(ranking_of({layer_problem(8, epilogue=BIAS): PLAIN}))
    x, weight, bias = whole(8, K), whole(N, K), torch.ones(N)
    assert torch.equal(ck.linear(x, weight, bias), x @ weight.T + 1)
    assert torch.equal(ck.linear(x, weight, torch._neg_view(bias)), x @ weight.T - 1)


@pytest.mark.gpu("sm90")
def test_the_hopper_family_fuses_a_bias_into_a_plain_winner():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without GPU support")
    kernel = Kernel(KernelKeyBuilder().tile(128, 128, 64).build("sm90"))
    ranking = ranking_of({layer_problem(8, "fp16"): kernel.id}, open_device().spec)
    layer = patch_always(overflowing_layer(device="cuda"), ranking)
    for rows in (8, 5):
        x = torch.full((rows, K), 32, dtype=torch.half, device="cuda")
        assert layer(x).unique().tolist() == [51680]
    assert taken() == {(layer_problem(m, "fp16", epilogue=BIAS), kernel.id): 1 for m in (8, 5)}
