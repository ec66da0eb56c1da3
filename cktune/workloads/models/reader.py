"""From a config.json to the readings of its layers, for one token."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cktune.errors import InputError
from cktune.model.cells import UnsupportedError, data_type
from cktune.model.plan import round_up
from cktune.model.reading import ProblemReading, Reading
from cktune.model.weights import SCALE_BLOCK, SMALLEST_GROUP
from cktune.ops.gemm.reading import Gemm
from cktune.ops.moe.problem import Gate, MoeProblem
from cktune.workloads.models.config import Config
from cktune.workloads.models.families import language_model
from cktune.workloads.models.layers import Decoder, Experts, Layer, Linear, Parallelism
from cktune.workloads.models.quantisation import Quantisation, Scheme
from cktune.workloads.readings import Outcome, Skip, WorkloadCall

USUAL_TOKENS = 1, 16, 128, 1024, 4096
"""The values of M where none are given: from one sequence's decode step to a prefill."""
MOST_LAYERS = 1000

_SIGNS = re.compile(r'\s*\{.*?"(model_type|architectures)"\s*:', re.DOTALL)
_MODEL_TYPES = "bf16", "fp16", "fp32"
_GATES = {
    "silu": Gate.SWIGLU,
    "swish": Gate.SWIGLU,
    "gelu": Gate.GEGLU,
    "gelu_new": Gate.GEGLU_TANH,
    "gelu_pytorch_tanh": Gate.GEGLU_TANH,
    "clamped": Gate.CLAMPED,
}
_QUANTISATION_FILES = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
"""ModelOpt's, and those of early GPTQ and AWQ, whose config.json does not mention them."""
_BLOCKS = ("model.layers",)
_NESTED_BLOCKS = *_BLOCKS, "language_model.model.layers", "model.language_model.layers"


def is_config(head: str) -> bool:
    return bool(_SIGNS.match(head))


def read(
    document: Any, dtype: str | None, parallelism: Parallelism, folder: Path | None
) -> Iterator[tuple[int, str, Outcome]]:
    """Each layer's block, name and readings. The LM head counts as the block after the last.

    `dtype` replaces the model's own, as a server's `--dtype` does. `folder` is the checkpoint's.
    """
    model = _Model(Config(document), dtype, parallelism, folder)
    for index in range(model.depth):
        for layer in model.decoder.block(index):
            prefixes = [f"{blocks}.{index}." for blocks in model.block_lists]
            yield index, layer.name, model.outcome(layer, prefixes)
    if model.has_lm_head:
        head = model.decoder.lm_head(model.is_tied)
        yield model.depth, head.name, model.outcome(head, ["", "language_model."])


