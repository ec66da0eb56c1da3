"""`quantised_linear` and `block_scaled_mm`, on the CPU's kernels and without any."""

import os

import pytest

import cktune
from cktune import InputError, KernelSet, Problem, Registry
from tests.own_kernels import write_python_set
from tests.pytorch.samples import int4_weights, picked_ranking, ranking_of, served, torch, whole

ck = pytest.importorskip("cktune.torch")
functional = torch.nn.functional

M, N, K = 6, 24, 128
BF16 = {"dtype": torch.bfloat16}
INT4 = Problem(M, N, K, "bf16", b_dtype="int4", group_size=32)
BLOCK = Problem(M, 130, 200, "fp8", out_dtype="bf16", scale="block")


def prepare(*problems):
    ck.prepare(picked_ranking(*problems))


def fp8_weights():
    values, scales = whole(130, 200, dtype=torch.float32), 2.0 ** whole(2, 2)
    exact = values * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :200]
    return ck.QuantisedWeights.from_block_fp8(values.to(torch.float8_e4m3fn), scales), exact


@pytest.mark.parametrize("compiles", [False, True])
def test_four_bit_weights_give_the_exact_product_with_and_without_a_kernel(compiles):
    torch.compiler.reset()
    weights, exact = int4_weights(N, K)
    prepare(INT4)
    linear = ck.quantised_linear
    if compiles:
        linear = torch.compile(linear, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, bias in (((2, 3), None), ((4,), whole(N, **BF16)), ((50,), None)):
        x = whole(*shape, K, **BF16)
        expected = functional.linear(x.float(), exact, None if bias is None else bias.float())
        assert torch.equal(linear(x, weights, bias), expected.bfloat16())
    assert {problem.m for problem in served()} == {M, 4}


def test_gptqs_scattered_groups_and_zero_points_are_applied():
    codes, zeros, groups = (
        torch.randint(16, (K, N)),
        torch.randint(1, 16, (4, N)),
        torch.randperm(K),
    )
    scales, g_idx = 2.0 ** whole(4, N, **BF16), groups // 32

    def packed(nibbles):
        return (nibbles.unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int()

    weights = ck.QuantisedWeights.from_gptq(packed(codes.T).T, scales, packed(zeros - 1), g_idx)
    exact, x = (codes - zeros[g_idx]) * scales[g_idx].float(), whole(M, K, **BF16)
    assert torch.equal(weights.dequantised(torch.bfloat16).float(), exact.T)
    assert torch.equal(ck.quantised_linear(x, weights), (x.float() @ exact).bfloat16())


def test_gradients_reach_the_input_and_the_bias():
    (weights, exact), gradient = int4_weights(N, K), whole(M, N, **BF16)
    prepare(INT4)
    x, bias = (whole(*shape, **BF16).requires_grad_() for shape in ((M, K), (N,)))
    ck.quantised_linear(x, weights, bias).backward(gradient)
    assert torch.equal(x.grad, (gradient.float() @ exact).bfloat16())
    assert torch.equal(bias.grad, gradient.sum(0))
    assert len(served()) == 1


@pytest.mark.parametrize("has_kernel", [False, True])
def test_block_fp8_weights_keep_their_types_and_take_quantised_activations(has_kernel):
    weights, exact = fp8_weights()
    torch.nn.Sequential(weights).to(torch.bfloat16)
    if has_kernel:
        prepare(BLOCK)
    x = torch.randn(M, 200, **BF16) * torch.tensor([1.0] * 128 + [50.0] * 72, **BF16)
    expected = x.float() @ exact.T
    found = ck.quantised_linear(x, weights)
    assert (found - expected).norm() / expected.norm() < 0.04
    assert served() == ({BLOCK: 1} if has_kernel else {})
    compiled = torch.compile(ck.quantised_linear, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x, weights), found)


def test_the_operators_pass_pytorchs_checks():
    weights, fp8 = int4_weights(N, K)[0], fp8_weights()[0]
    x = whole(M, K, **BF16).requires_grad_()
    torch.library.opcheck(
        torch.ops.cktune.four_bit_linear, (x, weights.weight, weights.scales, None, None, 0)
    )
    a, scale_a = whole(M, 200).to(torch.float8_e4m3fn), torch.ones(M, 2)
    arguments = a, scale_a, fp8.weight, fp8.scales, None, torch.float16, 0
    torch.library.opcheck(torch.ops.cktune.block_scaled_mm, arguments, test_utils="test_faketensor")


def test_a_ranking_that_the_baseline_leads_still_gives_a_kernel():
    ck.prepare(ranking_of({INT4: "vendor"}))
    ck.quantised_linear(whole(M, K, **BF16), int4_weights(N, K)[0])
    assert served() == {INT4: 1}


def test_a_kernel_that_repacks_does_so_once_for_each_set_of_weights(tmp_path, monkeypatch):
    top = (
        "def halved(b, scale_b): os.environ['REPACKS'] += 'x'; return {'b': b & 15, 'odd': b >> 4}"
    )
    body = """
    values = torch.stack((b, named["odd"]), -1).flatten(1).float() - 8
    c.copy_(a.float() @ (values * named["scale_b"].repeat_interleave(32, 1)).bfloat16().float().T)
    """
    path = write_python_set(tmp_path, body, top, dtype="bf16", b_dtype="int4", prepare="halved")
    registry = Registry()
    registry.register_set(KernelSet.load(path))
    monkeypatch.setattr(Registry, "default", lambda: registry)
    monkeypatch.setenv("REPACKS", "")
    ck.prepare(ranking_of({INT4: "user_product_bf16_rcr_b-int4"}))
    monkeypatch.setenv("REPACKS", "")
    layers, x = [int4_weights(N, K) for _ in range(2)], whole(M, K, **BF16)
    for weights, exact in layers * 3:
        assert torch.equal(ck.quantised_linear(x, weights), (x.float() @ exact.T).bfloat16())
    assert (served(), os.environ["REPACKS"]) == ({INT4: 6}, "xx")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_capture_has_the_problems_that_these_calls_and_pytorchs_int4_call_need(device):
    weights, fp8 = int4_weights(N, K)[0].to(device), fp8_weights()[0].to(device)
    x, scales = torch.ones(M, 200, device=device, **BF16), torch.ones(4, 32, 2, **BF16)
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.ones(32, K, dtype=torch.int32), 1)
    with cktune.capture() as captured:
        ck.quantised_linear(x[:, :K], weights)
        ck.quantised_linear(x, fp8)
        torch._weight_int4pack_mm_for_cpu(torch.ones(M, K, **BF16), packed, 32, scales)
    pytorchs = Problem(M, 32, K, "bf16", b_dtype="int4", group_size=32)
    assert captured.problems == {INT4: 1, BLOCK: 1, pytorchs: 1}


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda w, f: ck.quantised_linear(whole(M, 64, **BF16), w), r"\(6, 64\).*\(24, 128\)"),
        (lambda w, f: ck.quantised_linear(whole(M, K), w), "is torch.float32, but must be"),
        (lambda w, f: ck.quantised_linear(whole(M, K).half(), w), "scale_b is torch.bfloat16"),
        (lambda w, f: ck.quantised_linear(whole(M, K, **BF16), w, whole(5)), "bias has shape"),
        (lambda w, f: ck.quantised_linear(whole(M, K), w.weight), "must be QuantisedWeights"),
        (lambda w, f: ck.QuantisedWeights.from_block_fp8(f.weight, whole(2, 1)), r"need \(2, 2\)"),
        (
            lambda w, f: ck.block_scaled_mm(f.weight, whole(130, 3), f.weight, f.scales),
            r"scale_a has shape \(130, 3\).*must have \(130, 2\)",
        ),
    ],
)
def test_operands_that_do_not_fit_are_refused_with_the_cause(call, reason):
    with pytest.raises(InputError, match=reason):
        call(int4_weights(N, K)[0], fp8_weights()[0])
