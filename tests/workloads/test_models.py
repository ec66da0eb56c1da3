"""A config.json as a workload: its sharding, its quantisation and its refusals."""

import json

import pytest

from cktune import InputError, Problem
from cktune.gate.workload import WorkloadSource
from cktune.ops.moe.problem import MoeProblem
from cktune.workloads.reader import read_workloads
from tests.support import cli

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
QWEN_MOE = LLAMA | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "head_dim": 128,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "vocab_size": 129280,
    "quantization_config": BLOCK_FP8,
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "vocab_size": 201088,
    "quantization_config": {"quant_method": "mxfp4"},
}


@pytest.fixture
def folder(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return write


@pytest.fixture
def layers(folder):
    """Each layer's problem and count, by its name, at 16 tokens."""

    def read(config, **options):
        workload = read_workloads([folder(config)], m="16", **options)
        return {item.name.removesuffix("_m16"): (item.problem, item.count) for item in workload}

    return read


def linear(n, k, dtype="bf16", **fields):
    return Problem(16, n, k, dtype, **fields)


def fp8(n, k, scale, dtype="fp8"):
    return linear(n, k, dtype, scale=scale, out_dtype="bf16")


def compressed(weights, activations=None, **settings):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    method = {"quant_method": "compressed-tensors", "ignore": ["lm_head"]}
    return method | {"config_groups": {"group_0": group}} | settings


def test_tensor_parallelism_divides_heads_and_widths(layers):
    assert layers(LLAMA, tp=4) == {
        "qkv_proj": (linear(1536, 4096), 32),
        "o_proj": (linear(4096, 1024), 32),
        "gate_up_proj": (linear(7168, 4096), 32),
        "down_proj": (linear(4096, 3584), 32),
        "lm_head": (linear(32064, 4096), 1),
    }


def test_kv_heads_are_copied_and_a_vocabulary_is_padded_where_they_do_not_divide(layers):
    found = layers(LLAMA | {"vocab_size": 32001}, tp=16)
    assert found["qkv_proj"][0] == linear((2 + 1 + 1) * 128, 4096)
    assert found["lm_head"][0] == linear(32064 // 16, 4096)


def test_a_sharded_vocabulary_is_padded_even_where_it_divides(layers):
    assert layers(LLAMA | {"vocab_size": 32002}, tp=2)["lm_head"][0] == linear(32064 // 2, 4096)


def test_deepseek_v3_has_its_published_shapes(layers):
    assert layers(DEEPSEEK, tp=8) == {
        "qkv_a_proj": (fp8(2112, 7168, "block"), 61),
        "q_b_proj": (fp8(3072, 1536, "block"), 61),
        "kv_b_proj": (fp8(4096, 512, "block"), 61),
        "o_proj": (fp8(7168, 2048, "block"), 61),
        "gate_up_proj": (fp8(4608, 7168, "block"), 3),
        "down_proj": (fp8(7168, 2304, "block"), 3),
        "router": (linear(256, 7168), 58),
        "experts": (MoeProblem(16, 256, 8, 7168, 256, b_dtype="fp8"), 58),
        "shared_gate_up_proj": (fp8(512, 7168, "block"), 58),
        "shared_down_proj": (fp8(7168, 256, "block"), 58),
        "lm_head": (linear(16160, 7168), 1),
    }


@pytest.mark.parametrize(
    ("tp", "ep", "held", "width"),
    [(4, 1, 128, 192), (4, 4, 32, 768), (4, 2, 64, 384), (1, 8, 16, 768)],
)
def test_expert_parallelism_gives_each_gpu_fewer_and_wider_experts(layers, tp, ep, held, width):
    wanted = MoeProblem(16, held, 8, 2048, width, expert_parallel=ep)
    assert layers(QWEN_MOE, tp=tp, ep=ep)["experts"] == (wanted, 32)


def test_gpt_oss_has_mxfp4_only_in_its_experts_and_pads_their_shards(layers):
    found = layers(GPT_OSS, tp=8)
    gate = {"gate": "clamped", "interleaved": True, "bias": True}
    assert found["experts"][0] == MoeProblem(16, 128, 4, 2880, 384, b_dtype="mxfp4", **gate)
    assert found["qkv_proj"][0] == linear(640, 2880, epilogue="acc + bias")


FP8_TENSOR = {"num_bits": 8, "type": "float", "strategy": "tensor"}
INT8 = {"num_bits": 8, "type": "int"}
DOWN = 4096, 14336


@pytest.mark.parametrize(
    ("quantisation", "wanted"),
    [
        (BLOCK_FP8, fp8(*DOWN, "block")),
        ({"quant_method": "fp8", "activation_scheme": "static"}, fp8(*DOWN, "tensor")),
        ({"quant_method": "fbgemm_fp8"}, fp8(*DOWN, "row")),
        (
            {"quant_method": "awq", "bits": 4, "group_size": 64, "modules_to_not_convert": None},
            linear(*DOWN, b_dtype="int4", group_size=64, zero_point=True),
        ),
        (
            {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": True},
            linear(*DOWN, b_dtype="int4", group_size=14336),
        ),
        (compressed(FP8_TENSOR, FP8_TENSOR), fp8(*DOWN, "tensor")),
        (
            compressed(INT8 | {"strategy": "channel"}, INT8 | {"strategy": "token"}),
            fp8(*DOWN, "row", "int8"),
        ),
        (
            compressed(
                FP8_TENSOR | {"strategy": "block", "block_structure": [128, 128]},
                FP8_TENSOR | {"strategy": "group", "group_size": 128},
            ),
            fp8(*DOWN, "block"),
        ),
        (
            compressed({"num_bits": 4, "strategy": "group", "group_size": 128}),
            linear(*DOWN, b_dtype="int4"),
        ),
    ],
)
def test_layers_have_the_types_of_the_quantization_config(layers, quantisation, wanted):
    found = layers(LLAMA | {"quantization_config": quantisation})
    assert (found["down_proj"], found["lm_head"][0]) == ((wanted, 32), linear(128256, 4096))


def test_an_early_compressed_tensors_checkpoint_is_quantised_too(layers):
    found = layers(LLAMA | {"compression_config": compressed(FP8_TENSOR, FP8_TENSOR)})
    assert found["down_proj"][0] == fp8(*DOWN, "tensor")


def test_gptq_quantises_only_the_modules_that_it_lists(layers):
    listed = [["mlp.up_proj", "mlp.gate_proj"], ["self_attn.o_proj"]]
    gptq = {"quant_method": "gptq", "modules_in_block_to_quantize": listed}
    found = layers(LLAMA | {"quantization_config": gptq})
    quantised = [name for name, (problem, _) in found.items() if problem.b_dtype == "int4"]
    assert quantised == ["o_proj", "gate_up_proj"]


def test_a_checkpoint_with_its_quantisation_in_another_file_is_not_read_as_plain(layers, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(InputError, match=r"in hf_quant_config\.json.*quantization_config"):
        layers(LLAMA)
    assert layers(LLAMA | {"quantization_config": BLOCK_FP8})["o_proj"][0].dtype == "fp8"


def test_modules_that_a_checkpoint_leaves_out_keep_the_models_type(folder):
    left_out = ["model.layers.1.mlp.down_proj", "*.layers.2.mlp", "gate", r"re:.*\.3\.mlp\..*"]
    config = LLAMA | {"quantization_config": BLOCK_FP8 | {"modules_to_not_convert": left_out}}
    counts = {item.problem: item.count for item in read_workloads([folder(config)], m="16")}
    assert (counts[linear(*DOWN)], counts[linear(28672, 4096)]) == (3, 2)


@pytest.mark.parametrize(("is_tied", "dtype"), [(True, "bf16"), (False, "fp8")])
def test_a_tied_lm_head_is_never_quantised(layers, is_tied, dtype):
    quantisation = compressed(FP8_TENSOR, FP8_TENSOR, ignore=[])
    config = LLAMA | {"tie_word_embeddings": is_tied, "quantization_config": quantisation}
    assert layers(config)["lm_head"][0].dtype == dtype


def test_a_layer_that_cannot_run_is_skipped_by_name(layers):
    config = QWEN_MOE | {"quantization_config": {"quant_method": "fbgemm_fp8"}}
    with pytest.warns(UserWarning, match="layer 0 and 31 more: experts: fp8 with rowwise"):
        assert list(layers(config)) == ["qkv_proj", "o_proj", "router", "lm_head"]


def test_dtype_replaces_the_models_own(layers):
    assert {problem.dtype for problem, _ in layers(LLAMA, dtype="fp16").values()} == {"fp16"}


def test_an_fp32_checkpoint_is_served_in_bf16_unless_dtype_says_fp32(layers):
    config = LLAMA | {"torch_dtype": "float32"}
    assert layers(config) == layers(LLAMA)
    assert layers(config, dtype="fp32")["o_proj"][0].dtype == "fp32"


def test_a_classifier_has_no_lm_head(layers):
    assert "lm_head" not in layers(LLAMA | {"architectures": ["LlamaForSequenceClassification"]})


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (LLAMA, {"tp": 3}, "num_attention_heads is 32, which --tp 3 does not divide"),
        (LLAMA | {"num_attention_heads": 48}, {"tp": 12}, "num_key_value_heads is 8"),
        (LLAMA | {"intermediate_size": 14338}, {"tp": 4}, "intermediate_size is 14338"),
        (QWEN_MOE, {"ep": 3}, "num_experts is 128, which --ep 3 does not divide"),
        (QWEN_MOE, {"tp": 4, "ep": 6}, "--ep 6 must divide --tp 4"),
        (LLAMA, {"ep": 2}, "this model has none"),
        (QWEN_MOE | {"quantization_config": BLOCK_FP8}, {"tp": 4}, "size of 192.*--ep 4"),
        (
            LLAMA | {"intermediate_size": 11008, "quantization_config": {"quant_method": "awq"}},
            {"tp": 4},
            "down_proj: --tp 4 .* 2752.* 128 weights",
        ),
        (
            {"architectures": ["MambaForCausalLM"], "model_type": "mamba"},
            {},
            r"MambaForCausalLM.*cktune\.capture",
        ),
        (LLAMA | {"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "bitsandbytes"),
        (LLAMA | {"hidden_size": None}, {}, "has no hidden_size"),
        (LLAMA | {"hidden_size": [1]}, {}, "hidden_size is"),
        (LLAMA | {"num_hidden_layers": 10**9}, {}, "the most is 1000"),
        (LLAMA | {"text_config": 3}, {}, "text_config must be a JSON object"),
        (LLAMA, {"dtype": "fp8"}, "come from its quantization_config"),
    ],
)
def test_a_model_that_cannot_be_read_is_refused_with_the_cause(layers, config, options, cause):
    with pytest.raises(InputError, match=cause):
        layers(config, **options)


def test_the_commands_take_a_folder_and_have_sizes_of_their_own(capsys, folder, tmp_path):
    model, saved = folder(QWEN_MOE), tmp_path / "shapes.csv"
    assert cli(capsys, "import", model, "--tp=2", "--ep=2", "-o", saved).code == 0
    assert read_workloads([str(saved)]) == read_workloads(
        [model], m="1,16,128,1024,4096", tp=2, ep=2
    )
    done = cli(capsys, "select", folder(LLAMA), "--tp=8", "--m=4", "--arch=sm90", "--json")
    assert [each["problem"]["n"] for each in done.json["selections"]][:2] == [768, 4096]


def test_an_output_does_not_replace_the_config_in_a_folder(capsys, folder, tmp_path):
    done = cli(capsys, "tune", folder(LLAMA), "-o", tmp_path / "config.json")
    assert (done.code, "is an input" in " ".join(done.err.split())) == (2, True)


def test_a_baseline_remembers_how_its_model_was_sharded(folder):
    source = WorkloadSource.of([folder(QWEN_MOE)], None, None, "16", None, 4, 2)
    stored = WorkloadSource.from_json(json.loads(json.dumps(source.to_json())))
    assert stored.read() == read_workloads([folder(QWEN_MOE)], m="16", tp=4, ep=2)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(LLAMA, indent=2) + "\nhipblaslt-bench -m 8 -n 16 -k 4 --transA T -r bf16_r",
        json.dumps(LLAMA | {"problems": [{"m": 16, "n": 8, "k": 4, "dtype": "bf16"}]}),
    ],
)
def test_a_workload_that_only_quotes_a_config_is_read_for_its_own_problems(tmp_path, text):
    (tmp_path / "w.log").write_text(text)
    assert [item.problem for item in read_workloads([str(tmp_path / "w.log")])] == [linear(8, 4)]


def test_parallelism_without_a_model_is_pointed_out():
    with pytest.warns(UserWarning, match="shard only a model's config.json"):
        read_workloads(["8x8x8"], tp=2)
