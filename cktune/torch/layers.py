"""Patching a model's linear layers.

A layer only changes its class, for a subclass of the same name. It stays the same object, so its
parameters, hooks and ties are untouched, and `torch.compile` notices the change.
"""

import copy
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from cktune.errors import InputError
from cktune.model.problem import Problem
from cktune.model.problems import AnyProblem
from cktune.torch.loading import Choices, RankingSource, load
from cktune.torch.operators import routed_linear
from cktune.torch.router import Calls, every_number, new_router, numbered

Model = TypeVar("Model", bound=nn.Module)

_ROUTER = "_cktune_router"


class _Routed(nn.Linear):  # type: ignore[misc]
    _cktune_original: type
    _cktune_router: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self._cktune_router is None:
            return super().forward(input)
        return routed_linear(input, self.weight, self.bias, self._cktune_router)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Loaded kernels belong to a process, so a pickle holds the layer as it was before."""
        state = dict(super().__getstate__())
        state.pop(_ROUTER, None)
        return object.__new__, (self._cktune_original,), state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


@cache
def _routed_class(original: type) -> type:
    """`_Routed` comes just ahead of Linear: a subclass's own forward reaches it through super()."""
    bases = (_Routed,) if original is nn.Linear else (original, _Routed)
    return type(original.__name__, bases, {"_cktune_original": original, "__module__": __name__})


def patch(
    model: Model,
    ranking: RankingSource,
    *,
    problems: AnyProblem | Iterable[AnyProblem] = (),
    device: str | torch.device | None = None,
) -> Model:
    """Makes the model's `nn.Linear` layers use a ranking's kernels, in place, and returns it.

    All compiling is done now, for `device` or else the devices that the layers are on. `problems`
    are further ones to prepare. Patching again replaces the ranking, and `unpatch` undoes it.
    """
    layers = _linear_layers(model)
    obstacles = {name: why for name, layer in layers.items() if (why := _why_not(layer))}
    able = [layer for name, layer in layers.items() if name not in obstacles]
    occupied = [parameter.device for parameter in model.parameters()]
    biased = {(layer.out_features, layer.in_features) for layer in able if layer.bias is not None}
    choices = load(ranking, problems, device, occupied, biased)
    if obstacles:
        name, why = next(iter(obstacles.items()))
        warnings.warn(
            f"{len(obstacles)} linear layer(s) are left as they are. The first is "
            f"{name or 'the model itself'}: {why}.",
            stacklevel=2,
        )
    elif mistake := _why_idle(able, choices, occupied if device is None else list(choices)):
        warnings.warn(mistake, stacklevel=2)
    number = new_router(choices)
    for layer in able:
        if not isinstance(layer, _Routed):
            layer.__class__ = _routed_class(layer.__class__)
        vars(layer)[_ROUTER] = number
    return model


def unpatch(model: Model) -> Model:
    """Gives the model's layers back to PyTorch, in place, and returns it."""
    for layer in _linear_layers(model).values():
        vars(layer).pop(_ROUTER, None)
        # Another library may have derived a class from ours since, and that one must stay.
        if original := vars(type(layer)).get("_cktune_original"):
            layer.__class__ = original
    return model


def calls(model: nn.Module | None = None) -> list[Calls]:
    """Where calls have gone, the most frequent first: a patched model's, or else the process's."""
    numbers = every_number()
    if model is not None:
        own = {vars(layer).get(_ROUTER) for layer in _linear_layers(model).values()}
        if not (numbers := [number for number in numbers if number in own]):
            raise InputError("The model has no patched layer.")
    counts: Counter[tuple[Problem | None, str | None, str]] = Counter()
    for number in numbers:
        for row in numbered(number).calls():
            counts[row.problem, row.kernel, row.reason] += row.count
    return [Calls(*way, count) for way, count in counts.most_common()]


def _linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    if not isinstance(model, nn.Module):
        raise InputError(f"A model is a torch.nn.Module, not a {type(model).__name__}.")
    return {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}


def _why_not(layer: nn.Linear) -> str | None:
    if "forward" in vars(layer):
        return "another library has replaced its forward"
    # These two change the layer's class themselves, and count on finding their own there.
    if isinstance(layer, nn.LazyLinear):
        return "it is lazy, so run the model once first"
    if parametrize.is_parametrized(layer) and not isinstance(layer, _Routed):
        return "it is parametrized"
    return None


def _why_idle(layers: list[nn.Linear], choices: Choices, places: list[torch.device]) -> str | None:
    """The likely mistakes that would leave every call to PyTorch."""
    if not layers:
        return "The model has no nn.Linear layer to patch."
    place, problems = next(iter(choices.items()))
    if place not in places:
        return f"The ranking's kernels are on {place}, and serve the model only once it is there."
    sizes = {(problem.n, problem.k) for problem in problems}
    if not any((layer.out_features, layer.in_features) in sizes for layer in layers):
        return "The ranking has no problem of these layers' sizes. Capture the model and tune it."
    return None
