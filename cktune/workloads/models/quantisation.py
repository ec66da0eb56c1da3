"""A `quantization_config`: which of a checkpoint's modules are quantised, and how."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from cktune.errors import InputError
from cktune.model.weights import SCALE_BLOCK, SMALLEST_GROUP, WHOLE_ROW
from cktune.workloads.models.config import Config

_METHODS = "fp8, fbgemm_fp8, compressed-tensors, awq, gptq and mxfp4"
_EXCLUDING_SETTINGS = "modules_to_not_convert", "ignored_layers", "ignore"


class Scheme(NamedTuple):
    """How one module is quantised. The default is not at all."""

    weights: str | None = None
    """fp8 or int8, with activations of the same type, or else int4 or mxfp4."""
    scale: str | None = None
    """Of the 8-bit types."""
    group_size: int | None = None
    zero_point: bool = False
    unsupported: str | None = None
    """What it is, if cktune has no such problem."""


class ModuleSet:
    """Names as checkpoints list them: any dotted part of a name, a glob, or `re:` and a pattern."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._parts: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append(_compiled(entry.removeprefix("re:")))
            elif "*" in entry:
                glob = ".*".join(map(re.escape, entry.split("*")))
                self._patterns.append(_compiled(rf"(.*\.)?{glob}(\.|$)"))
            else:
                self._parts.add(entry)

    def has(self, names: Collection[str]) -> bool:
        """`names` are all those that one module goes by."""
        for name in names:
            words = name.split(".")
            spans = ((start, end) for end in range(len(words) + 1) for start in range(end))
            if any(".".join(words[start:end]) in self._parts for start, end in spans):
                return True
        return any(pattern.match(name) for pattern in self._patterns for name in names)


class Quantisation:
    def __init__(self, config: Config | None) -> None:
        self._rules: list[tuple[ModuleSet, Scheme]] = []
        """The first that has a module decides."""
        if config is None:
            return
        method = config.word("quant_method")
        excluded = [entry for name in _EXCLUDING_SETTINGS for entry in config.strings(name)]
        if method != "compressed-tensors" and not config.switch("lm_head"):
            excluded.append("lm_head")
        self._rules.append((ModuleSet(excluded + _gptq_exclusions(config)), Scheme()))
        if method == "compressed-tensors":
            self._rules += _compressed_tensors(config)
        else:
            targets = ["experts"] if method == "mxfp4" else _listed_modules(config) or ["*"]
            self._rules.append((ModuleSet(targets), _scheme_of_method(method, config)))

    def scheme(self, names: Collection[str]) -> Scheme:
        return next((scheme for modules, scheme in self._rules if modules.has(names)), Scheme())


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"quantization_config has the pattern {pattern[:80]!r}: {error}."
        ) from None


def _scheme_of_method(method: str, config: Config) -> Scheme:
    if method == "fp8":
        if block := config.integers("weight_block_size"):
            return _block_fp8(block)
        is_static = config.word("activation_scheme", "dynamic") == "static"
        return Scheme("fp8", "tensor" if is_static else "rowwise")
    if method == "fbgemm_fp8":
        return Scheme("fp8", "rowwise")
    if method == "mxfp4":
        return Scheme("mxfp4", group_size=SMALLEST_GROUP)
    if method not in ("awq", "gptq"):
        raise InputError(
            f"its quant_method is {method or 'not stated'}, and cktune knows {_METHODS}. For the "
            "unquantised model's shapes, remove quantization_config from a copy of the file."
        )
    if (bits := config.integer("bits", 4)) != 4:
        return Scheme(unsupported=f"{method}'s {bits}-bit weights")
    has_zeros = (
        config.switch("zero_point", True) if method == "awq" else not config.switch("sym", True)
    )
    return Scheme("int4", group_size=config.integer("group_size", 128), zero_point=has_zeros)


def _block_fp8(block: Sequence[int]) -> Scheme:
    if list(block) == [SCALE_BLOCK, SCALE_BLOCK]:
        return Scheme("fp8", "block")
    return Scheme(unsupported=f"fp8 weights in blocks of {'x'.join(map(str, block[:3]))}")


def _listed_modules(config: Config) -> list[str]:
    """GPTQ may list the only modules that it quantised, in groups."""
    modules = [
        name for group in config.string_lists("modules_in_block_to_quantize") for name in group
    ]
    return [*modules, "lm_head"] if modules else []


def _gptq_exclusions(config: Config) -> list[str]:
    """In `dynamic`, a pattern after `-:` leaves modules out, and any other changes their bits."""
    dynamic = config.section("dynamic")
    patterns = dynamic.names() if dynamic else []
    if not all(pattern.startswith("-:") for pattern in patterns):
        raise InputError("GPTQ's settings for single modules, in `dynamic`, are not supported.")
    return [f"re:{pattern.removeprefix('-:')}" for pattern in patterns]


def _compressed_tensors(config: Config) -> list[tuple[ModuleSet, Scheme]]:
    """Groups that name their modules come before those for every `Linear`."""
    groups = config.section("config_groups") or Config({})
    named, general = [], []
    for name in groups.names():
        group = Config(groups.get(name), name)
        targets, scheme = group.strings("targets"), _scheme_of_group(group)
        named.append((ModuleSet(targets), scheme))
        if "Linear" in targets:
            general.append((ModuleSet(["*"]), scheme))
    return named + general


def _scheme_of_group(group: Config) -> Scheme:
    weights, activations = group.section("weights"), group.section("input_activations")
    if weights is None:
        return Scheme()
    kind, strategy = _type_name(weights), weights.word("strategy", "tensor")
    if activations is None:
        group_size = WHOLE_ROW if strategy == "channel" else weights.integer("group_size", 0)
        if kind == "int4" and group_size:
            has_zeros = not weights.switch("symmetric", True)
            return Scheme("int4", group_size=group_size, zero_point=has_zeros)
        if kind == "fp4" and group_size == SMALLEST_GROUP:
            return Scheme("mxfp4", group_size=SMALLEST_GROUP)
        return Scheme(unsupported=f"{kind} weights by {strategy} with 16-bit activations")
    strategies = strategy, activations.word("strategy", "tensor")
    is_symmetric = weights.switch("symmetric", True) and activations.switch("symmetric", True)
    if kind in ("fp8", "int8") and _type_name(activations) == kind and is_symmetric:
        if kind == "fp8" and strategy == "block":
            return _block_fp8(weights.integers("block_structure"))
        if {*strategies} <= {"tensor", "channel", "token"}:
            # With a vector on one side, a server expands the other side's scalar to a vector.
            return Scheme(kind, "tensor" if strategies == ("tensor", "tensor") else "rowwise")
    described = f"{kind} weights by {strategy} with {_type_name(activations)} activations"
    return Scheme(unsupported=described if is_symmetric else f"asymmetric {described}")


def _type_name(arguments: Config) -> str:
    prefix = "fp" if arguments.word("type", "int") == "float" else "int"
    return f"{prefix}{arguments.integer('num_bits', 8)}"
