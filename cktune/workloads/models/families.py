"""The architectures that are known, and what sets each apart from Llama's."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.workloads.models.config import Config


class ExpertStyle(Enum):
    """Whose names and arrangement a mixture of experts has."""

    MIXTRAL = auto()
    QWEN = auto()
    DEEPSEEK = auto()
    GPT_OSS = auto()


class Family(NamedTuple):
    defaults: Mapping[str, Any] = {}
    """What transformers takes for a setting that checkpoints may leave out."""
    nested_defaults: Mapping[str, Any] = {}
    """Likewise for a `text_config`, which may leave out even its sizes."""
    qkv_bias: str | bool = False
    """The setting that says whether those projections have a bias, or the fixed answer."""
    output_bias: str | bool = False
    mlp_bias: str | bool = False
    has_latent_attention: bool = False
    experts: ExpertStyle | None = None


_7B_SIZES = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
_GEMMA3_SIZES = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 262208,
}
_OPTIONAL_BIASES = Family(qkv_bias="attention_bias", output_bias="attention_bias")
_LLAMA = _OPTIONAL_BIASES._replace(
    defaults={"num_key_value_heads": None},
    nested_defaults=_7B_SIZES | {"intermediate_size": 11008},
    mlp_bias="mlp_bias",
)
_MISTRAL = Family({"num_key_value_heads": 8}, _7B_SIZES | {"intermediate_size": 14336})
_QWEN2 = Family(qkv_bias=True)
_QWEN3 = _OPTIONAL_BIASES._replace(defaults={"head_dim": 128})
_QWEN3_MOE = _OPTIONAL_BIASES._replace(experts=ExpertStyle.QWEN)
_GEMMA = _OPTIONAL_BIASES._replace(defaults={"head_dim": 256, "tie_word_embeddings": True})
_DEEPSEEK = _OPTIONAL_BIASES._replace(has_latent_attention=True, experts=ExpertStyle.DEEPSEEK)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": Family({"head_dim": 128}),
    "mixtral": Family({"num_key_value_heads": 8}, experts=ExpertStyle.MIXTRAL),
    "qwen2": _QWEN2,
    "qwen2_vl": _QWEN2,
    "qwen2_vl_text": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen2_5_vl_text": _QWEN2,
    "qwen2_moe": Family({"qkv_bias": True}, qkv_bias="qkv_bias", experts=ExpertStyle.QWEN),
    "qwen3": _QWEN3,
    "qwen3_vl_text": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl_moe_text": _QWEN3_MOE,
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA._replace(nested_defaults=_GEMMA3_SIZES),
    "deepseek": _DEEPSEEK._replace(has_latent_attention=False),
    "deepseek_v2": _DEEPSEEK._replace(mlp_bias="mlp_bias"),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "gpt_oss": _OPTIONAL_BIASES._replace(
        defaults={"head_dim": 64, "attention_bias": True}, experts=ExpertStyle.GPT_OSS
    ),
}
"""By `model_type`."""

# What a multimodal model's `text_config` is, where it does not say.
_TEXT_TYPES = {"gemma3": "gemma3_text", "llava": "llama", "mistral3": "mistral"}


def language_model(config: Config) -> tuple[Family, Config]:
    """The family, and the settings of the whole model or else of its `text_config`."""
    nested, outer_type = config.section("text_config"), config.word("model_type")
    model_type = (
        nested.word("model_type", _TEXT_TYPES.get(outer_type, "")) if nested else outer_type
    )
    if (family := FAMILIES.get(model_type)) is None:
        names = [name[:100] for name in config.strings("architectures")[:1]]
        names.append(f"model_type {model_type or outer_type or None}")
        raise InputError(
            f"cktune does not know this architecture ({', '.join(names)}). Run the model inside "
            "`with cktune.capture() as workload:`, where the meta device will do, and then call "
            "`workload.save('shapes.csv')`. A PyTorch profiler trace with record_shapes=True is a "
            "workload too."
        )
    if nested:
        config = nested.with_defaults(family.nested_defaults)
    return family, config.with_defaults(family.defaults)
