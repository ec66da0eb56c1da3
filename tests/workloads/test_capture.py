import warnings

import pytest

import cktune
from cktune import InputError, Problem
from tests.support import cli
from tests.workloads.samples import without

torch = pytest.importorskip("torch", reason="captures PyTorch's calls")
nn = torch.nn


@pytest.fixture
def saved(capsys, tmp_path):
    """What a capture reads back as."""

    def read(captured):
        captured.save(tmp_path / "w.csv")
        return cli(capsys, "import", tmp_path / "w.csv", "--json").json["problems"]

    return read


def picked(rows, *keys):
    return [tuple(row.get(key) for key in keys) for row in rows]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_transformers_layers_are_counted_in_every_mode(saved, device, mode):
    layer = nn.TransformerEncoderLayer(32, 4, 80, batch_first=True, device=device)
    model = nn.TransformerEncoder(layer, 3).eval()
    with warnings.catch_warnings(action="ignore"), mode(), cktune.capture() as captured:
        model(torch.ones(2, 5, 32, device=device))
    linear = [row for row in saved(captured) if row["batch"] == 1]
    assert picked(linear, "m", "n", "k", "layout", "count") == [
        (10, n, k, "rcr", 3) for n, k in ((96, 32), (32, 32), (80, 32), (32, 80))
    ]
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_on_meta_a_model_has_the_problems_that_it_has_on_a_real_device(mode):
    transformers = pytest.importorskip("transformers", reason="builds a Llama")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=1, num_key_value_heads=2, **sizes
    )

    def step(model, tokens):
        if (logits := model(tokens).logits).requires_grad:
            logits.backward(torch.ones_like(logits))

    found = {}
    for device in ("cpu", "meta"):
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        with pytest.warns(UserWarning, match="attention"), mode(), cktune.capture() as captured:
            step(model, torch.zeros(2, 8, dtype=torch.long, device=device))
        found[device] = captured.problems
    assert found["meta"] == found["cpu"]


def test_on_meta_only_what_a_gpu_fuses_is_kept_whole_and_only_during_a_capture():
    attend, q = nn.functional.scaled_dot_product_attention, torch.ones(1, 2, 4, 8, device="meta")
    layer = nn.LSTM(8, 6, device="meta")
    with pytest.warns(UserWarning, match="lstm"), cktune.capture() as outer, cktune.capture():
        layer(q[0])[0].sum().backward()
    assert (outer.problems, layer.weight_hh_l0.grad.shape) == ({}, (24, 6))
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH), cktune.capture() as captured:
        attend(q, q, q)
    assert len(captured.problems) == 2
    assert "WholeCall" not in attend(q.requires_grad_(), q, q).grad_fn.name()


def test_on_meta_a_call_that_autocast_would_narrow_is_not_recorded_as_fp32():
    x = torch.ones(4, 4, device="meta")
    skipped = pytest.warns(UserWarning, match="autocast does not apply")
    with skipped, torch.autocast("cpu", torch.bfloat16), cktune.capture() as captured:
        x @ x
    assert captured.problems == {}


