"""Fitting a heuristic to measurements, and judging it on shapes that it has not seen."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from cktune.dispatch.heuristic import Array, Correction, Layer, Library, Model, Quality, words_of
from cktune.dispatch.selection import Selector
from cktune.dispatch.terms import Machine, Traits
from cktune.errors import DeviceError
from cktune.model.arch import DeviceModel
from cktune.model.plan import ceil_div
from cktune.model.problem_base import Variant
from cktune.model.problems import AnyProblem
from cktune.tuning.timings import Timings

FOLDS = 5
_NETWORKS = 3
_MOST_EPOCHS, _MOST_ROUNDS = 300, 60
_FEWEST_SHAPES = 4  # With fewer, a network would only memorise them.

_traits = cache(Traits.of_name)


class Effort(NamedTuple):
    """The defaults are quick, and suit up to a few hundred problems."""

    widths: tuple[int, ...] = (48, 24)
    steps: int = 3000
    batch: int = 128
    most_rows: int = 30_000
    most_words: int = 256
    decay: float = 0.01
    """Of the weights. With thousands of problems, less is better."""


_QUICK = Effort()


def fit(
    timings: Timings,
    device: DeviceModel,
    most_kernels: int | None = None,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> Model:
    """Whole (N, K) are held out, since another M of the same layer is nearly the same shape."""
    layers = sorted({problem.layer for problem in timings})
    folds = [set(layers[start::FOLDS]) for start in range(min(FOLDS, len(layers)))]
    folds, efficiencies, unmeasured = folds if len(layers) > 1 else [], [], 0
    for done, fold in enumerate(folds):
        progress(done, len(folds) + 1)
        held = {problem: t for problem, t in timings.items() if problem.layer in fold}
        seen = {problem: t for problem, t in timings.items() if problem not in held}
        model = train(seen, device, most_kernels)
        efficiencies += list(efficiency(model, held))
        unmeasured += sum(
            _top_pick(model, p, device.arch) not in times for p, times in held.items()
        )
    progress(len(folds), len(folds) + 1)
    quality = Quality.of(efficiencies)._replace(unmeasured=unmeasured) if efficiencies else None
    return replace(train(timings, device, most_kernels), quality=quality)


def efficiency(model: Model, timings: Timings) -> Iterator[float]:
    """For each problem, the best time over that of the model's first pick among those measured."""
    for problem, times in timings.items():
        if pick := next((name for name, _ in model.ranked(problem) if name in times), None):
            yield min(times.values()) / times[pick]


def _top_pick(model: Model, problem: AnyProblem, arch: str) -> str | None:
    """A kernel that is not cktune's own is taken to run anything."""
    selector = Selector(None, arch)
    able = (
        n for n, _ in model.ranked(problem) if not (k := selector.find(n)) or k.supports(problem)
    )
    return next(able, None)


def train(
    timings: Timings, device: DeviceModel, most_kernels: int | None = None, effort: Effort = _QUICK
) -> Model:
    kept = best_library(timings, most_kernels) if most_kernels else None
    names: dict[Variant, set[str]] = {}
    for problem, times in timings.items():
        names.setdefault(problem.variant, set()).update(times.keys() & (kept or times.keys()))
    libraries = {op: _library(device, op, sorted(ids)) for op, ids in names.items() if ids}
    return Model(
        libraries, _correction(timings, device, effort) if len(timings) >= _FEWEST_SHAPES else None
    )


def best_library(timings: Timings, size: int) -> set[str]:
    """The kernels whose best, problem by problem, is fastest on average: greedy, then exchanges."""
    names = sorted({name for times in timings.values() for name in times})
    places = {name: place for place, name in enumerate(names)}
    scores = np.zeros((len(names), len(timings)))
    for column, times in enumerate(timings.values()):
        speeds = min(times.values()) / np.array(list(times.values()))
        scores[[places[name] for name in times], column] = speeds

    def best_addition(members: list[int]) -> int:
        return int(np.maximum(scores, scores[members].max(axis=0, initial=0)).sum(axis=1).argmax())

    chosen: list[int] = []
    while len(chosen) < size and (scores[chosen].max(axis=0, initial=0) < 1).any():
        chosen.append(best_addition(chosen))
    for _ in range(2 * len(chosen)):
        chosen = [*chosen[1:], best_addition(chosen[1:])]
    return {names[place] for place in chosen}


def _library(device: DeviceModel, variant: Variant, names: Collection[str]) -> Library:
    machine = Machine.of(device.arch, variant.dtype, device.compute_units)
    return Library.of(machine, {name: _traits(name, device.arch) for name in names}, device.arch)


