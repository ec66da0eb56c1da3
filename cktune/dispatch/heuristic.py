"""Ranking a library of kernels for any problem: the analytic model, and a learned correction."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from cktune.dispatch.convolution_terms import EXTRA_TERMS, estimate_convolution
from cktune.dispatch.estimates import LATEST_TERMS, TERMS
from cktune.dispatch.terms import Machine, Sizes, Traits
from cktune.errors import InputError
from cktune.kernels.families import families, space_of
from cktune.kernels.family import MOST_COST_TERMS
from cktune.kernels.key import KernelKey
from cktune.model.operation_registry import default_op_for, operation_named
from cktune.model.problem_base import Variant
from cktune.model.problems import AnyProblem
from cktune.model.records import OWN_METHODS
from cktune.model.types import DataType, Direction, Layout
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.gemm.problem import Problem

Array = npt.NDArray[np.float64]
Layer = tuple[Array, Array]
"""Weights, inputs by outputs, and biases."""

LARGEST_CORRECTION = 1.5
"""As a logarithm. It limits the networks' errors far from their training data."""

_TYPE_NAMES = frozenset(DataType)
_MAY_BE_ZERO = [name for name, default in Traits._field_defaults.items() if default == 0]
_TWINS = {DataType.FP16: DataType.BF16, DataType.BF16: DataType.FP16}


@cache
def words_of(name: str) -> frozenset[str]:
    """The parts of an id, as features. Numbers and booleans are tagged with their position."""
    parts = enumerate(name.split("_"))
    return frozenset(
        f"{index}:{part}" if part[:1].isdigit() or part in ("True", "False") else part
        for index, part in parts
        if part not in _TYPE_NAMES
    )


@dataclass(frozen=True, eq=False)
class Library:
    """Kernels that compute one variant."""

    machine: Machine
    ids: tuple[str, ...]
    traits: Array
    """A row for each of the fields of Traits, and a column for each kernel."""
    arch: str = ""

    @classmethod
    def of(cls, machine: Machine, kernels: Mapping[str, Traits], arch: str = "") -> Self:
        table = np.array(list(kernels.values()), float).reshape(len(kernels), len(Traits._fields))
        return cls(machine, tuple(kernels), np.ascontiguousarray(table.T), arch)

    @cached_property
    def _self_estimating(self) -> dict[int, KernelKey]:
        """By index, the kernels of the families that estimate their own times."""
        untiled = (family for family in families() if not family.is_tiled_product)
        marks = [f"_{pipeline}_" for family in untiled for pipeline in family.pipelines]
        keys: dict[int, KernelKey] = {}
        for place, name in enumerate(self.ids):
            with suppress(InputError):  # An imported name may be anything.
                if any(mark in name for mark in marks):
                    key = KernelKey.parse(name, self.arch)
                    keys |= {} if space_of(key).violation(key) else {place: key}
        return keys

    def terms(self, problem: AnyProblem, name: str = LATEST_TERMS) -> tuple[Array, Array]:
        """Analytic log times, and a row of terms for each kernel."""
        machine, chosen, traits = self.machine, TERMS[name], Traits(*self.traits)
        own_us = np.zeros(len(self.ids))
        for place, key in self._self_estimating.items():
            if key.signature.op == problem.op:
                rates = machine.unit_flops_per_us, machine.bytes_per_us
                family = space_of(key).family
                if chosen.models_convolutions:
                    own_us[place] = family.microseconds(key, problem, *rates)
                else:
                    own_us[place] = family.original_microseconds(key, problem, *rates)
        estimate = chosen.estimate
        if chosen.models_convolutions and isinstance(problem, ConvProblem):
            own_terms = self._cost_terms(problem)[: chosen.family_terms]
            times, terms = estimate_convolution(
                problem, traits, own_us, own_terms, machine, estimate
            )
        else:
            times, terms = estimate(Sizes.of(problem), traits, machine, problem.reuse)
            np.log(own_us, out=times, where=own_us > 0)
            if chosen.models_convolutions:
                terms += [0] * (EXTRA_TERMS + chosen.family_terms)
        table = np.empty((len(terms), len(self.ids)))
        for row, term in zip(table, terms, strict=True):  # Far quicker than np.broadcast_arrays.
            row[:] = term
        return times, table.T

    def _cost_terms(self, problem: AnyProblem) -> Array:
        """Those of the families that estimate their own times, with a column for each kernel."""
        table = np.zeros((MOST_COST_TERMS, len(self.ids)))
        for place, key in self._self_estimating.items():
            if key.signature.op == problem.op:
                terms = space_of(key).family.cost_terms(key, problem)
                table[: len(terms), place] = terms
        return table

    def words(self, vocabulary: Sequence[str]) -> Array:
        places = {word: place for place, word in enumerate(vocabulary)}
        table = np.zeros((len(self.ids), len(vocabulary)))
        for row, name in zip(table, self.ids, strict=True):
            row[[places[word] for word in words_of(name) if word in places]] = 1
        return table