def test_the_backward_pass_and_autocast_are_seen_and_results_do_not_change():
    layer, x = nn.Linear(8, 6, bias=False), torch.randn(4, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        plain = layer(x)
        with cktune.capture() as captured:
            (y := layer(x)).backward(torch.ones_like(y))
    assert torch.equal(y, plain)
    assert captured.problems == {
        Problem(4, 6, 8, "bf16", "rcr"): 1,
        Problem(6, 8, 4, "bf16", "crr"): 1,
        Problem(4, 8, 6, "bf16", "rrr"): 1,
    }


def test_a_captured_problem_is_the_one_that_the_dispatcher_is_later_asked_for():
    wide, w = torch.ones(6, 24), torch.ones(5, 8)
    pairs = [(wide[:, :8], w.T), (wide[:1, :8], w.T), (wide[:, :5], w), (w.T, wide[:5, :7])]
    pairs += [(w, w[:1].T), (torch.ones(3, 4, 8), torch.ones(3, 5, 8).mT)]
    with cktune.capture() as captured:
        for a, b in pairs:
            a @ b
    assert list(captured.problems) == [Problem.from_ab(a, b) for a, b in pairs]


def test_scalars_epilogues_and_scales_are_kept(saved):
    a, b, c = (torch.ones(size, device="meta") for size in ((16, 32), (32, 48), (16, 48)))
    a8, b8 = a.to(torch.float8_e4m3fn), b.T.contiguous().T.to(torch.float8_e4m3fn)
    with cktune.capture() as captured:
        torch.addmm(c, a, b, beta=0.5, alpha=2)
        torch._addmm_activation(c[0], a, b, use_gelu=True)
        torch._scaled_mm(
            a8, b8, torch.ones(16, 1).to(c), torch.ones(1, 48).to(c), out_dtype=torch.bfloat16
        )
        torch.bmm(a.expand(2, 16, 32).contiguous(), b.expand(2, 32, 48))
    assert picked(
        saved(captured), "alpha", "beta", "bias", "activation", "scale", "batch_stride_b"
    ) == [
        (2, 0.5, False, "none", None, None),
        (1, 0, True, "fast_gelu", None, None),
        (1, 0, False, "none", "rowwise", None),
        (1, 0, False, "none", None, 0),
    ]


def test_tf32_is_recorded_where_pytorch_would_use_it(request, saved):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    with cktune.capture() as captured:
        for device in ("meta", "cpu"):
            torch.ones(2, 3, device=device) @ torch.ones(3, 4, device=device)
    assert [row.get("compute") for row in saved(captured)] == ["tf32", None]


def test_convolutions_are_saved_in_each_direction_that_runs(saved):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 7, stride=2, padding=3, bias=False),
        nn.Conv2d(8, 12, (3, 1), dilation=2, groups=4),
    ).to(memory_format=torch.channels_last)
    with cktune.capture() as captured:
        (y := model(torch.ones(2, 3, 20, 24))).sum().backward()
    rows = saved(captured)
    assert picked(rows, "direction", "g") == [
        ("fwd", 1),
        ("fwd", 4),
        ("bwd_data", 4),
        ("bwd_weight", 4),
        ("bwd_weight", 1),
    ]
    assert without(rows[1:2], "file", "lines", "direction") == [
        {"op": "conv", "n": 2, "g": 4, "c": 2, "k": 3, "input": [10, 12], "filter": [3, 1]}
        | {"stride": [1, 1], "dilation": [2, 2], "pad": [0, 0], "output": [*y.shape[2:]]}
        | {"dtype": "fp32", "layout": "NHWC", "bias": True, "count": 1}
    ]
    assert [problem.epilogue for problem in captured.problems] == ["", "acc + bias", "", "", ""]


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda: torch.ones(2, 2).double() @ torch.ones(2, 2).double(), "aten.mm: fp64"),
        (lambda: torch.eye(2).to_sparse() @ torch.ones(2, 2), "sparse"),
        (lambda: nn.ConvTranspose2d(2, 2, 2)(torch.ones(1, 2, 3, 3)), "transposed"),
        (
            lambda: nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 2, 4, 8)),
            "attention",
        ),
    ],
)
def test_what_cannot_be_recorded_is_named(tmp_path, work, reason):
    with pytest.warns(UserWarning, match=f"Skipped 1 call.*{reason}"), cktune.capture() as captured:
        work()
    with pytest.raises(InputError, match="nothing to save"):
        captured.save(tmp_path / "w.csv")


def test_an_error_in_the_model_passes_through_and_ends_the_capture():
    with pytest.raises(RuntimeError, match="cannot be multiplied"), cktune.capture() as captured:
        torch.ones(2, 3) @ torch.ones(2, 3)
    torch.ones(2, 3) @ torch.ones(3, 2)
    assert (captured.problems, torch.backends.mha.get_fastpath_enabled()) == ({}, True)


def test_a_fused_gelu_is_the_one_that_the_device_computes():
    with cktune.capture() as captured:
        for device in ("cpu", "meta"):
            a, b = torch.ones(2, 3, device=device), torch.ones(3, 4, device=device)
            torch._addmm_activation(b[0], a, b, use_gelu=True)
    epilogues = [problem.epilogue for problem in captured.problems]
    assert epilogues == ["gelu(acc + bias)", "fast_gelu(acc + bias)"]


def scaled_mm(**options):
    a, w = (torch.ones(rows, 32, device="meta").to(torch.float8_e4m3fn) for rows in (16, 48))
    one = torch.ones((), device="meta")
    if options.pop("scales_result", False):
        options["scale_result"] = one
    torch._scaled_mm(a, w.T, one, one, **options)


def test_an_fp8_output_is_captured_with_its_scale():
    with cktune.capture() as captured:
        scaled_mm(scales_result=True)
    assert list(captured.problems) == [Problem(16, 48, 32, "fp8", scale="tensor", out_dtype="fp8")]


def test_block_scales_are_captured():
    a, w = (torch.ones(rows, 512, device="meta").to(torch.float8_e4m3fn) for rows in (16, 256))
    scale_a, scale_w = torch.ones(4, 16, device="meta").T, torch.ones(2, 4, device="meta")
    with cktune.capture() as captured:
        torch._scaled_mm(a, w.T, scale_a, scale_w.T, out_dtype=torch.bfloat16)
    assert list(captured.problems) == [
        Problem(16, 256, 512, "fp8", scale="block", out_dtype="bf16")
    ]


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda: torch.bmm(torch.ones(2, 8, 3)[:, :4], torch.ones(2, 3, 5)), "A's batch"),
        (lambda: scaled_mm(out_dtype=torch.bfloat16, use_fast_accum=True), "use_fast_accum"),
    ],
)
def test_a_call_that_cannot_run_as_it_was_made_is_no_problem(work, reason):
    with cktune.capture() as captured:
        work()
    with pytest.warns(UserWarning, match=f"Skipping 1 call.*{reason}"):
        assert captured.problems == {}


@pytest.mark.gpu("sm90")
def test_a_convolution_that_cudnn_may_round_to_tf32_is_not_tuned_as_fp32():
    layer, x = nn.Conv2d(4, 4, 3, device="cuda"), torch.ones(1, 4, 8, 8, device="cuda")
    with cktune.capture() as captured:
        for allowed in (True, False):
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
                layer(x)
    with pytest.warns(UserWarning, match="Skipping 1 call.*allow_tf32"):
        assert list(captured.problems.values()) == [1]
