"""What a config.json reads as is what its transformers model runs, once projections are fused."""

import json
import warnings
from collections import Counter
from dataclasses import replace

import pytest

import cktune
from cktune import Problem
from cktune.workloads.reader import read_workloads

torch = pytest.importorskip("torch", reason="captures the models' calls")
transformers = pytest.importorskip("transformers", reason="builds the models")

TOKENS = 5
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 200,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
DEEPSEEK = EXPERTS | {
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
MODELS = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("mistral", {"head_dim": 24}),
    ("qwen2", {}),
    ("qwen3", {}),
    ("gemma", {}),
    ("gemma2", {"head_dim": 24}),
    ("gemma3_text", {"head_dim": 24}),
    ("mixtral", {"num_local_experts": 6, "num_experts_per_tok": 2}),
    ("qwen2_moe", EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 56}),
    ("qwen3_moe", EXPERTS | {"num_experts": 6, "mlp_only_layers": [2]}),
    ("qwen3_moe", EXPERTS | {"num_experts": 6, "decoder_sparse_step": 2}),
    ("deepseek_v2", DEEPSEEK | {"q_lora_rank": None}),
    ("deepseek_v3", DEEPSEEK | {"q_lora_rank": 48}),
    ("gpt_oss", {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 24}),
]
FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa")


def problem_of(*linears):
    epilogue = None if linears[0].bias is None else "acc + bias"
    n = sum(linear.out_features for linear in linears)
    return Problem(TOKENS, n, linears[0].in_features, "bf16", epilogue=epilogue)


def captured_and_fused(model):
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), cktune.capture() as captured:
        model(torch.arange(TOKENS)[None])
    counts = Counter()
    for problem, count in captured.problems.items():
        if not isinstance(problem, Problem):
            counts[problem] += count
        elif problem.batch == 1 and problem.k > 1:  # The rest are attention's and the rotations'.
            # transformers' DeepSeek casts its router to fp32.
            counts[replace(problem, dtype="bf16", b_dtype=None, out_dtype=None)] += count
    for module in model.modules():
        for names in FUSED:
            linears = [getattr(module, name, None) for name in names]
            if all(isinstance(linear, torch.nn.Linear) for linear in linears):
                counts.subtract(map(problem_of, linears))
                counts[problem_of(*linears)] += 1
    return {problem: count for problem, count in counts.items() if count}


def read(folder):
    return {item.problem: item.count for item in read_workloads([str(folder)], m=str(TOKENS))}


@pytest.mark.parametrize(("model_type", "settings"), MODELS)
def test_a_config_has_the_problems_that_its_model_runs(tmp_path, model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.save_pretrained(tmp_path)
    assert read(tmp_path) == captured_and_fused(model.eval())


@pytest.mark.parametrize(
    ("outer", "text"),
    [
        ("gemma3", {"model_type": "gemma3_text", "hidden_size": 2560}),
        ("llava", {"model_type": "llama", "vocab_size": 32064}),
        ("llava_next", {"model_type": "mistral"}),
    ],
)
def test_a_text_config_that_omits_sizes_has_the_defaults_of_transformers(tmp_path, outer, text):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": outer, "text_config": text}))
    in_full = transformers.AutoConfig.from_pretrained(tmp_path).text_config
    in_full.save_pretrained(tmp_path / "text")
    assert read(tmp_path) == read(tmp_path / "text")