class _Model:
    def __init__(
        self, outer: Config, dtype: str | None, parallelism: Parallelism, folder: Path | None
    ) -> None:
        family, config = language_model(outer)
        tp, ep = self._parallelism = parallelism
        if ep > 1 and family.experts is None:
            raise InputError(f"--ep {ep} divides experts, and this model has none.")
        if tp % ep and ep % tp:
            raise InputError(f"--ep {ep} must divide --tp {tp}, or be a multiple of it.")
        self.depth = config.size("num_hidden_layers")
        if self.depth > MOST_LAYERS:
            raise InputError(f"num_hidden_layers is {self.depth}, and the most is {MOST_LAYERS}.")
        self.decoder = Decoder(family, config, parallelism)
        self.block_lists = _NESTED_BLOCKS if outer.section("text_config") else _BLOCKS
        self.is_tied = outer.switch("tie_word_embeddings", config.switch("tie_word_embeddings"))
        classes = outer.strings("architectures")
        self.has_lm_head = not classes or classes[0].endswith(("LM", "ForConditionalGeneration"))
        self._dtype = dtype or _served_type(_stated_type(outer) or _stated_type(config))
        if self._dtype not in _MODEL_TYPES:
            raise InputError(
                f"the model's type is {self._dtype}. Pass --dtype bf16, fp16 or fp32: "
                "quantised types come from its quantization_config."
            )
        self._quantisation = Quantisation(_quantisation_config(outer, config, folder))

    def outcome(self, layer: Layer, prefixes: Iterable[str]) -> Outcome:
        """A module's full name starts with any of the `prefixes`."""
        try:
            scheme = self._scheme(layer, list(prefixes))
            if isinstance(layer, Linear):
                return [WorkloadCall(self._gemm(layer, scheme), name=layer.name)]
            return [WorkloadCall(self._expert_layer(layer, scheme), name=layer.name)]
        except UnsupportedError as error:
            return Skip.of(UnsupportedError(f"{layer.name}: {error}"))
        except InputError as error:
            raise InputError(f"{layer.name}: {error}") from None

    def _scheme(self, layer: Layer, prefixes: list[str]) -> Scheme:
        if isinstance(layer, Linear) and not layer.may_be_quantised:
            return Scheme()
        modules = layer.outputs if isinstance(layer, Linear) else layer.modules
        schemes = {
            self._quantisation.scheme([prefix + module for prefix in prefixes])
            for module in modules
        }
        if len(schemes) > 1:
            raise UnsupportedError("its parts are quantised differently, so cannot be fused.")
        if (scheme := schemes.pop()).unsupported:
            raise UnsupportedError(f"{scheme.unsupported} are not supported.")
        return scheme

    def _gemm(self, layer: Linear, scheme: Scheme) -> Reading:
        if self._parallelism.tp > 1 and layer.sharded == "inputs":
            self._check_shard(layer.inputs, _block_along_k(scheme))
        if self._parallelism.tp > 1 and layer.sharded == "outputs" and scheme.scale == "block":
            for rows in layer.outputs.values():
                self._check_shard(rows, SCALE_BLOCK)
        return Gemm(
            m=1,
            n=sum(layer.outputs.values()),
            k=layer.inputs,
            dtype=scheme.weights if scheme.scale else self._dtype,
            b_dtype=scheme.weights,
            out_dtype=self._dtype,
            bias=layer.bias,
            scale=scheme.scale,
            group_size=scheme.group_size,
            zero_point=scheme.zero_point,
        ).checked()

    def _expert_layer(self, layer: Experts, scheme: Scheme) -> Reading:
        if scheme.scale not in (None, "block"):
            raise UnsupportedError(f"{scheme.weights} with {scheme.scale} scales is not supported.")
        if (scheme.group_size or 0) < 0:
            raise UnsupportedError("int4 with one scale for each row is not supported.")
        if layer.activation not in _GATES:
            raise UnsupportedError(f"a gate with {layer.activation} is not supported.")
        if self._dtype == "fp32":
            raise UnsupportedError("fp32 is not supported.")
        intermediate = layer.intermediate
        if scheme.weights == "mxfp4":
            intermediate = round_up(intermediate, SMALLEST_GROUP)  # As vLLM pads each shard.
        if self._parallelism.expert_tp > 1:
            advice = f" With --ep {self._parallelism.tp}, each GPU has whole experts."
            self._check_shard(intermediate, _block_along_k(scheme), advice)
        problem = MoeProblem(
            1,
            layer.held,
            layer.top_k,
            layer.hidden,
            intermediate,
            self._dtype,
            "rrr" if layer.is_gpt_oss and not scheme.weights else "rcr",
            gate=_GATES[layer.activation],
            interleaved=layer.is_gpt_oss,
            bias=layer.is_gpt_oss,
            expert_parallel=self._parallelism.ep,
            b_dtype=scheme.weights,
            group_size=scheme.group_size,
            zero_point=scheme.zero_point,
        )
        return ProblemReading(problem, self._dtype).checked()

    def _check_shard(self, size: int, block: int, advice: str = "") -> None:
        if size % block:
            raise InputError(
                f"--tp {self._parallelism.tp} leaves each GPU a size of {size}, which is no "
                f"multiple of the {block} weights that share a scale.{advice}"
            )


def _quantisation_config(outer: Config, text: Config, folder: Path | None) -> Config | None:
    """Early releases of compressed-tensors wrote theirs as `compression_config`."""
    name = "quantization_config"
    if found := outer.section(name) or text.section(name) or outer.section("compression_config"):
        return found
    for file in _QUANTISATION_FILES:
        if folder and (folder / file).is_file():
            raise InputError(
                f"the model's quantisation is in {file}, which cktune does not read. Copy "
                f"config.json to another folder, and state it there as a {name}."
            )
    return None


def _served_type(stored: str | None) -> str:
    """A server runs an fp32 checkpoint in 16 bits, unless it is told otherwise."""
    return "bf16" if stored is None or stored == "fp32" else stored


def _stated_type(config: Config) -> str | None:
    name = config.word("dtype", config.word("torch_dtype"))
    return data_type(name) if name not in ("", "auto") else None


def _block_along_k(scheme: Scheme) -> int:
    return SCALE_BLOCK if scheme.scale == "block" else max(1, scheme.group_size or 1)
