"""The linear and expert layers that one GPU runs, fused and sharded as vLLM does it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from cktune.errors import InputError
from cktune.model.plan import round_up
from cktune.workloads.models.config import Config
from cktune.workloads.models.families import ExpertStyle, Family

_VOCABULARY_PADDING = 64


class Parallelism(NamedTuple):
    tp: int = 1
    """How many GPUs divide each layer."""
    ep: int = 1
    """How many groups of GPUs divide the experts among them."""

    @property
    def expert_tp(self) -> int:
        """How many GPUs divide each expert."""
        return max(1, self.tp // self.ep)


class Linear(NamedTuple):
    name: str
    outputs: dict[str, int]
    """This GPU's rows of each of the checkpoint's modules that are fused into it."""
    inputs: int
    bias: bool = False
    sharded: Literal["outputs", "inputs"] | None = None
    may_be_quantised: bool = True


class Experts(NamedTuple):
    modules: tuple[str, ...]
    """The checkpoint's modules for the first expert."""
    held: int
    """How many this GPU has."""
    top_k: int
    hidden: int
    intermediate: int
    activation: str
    is_gpt_oss: bool
    name: str = "experts"


Layer = Linear | Experts


class Decoder:
    def __init__(self, family: Family, config: Config, parallelism: Parallelism) -> None:
        self._family, self._config, self._parallelism = family, config, parallelism
        self._hidden = config.size("hidden_size")

    def block(self, index: int) -> Iterator[Layer]:
        """Modules are named from the block down, such as `mlp.down_proj`."""
        if self._family.has_latent_attention:
            yield from self._latent_attention()
        else:
            yield from self._attention()
        if self._has_experts(index):
            yield from self._mixture()
        else:
            yield from self._mlp("", "mlp", self._sharded("intermediate_size"))

    def lm_head(self, is_tied: bool) -> Linear:
        """One that shares the embeddings' weights is the same product, but is never quantised."""
        vocabulary = self._config.size("vocab_size")
        if self._parallelism.tp > 1:
            vocabulary = round_up(vocabulary, _VOCABULARY_PADDING)
        rows = self._divided("vocab_size, once padded,", vocabulary)
        return Linear("lm_head", {"lm_head": rows}, self._hidden, may_be_quantised=not is_tied)

    def _attention(self) -> Iterator[Linear]:
        config, tp = self._config, self._parallelism.tp
        all_heads = config.size("num_attention_heads")
        head_size = config.size("head_dim", self._hidden // all_heads)
        queries = self._sharded("num_attention_heads") * head_size
        kv_heads = config.size_or_null("num_key_value_heads") or all_heads
        if kv_heads % tp and tp % kv_heads:
            raise InputError(
                f"num_key_value_heads is {kv_heads}, and --tp {tp} must divide that or be a "
                "multiple of it."
            )
        keys = max(1, kv_heads // tp) * head_size  # Where there are too few, GPUs hold copies.
        outputs = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        yield Linear("qkv_proj", outputs, self._hidden, self._has(self._family.qkv_bias), "outputs")
        yield self._output_projection(queries)

    def _latent_attention(self) -> Iterator[Linear]:
        """DeepSeek's. Every GPU has the whole of the projections down to the latent vectors."""
        config, heads = self._config, self._sharded("num_attention_heads")
        query_rank, kv_rank = config.size_or_null("q_lora_rank"), config.size("kv_lora_rank")
        plain, rotary = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
        values, bias = config.size("v_head_dim"), self._has(self._family.qkv_bias)

        def per_head(name: str, head_size: int, inputs: int) -> Linear:
            outputs = {f"self_attn.{name}": heads * head_size}
            return Linear(name, outputs, inputs, sharded="outputs")

        down = {"self_attn.kv_a_proj_with_mqa": kv_rank + rotary}
        if query_rank is None:
            yield per_head("q_proj", plain + rotary, self._hidden)
            yield Linear("kv_a_proj", down, self._hidden, bias)
        else:
            yield Linear(
                "qkv_a_proj", {"self_attn.q_a_proj": query_rank} | down, self._hidden, bias
            )
            yield per_head("q_b_proj", plain + rotary, query_rank)
        yield per_head("kv_b_proj", plain + values, kv_rank)
        yield self._output_projection(heads * values)

    def _output_projection(self, inputs: int) -> Linear:
        bias = self._has(self._family.output_bias)
        return Linear("o_proj", {"self_attn.o_proj": self._hidden}, inputs, bias, "inputs")

    def _mlp(self, prefix: str, module: str, intermediate: int) -> Iterator[Linear]:
        bias = self._has(self._family.mlp_bias)
        gate_up = {f"{module}.gate_proj": intermediate, f"{module}.up_proj": intermediate}
        yield Linear(f"{prefix}gate_up_proj", gate_up, self._hidden, bias, "outputs")
        down = {f"{module}.down_proj": self._hidden}
        yield Linear(f"{prefix}down_proj", down, intermediate, bias, "inputs")

    def _has_experts(self, index: int) -> bool:
        config, style = self._config, self._family.experts
        if style is ExpertStyle.QWEN:
            is_sparse_step = (index + 1) % config.size("decoder_sparse_step", 1) == 0
            return is_sparse_step and index not in config.integers("mlp_only_layers")
        if style is ExpertStyle.DEEPSEEK:
            is_sparse_step = index % config.size("moe_layer_freq", 1) == 0
            return is_sparse_step and index >= config.integer("first_k_dense_replace")
        return style is not None

    def _mixture(self) -> Iterator[Layer]:
        config, style = self._config, self._family.experts
        names = "n_routed_experts", "num_experts", "num_local_experts"
        count_name = next((name for name in names if config.get(name) is not None), names[-1])
        count, is_gpt_oss = config.size(count_name), style is ExpertStyle.GPT_OSS
        yield Linear("router", {"mlp.gate": count}, self._hidden, is_gpt_oss, None, False)
        yield self._routed_experts(count_name, count)
        if style is ExpertStyle.DEEPSEEK and (shared := config.integer("n_shared_experts", 0)):
            whole_width = shared * config.size("moe_intermediate_size")
            width = self._divided("the shared experts' intermediate size", whole_width)
            yield from self._mlp("shared_", "mlp.shared_experts", width)
        if style is ExpertStyle.QWEN and config.integer("shared_expert_intermediate_size", 0):
            width = self._sharded("shared_expert_intermediate_size")
            yield from self._mlp("shared_", "mlp.shared_expert", width)
            gate = {"mlp.shared_expert_gate": 1}
            yield Linear("shared_expert_gate", gate, self._hidden, may_be_quantised=False)

    def _routed_experts(self, count_name: str, count: int) -> Experts:
        config, style, (tp, ep) = self._config, self._family.experts, self._parallelism
        if count % ep:
            raise InputError(f"{count_name} is {count}, which --ep {ep} does not divide.")
        has_own_width = style in (ExpertStyle.QWEN, ExpertStyle.DEEPSEEK)
        width_name = "moe_intermediate_size" if has_own_width else "intermediate_size"
        width, ways = config.size(width_name), self._parallelism.expert_tp
        if width % ways:
            raise InputError(
                f"{width_name} is {width}, which the {ways} GPUs of an expert do not divide. "
                f"With --ep {tp}, each GPU has whole experts."
            )
        if style is ExpertStyle.MIXTRAL:
            modules = [f"block_sparse_moe.experts.0.{name}" for name in ("w1", "w2", "w3")]
        else:
            modules = [f"mlp.experts.0.{name}_proj" for name in ("gate", "up", "down")]
        activation = config.word("hidden_act", "silu")
        if style is ExpertStyle.GPT_OSS:
            limit, alpha = config.get("swiglu_limit"), config.get("swiglu_alpha")
            is_usual = limit in (None, 7) and alpha in (None, 1.702)
            activation = "clamped" if is_usual else "another swiglu_limit or swiglu_alpha"
        return Experts(
            modules=tuple(modules),
            held=count // ep,
            top_k=config.size("num_experts_per_tok"),
            hidden=self._hidden,
            intermediate=width // ways,
            activation=activation,
            is_gpt_oss=style is ExpertStyle.GPT_OSS,
        )

    def _has(self, setting: str | bool) -> bool:
        return setting if isinstance(setting, bool) else self._config.switch(setting)

    def _sharded(self, setting: str) -> int:
        return self._divided(setting, self._config.size(setting))

    def _divided(self, name: str, size: int) -> int:
        if size % (tp := self._parallelism.tp):
            raise InputError(f"{name} is {size}, which --tp {tp} does not divide.")
        return size // tp
