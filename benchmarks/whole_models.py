"""Whole transformers models with random weights, before and after a plain `cktune.torch.patch`.

Usage: python -m benchmarks.whole_models ranking.json [--budget 30] [--model bert --model gpt2]

The mixture of experts runs only when named: --model qwen3-moe-decode --model qwen3-moe-prefill

It needs Hugging Face's transformers, and no network. The models' problems are tuned into the
ranking. Each model is then timed against its unpatched twin in interleaved rounds: in eager mode,
and on a GPU in a CUDA graph too. The exit code is 1 if a model failed or its outputs differ.
"""

import copy
import gc
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor, nn

import cktune.torch
from cktune.torch import comparing, tuning
from cktune.torch.comparing import Comparison, Side
from cktune.torch.layers import layers_of

TOLERANCE = 0.2  # Rounding grows over 32 random layers. A wrong kernel gives about 1.
# A rounding may change which experts a token picks. A wrong expert layer gives about 0.3.
MOE_TOLERANCE = 0.1
SAMPLE_SECONDS = 0.015
WARM_UP_RUNS = 4  # On a CPU the layers race during these.
# A search spends its time on the longest problems, and a decode step's are short beside a
# prefill's. So that model has a search of its own, which comes first.
TUNED_APART, SHARE_TUNED_APART = "llama-decode", 1 / 3

# These inputs have no padding, so in eager mode transformers passes no mask to PyTorch's attention.
# In a graph it would, and take a slower kernel. It builds no mask for an attention of another name.
UNMASKED_SDPA = "unmasked"
transformers.AttentionInterface.register(UNMASKED_SDPA, transformers.AttentionInterface()["sdpa"])


@dataclass(frozen=True)
class Case:
    model: nn.Module
    run: Callable[[nn.Module], Tensor]
    tolerance: float = TOLERANCE


def build(kind: Any, config: Any, dtype: torch.dtype = torch.bfloat16) -> nn.Module:
    attention = "eager" if isinstance(config, transformers.ResNetConfig) else UNMASKED_SDPA
    model = kind.from_config(config, dtype=dtype, attn_implementation=attention)
    return model.eval().requires_grad_(False)


@cache
def llama(layers: int) -> nn.Module:
    """With the sizes of Llama 3 8B."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    return build(transformers.AutoModelForCausalLM, config)


@cache
def qwen3_moe(layers: int) -> nn.Module:
    """With the sizes of Qwen3-30B-A3B.

    As transformers initialises it, attention makes all tokens alike, and they all choose the same
    few experts. Larger embeddings and smaller attention outputs keep the routing spread out.
    """
    config = transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    )
    model = build(transformers.AutoModelForCausalLM, config)
    model.model.embed_tokens.weight.normal_()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(0.1)
    return model


def decode(model: nn.Module, tolerance: float, batch: int = 16, context: int = 128) -> Case:
    tokens = torch.randint(1000, (batch, 1))
    shape = batch, model.config.num_key_value_heads, context, model.config.head_dim
    keys, values = (torch.randn(shape, dtype=model.dtype) for _ in range(2))
    cache = transformers.DynamicCache()
    for index in range(model.config.num_hidden_layers):
        cache.update(keys, values, index)

    def run(model: nn.Module) -> Tensor:
        for layer in cache.layers:  # Each step appends to the same context.
            layer.keys, layer.values = keys, values
        return model(tokens, past_key_values=cache).logits

    return Case(model, run, tolerance)


def prefill(model: nn.Module, tolerance: float, length: int, logits: int = 1) -> Case:
    tokens = torch.randint(model.config.vocab_size, (1, length))

    def run(model: nn.Module) -> Tensor:
        return model(tokens, use_cache=False, logits_to_keep=logits).logits

    return Case(model, run, tolerance)


def text_model(config: Any, batch: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    tokens = torch.randint(1000, (batch, 128))
    return Case(build(transformers.AutoModel, config, dtype), lambda model: model(tokens)[0])


def image_model(config: Any, batch: int) -> Case:
    model = build(transformers.AutoModel, config).to(memory_format=torch.channels_last)
    images = torch.randn(batch, 3, 224, 224, dtype=torch.bfloat16)
    images = images.contiguous(memory_format=torch.channels_last)
    return Case(model, lambda model: model(images)[0])


def builders(llama_layers: int, moe_layers: int) -> dict[str, Callable[[], Case]]:
    return {
        "llama-decode": lambda: decode(llama(llama_layers), TOLERANCE),
        "llama-prefill": lambda: prefill(llama(llama_layers), TOLERANCE, 1024),
        "qwen3-moe-decode": lambda: decode(qwen3_moe(moe_layers), MOE_TOLERANCE),
        "qwen3-moe-prefill": lambda: prefill(qwen3_moe(moe_layers), MOE_TOLERANCE, 4096, logits=16),
        "bert": lambda: text_model(transformers.BertConfig(), 8),
        "gpt2": lambda: text_model(transformers.GPT2Config(use_cache=False), 8),
        "vit": lambda: image_model(transformers.ViTConfig(), 8),
        "resnet50": lambda: image_model(transformers.ResNetConfig(), 32),
        "distilbert-bf16": lambda: text_model(transformers.DistilBertConfig(), 1),
        "distilbert-fp32": lambda: text_model(transformers.DistilBertConfig(), 1, torch.float32),
    }


class Log:
    """Prints each line at once, with the time since the start, and lets one model fail alone."""

    def __init__(self) -> None:
        self.start, self.has_failures = time.monotonic(), False

    def __call__(self, line: str) -> None:
        print(f"[{time.monotonic() - self.start:5.1f} s] {line}", flush=True)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.has_failures = True
            self(f"{what}: FAILED\n{traceback.format_exc(limit=-4)}")


def twin_of(model: nn.Module) -> nn.Module:
    """A copy on the same weights. Both sides are copies, since a copy is a little slower to run."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return copy.deepcopy(model, shared)