@dataclass(frozen=True, eq=False)
class Correction:
    """The mean of a few small ReLU networks, whose inputs are the terms and then the words."""

    vocabulary: tuple[str, ...]
    lowest: Array
    highest: Array
    """Terms are clipped to the range of the training data."""
    networks: tuple[tuple[Layer, ...], ...]

    def __call__(self, terms: Array, offsets: Sequence[Array]) -> Array:
        held, total = np.clip(terms, self.lowest, self.highest), np.zeros(len(terms))
        for (first, *later), offset in zip(self.networks, offsets, strict=True):
            values = held @ first[0][: len(self.lowest)] + offset
            for weights, biases in later:
                values = np.maximum(values, 0) @ weights + biases
            total += values[:, 0]
        return np.clip(total / len(self.networks), -LARGEST_CORRECTION, LARGEST_CORRECTION)


@lru_cache(64)
def _offsets(correction: Correction, library: Library) -> list[Array]:
    """The part of each first layer that is the same for every problem."""
    words, count = library.words(correction.vocabulary), len(correction.lowest)
    return [words @ first[0][count:] + first[1] for first, *_ in correction.networks]


class Quality(NamedTuple):
    """The top pick's speed relative to the best, on shapes whose (N, K) were held out."""

    shapes: int
    mean: float
    tenth_percentile: float
    worst: float
    unmeasured: int = 0
    """Shapes whose top pick has no time. They count by their first pick that has one, if any."""

    @classmethod
    def of(cls, efficiencies: Sequence[float]) -> Self:
        figures = np.mean(efficiencies), np.quantile(efficiencies, 0.1), min(efficiencies)
        mean, tenth_percentile, worst = (round(float(figure), 4) for figure in figures)
        return cls(len(efficiencies), mean, tenth_percentile, worst)