def _correction(timings: Timings, device: DeviceModel, effort: Effort) -> Correction:
    counts = Counter(
        w for times in timings.values() for name in times for w in sorted(words_of(name))
    )
    total = sum(map(len, timings.values()))
    vocabulary = sorted(
        word for word, count in counts.most_common(effort.most_words) if count < total
    )
    generator, parts = np.random.default_rng(0), []
    for problem, times in timings.items():
        names = _thinned(times, max(16, effort.most_rows // len(timings)), generator)
        library = _library(device, problem.variant, names)
        predicted, terms = library.terms(problem)
        measured = np.log([times[name] for name in names])
        # Only the order within a problem matters, and most of all near the top.
        weights = np.exp(2 * (measured.min() - measured)) + 0.02
        errors = measured - predicted
        errors = np.clip(errors - np.average(errors, weights=weights), -1.5, 1.5)
        parts.append((terms, library.words(vocabulary), errors, weights / weights.sum()))
    terms, words, errors, weights = map(np.concatenate, zip(*parts, strict=True))
    problems = np.repeat(np.arange(len(parts)), [len(part[0]) for part in parts])
    inputs = np.hstack([terms, words])
    centre = inputs.mean(axis=0)
    spread = np.concatenate([np.maximum(terms.std(axis=0), 0.1), np.ones(len(vocabulary))])
    standardised = ((inputs - centre) / spread).astype(np.float32)
    networks = []
    for seed in range(_NETWORKS):
        (first, bias), *later = _network(standardised, errors, weights, problems, effort, seed)
        layers = [(first / spread[:, None], bias - centre / spread @ first), *later]
        networks.append(tuple((w.round(4) + 0.0, b.round(4) + 0.0) for w, b in layers))
    bounds = terms.min(axis=0).round(4), terms.max(axis=0).round(4)
    return Correction(tuple(vocabulary), *bounds, tuple(networks))


def _thinned(times: dict[str, float], count: int, generator: np.random.Generator) -> list[str]:
    """The fastest quarter of `count`, and a sample of the rest."""
    names = sorted(times, key=lambda name: (times[name], name))
    best, rest = names[: count // 4], names[count // 4 :]
    return best + [rest[i] for i in generator.permutation(len(rest))[: count - len(best)]]


def _network(
    inputs: npt.NDArray[np.float32],
    targets: Array,
    weights: Array,
    problems: npt.NDArray[np.int_],
    effort: Effort,
    seed: int,
) -> list[Layer]:
    """`problems` numbers each row's problem. The weights of one problem's rows add up to 1."""
    try:
        from sklearn.neural_network import MLPRegressor
    except ImportError:
        raise DeviceError(
            'scikit-learn is missing. In a clone of cktune, run pip install ".[fit]".'
        ) from None
    batch = min(effort.batch, len(targets))
    network: Any = MLPRegressor(
        hidden_layer_sizes=effort.widths,
        alpha=effort.decay,
        batch_size=batch,
        learning_rate_init=2e-3,
        random_state=np.random.RandomState(seed),
    )
    epochs = min(_MOST_EPOCHS, ceil_div(effort.steps * batch, len(targets)))
    # Each round of training has a fixed cost, so few rows go through it several times.
    repeats = ceil_div(epochs, _MOST_ROUNDS)
    rounds, rows = epochs // repeats, np.tile(np.arange(len(targets)), repeats)
    round_inputs, round_weights = inputs[rows], weights[rows] / weights.mean()
    shifted, late_layers = targets, []
    for done in range(rounds):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Training interrupted")  # It swallows Ctrl-C.
            try:
                network.partial_fit(round_inputs, shifted[rows], sample_weight=round_weights)
            except UserWarning:
                raise KeyboardInterrupt from None
        # An offset that all of a problem's kernels share changes no order, so it is no error.
        offsets = np.bincount(problems, weights * network.predict(inputs))
        shifted = targets + offsets[problems]
        if done >= 2 * rounds // 3:
            layers = zip(network.coefs_, network.intercepts_, strict=True)
            late_layers.append(deepcopy(list(layers)))
    # The mean over the last rounds has less of the steps' noise than any one of them.
    return [_mean_layer(versions) for versions in zip(*late_layers, strict=True)]


def _mean_layer(versions: Sequence[Layer]) -> Layer:
    weights, biases = zip(*versions, strict=True)
    return np.mean(weights, axis=0, dtype=float), np.mean(biases, axis=0, dtype=float)