def patched_twin(model: nn.Module, ranking: Path, always: bool) -> nn.Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No layer of this model can use")  # The other models'.
        return cktune.torch.patch(twin_of(model), ranking, always=always)


def compare(case: Case, patched: nn.Module, graph: bool, device: torch.device, rounds: int) -> str:
    sides = twin_of(case.model), patched
    runs: list[Callable[[], Tensor]] = [partial(case.run, model) for model in sides]
    served: list[int] = []

    def counted_run() -> Tensor:
        before = calls_on_kernels(patched)
        output = case.run(patched)
        served.append(calls_on_kernels(patched) - before)
        return output

    if graph:
        runs = [comparing.as_graph(runs[0]), comparing.as_graph(counted_run)]
    for _ in range(WARM_UP_RUNS):
        expected, found = (comparing.tensors_in(run()) for run in runs)
    times = comparing.interleaved_times([*map(Side, runs)], [device], rounds, SAMPLE_SECONDS)
    comparison = Comparison.of(times[0], times[1], comparing.relative_error(expected, found))
    if comparison.error > case.tolerance:
        raise ValueError(f"The outputs differ too much: {comparison}")
    if not graph:
        counted_run()
    return f"{comparison}; {served[-1]} calls a run on cktune's kernels"


def calls_of(model: nn.Module) -> list[cktune.torch.Calls]:
    is_patched = any(layer.adapter for layer in layers_of(model))
    return cktune.torch.calls(model) if is_patched else []


def calls_on_kernels(model: nn.Module) -> int:
    return sum(row.count for row in calls_of(model) if row.kernel)


def tune(cases: dict[str, Case], ranking: Path, budget: float, device: torch.device) -> str:
    """In one search, since starting one takes seconds."""
    layers = [layer for case in cases.values() for layer in layers_of(case.model)]
    workload = tuning.capture_usable(layers, lambda: [c.run(c.model) for c in cases.values()])
    tuning.search(workload, ranking, budget, device)
    entries = cktune.Ranking.load(ranking).entries
    ranked = [entries[problem] for problem in workload.problems if problem in entries]
    return (
        f"{len(ranked)} of {len(workload.problems)} problems have a winner, "
        f"and {sum(entry.partial for entry in ranked)} of those searches were cut short"
    )


def stages(names: list[str], budget: float) -> list[tuple[list[str], float]]:
    """The models that are tuned together, and their seconds."""
    others = [name for name in names if name != TUNED_APART]
    if not others or others == names:
        return [(names, budget)]
    return [([TUNED_APART], budget * SHARE_TUNED_APART), (others, budget * (1 - SHARE_TUNED_APART))]


def built(wanted: dict[str, Callable[[], Case]], device: torch.device, log: Log) -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for name, builder in wanted.items():
        with log.attempt(f"{name}, building"):
            with device:
                case = builder()
            case.run(case.model)
            cases[name] = case
    log(f"Built {', '.join(cases)}")
    return cases


def main(
    ranking: Annotated[Path, typer.Argument(help="The winners are merged into this.")],
    model: Annotated[list[str] | None, typer.Option(help="By default, the device's.")] = None,
    device: str = "cuda",
    budget: Annotated[float, typer.Option(min=0, help="Seconds of tuning in all, or 0.")] = 84,
    always: Annotated[bool, typer.Option(help="As for patch.")] = False,
    llama_layers: Annotated[int, typer.Option(min=1)] = 32,
    moe_layers: Annotated[int, typer.Option(min=1, help="Each takes 1.2 GB. It has 48.")] = 24,
    rounds: Annotated[int, typer.Option(min=comparing.LEAST_ROUNDS)] = 31,
    verbose: Annotated[bool, typer.Option(help="Show where each model's calls went.")] = False,
) -> None:
    log, known = Log(), builders(llama_layers, moe_layers)
    place = torch.empty(0, device=device).device
    on_cpu = place.type == "cpu"
    usual = (name for name in known if not name.startswith("qwen3-moe"))
    names = model or [name for name in usual if name.startswith("distilbert") == on_cpu]
    if unknown := set(names) - known.keys():
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(known)}.")
    where = "CPU" if on_cpu else torch.cuda.get_device_name(place)
    log(f"{where}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    torch.manual_seed(0)
    for stage, seconds in stages(names, budget):
        cases = built({name: known[name] for name in stage}, place, log)
        if cases and seconds:
            with log.attempt("tuning"):
                log(tune(cases, ranking, seconds, place))
        gc.freeze()  # A full collection over transformers' objects would outlast several samples.
        patched: dict[str, nn.Module] = {}
        # Graphs come last, since a failed capture can leave CUDA unusable.
        for mode in ["eager"] if on_cpu else ["eager", "graph"]:
            for name, case in cases.items():
                with log.attempt(f"{name}, {mode}"):
                    if name not in patched:
                        patched[name] = patched_twin(case.model, ranking, always)
                    result = compare(case, patched[name], mode == "graph", place, rounds)
                    log(f"{name}, {mode}: {result}")
        for name, twin in patched.items() if verbose else ():
            with log.attempt(f"{name}, calls"):
                print(name, *calls_of(twin), sep="\n  ", flush=True)
    raise typer.Exit(int(log.has_failures))


if __name__ == "__main__":
    typer.run(main)