@dataclass(frozen=True, eq=False)
class Model:
    """With no correction it is the analytic model alone."""

    libraries: Mapping[Variant, Library] = field(default_factory=dict)
    correction: Correction | None = None
    method: str | None = None
    """How its measurements were made."""
    quality: Quality | None = None
    terms: str = LATEST_TERMS
    """Which analytic model its correction was fitted to."""

    def corrects(self, problem: AnyProblem) -> bool:
        """What was learned from plain GEMMs says too little about other kinds of problem."""
        kind = problem.op, problem.variant.b_dtype.is_four_bit
        kinds = ((each.op, each.b_dtype.is_four_bit) for each in self.libraries)
        return bool(self.correction) and kind in kinds

    def log_times(self, problem: AnyProblem, library: Library) -> Array:
        """Good for ordering one problem's kernels, and only rough as times."""
        times, terms = library.terms(problem, self.terms)
        if self.correction is None or not self.corrects(problem):
            return times
        return times + self.correction(terms, _offsets(self.correction, library))

    def ranked(self, problem: AnyProblem) -> Iterator[tuple[str, float]]:
        """Ids, best first, each with its predicted time over the best's. Some may not fit."""
        library, rename = self.library_for(problem.variant)
        if library is None:
            return
        # Rounded, so that another machine's last digit seldom reorders equals.
        times = np.round(self.log_times(problem, library), 9)
        order = np.argsort(times, kind="stable")
        for index in order:
            yield library.ids[index].replace(*rename, 1), math.exp(times[index] - times[order[0]])

    def library_for(self, variant: Variant) -> tuple[Library | None, tuple[str, str]]:
        """The library that serves the variant, and the substring to replace in its ids.

        fp16 and bf16 kernels differ only in an instruction, so each library serves both types.
        cktune's kernels differ little between layouts, though not every id is legal in each.
        """
        dtype, layout = variant.dtype, variant.layout
        twins = [_TWINS[dtype]] if dtype in _TWINS and set(variant[:3]) == {dtype} else []
        borrows = self.method in OWN_METHODS and Layout.RCR in operation_named(variant.op).layouts
        for order in (layout, Layout.RCR) if borrows else (layout,):
            for like in (variant, *(Variant(t, t, t, *variant[3:]) for t in twins)):
                if library := self.libraries.get(like._replace(layout=order)):
                    old, new = (
                        (str(like.dtype), str(dtype))
                        if order is layout
                        else ("_rcr_", f"_{layout}_")
                    )
                    if order is not layout and like is not variant:
                        old, new = f"{like.dtype}{old}", f"{dtype}{new}"
                    return library, (old, new)
        return None, ("", "")

    def stored_traits(self, library: Library) -> Array:
        """The rows of its traits that these terms read."""
        return library.traits[: TERMS[self.terms].traits]

    def to_json(self) -> dict[str, Any]:
        correction = self.correction
        return {
            "terms": self.terms,
            "method": self.method,
            "held_out": self.quality and self.quality._asdict(),
            "libraries": [
                {
                    **variant.fields,
                    "machine": list(library.machine),
                    "kernels": dict(
                        zip(library.ids, _plain(self.stored_traits(library).T), strict=True)
                    ),
                }
                for variant, library in sorted(self.libraries.items())
            ],
            "correction": correction
            and {
                "vocabulary": correction.vocabulary,
                "lowest": _plain(correction.lowest),
                "highest": _plain(correction.highest),
                "networks": [
                    [list(map(_plain, layer)) for layer in n] for n in correction.networks
                ],
            },
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any], arch: str) -> Self:
        if (name := document["terms"]) not in TERMS:
            raise InputError(f"its heuristic has the terms {name!r}. Upgrade cktune.")
        stored, quality = document["correction"], document["held_out"]
        correction = stored and Correction(
            vocabulary=tuple(map(str, stored["vocabulary"])),
            lowest=_array(stored["lowest"]),
            highest=_array(stored["highest"]),
            networks=tuple(
                tuple((_array(w), _array(b)) for w, b in net) for net in stored["networks"]
            ),
        )
        libraries = dict(_read_library(stored, arch) for stored in document["libraries"])
        model = cls(libraries, correction, document["method"], quality and Quality(**quality), name)
        for library in list(libraries.values())[:1]:
            with np.errstate(all="raise", under="ignore"):  # What does not fit raises here.
                terms = library.terms(Problem(1, 1, 1), name=name)[1]
                if correction:
                    correction(terms, _offsets(correction, library))
        return model


def _plain(values: Array) -> Any:
    if values.ndim > 1:
        return list(map(_plain, values))
    return [int(value) if value.is_integer() else value for value in values.tolist()]


def _array(values: Any) -> Array:
    if not np.isfinite(array := np.array(values, float)).all():
        raise InputError("its heuristic holds a number that is not finite.")
    return array


def _read_library(stored: Mapping[str, Any], arch: str) -> tuple[Variant, Library]:
    dtype, b_dtype, out_dtype = (DataType(stored[name]) for name in Variant._fields[:3])
    kernels = {str(name): Traits(*_array(row)) for name, row in stored["kernels"].items()}
    library = Library.of(Machine(*_array(stored["machine"]).tolist()), kernels, arch)
    sizes = np.delete(library.traits, list(map(Traits._fields.index, _MAY_BE_ZERO)), 0)
    if not kernels or min(library.machine) <= 0 or sizes.min() <= 0:
        raise InputError(
            "its heuristic has a library that is empty, or a size that is not positive."
        )
    direction = Direction(stored.get("direction", Direction.NONE))
    layout = Layout(stored["layout"])
    op = operation_named(stored.get("op", default_op_for(layout))).name
    return Variant(dtype, b_dtype, out_dtype, layout, op, direction), library
