"""A ranking as a C++ header: its data, and the model's terms, filled into native/export/."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cktune.dispatch.estimates import TERMS
from cktune.dispatch.heuristic import LARGEST_CORRECTION, Array, Library, Model
from cktune.dispatch.ranking import Ranking
from cktune.dispatch.terms import Machine, Sizes, Traits
from cktune.errors import InputError
from cktune.export.ck_ranking import of_ck_instances
from cktune.files import NATIVE
from cktune.model.problem_base import Variant
from cktune.model.records import TILE_ENGINE
from cktune.ops.gemm import GEMM
from cktune.ops.gemm.problem import gemm_of
from cktune.report.escaping import cpp_string

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_CALLS = {"minimum": "fmin", "maximum": "fmax", "power": "pow"}


class _Value(np.lib.mixins.NDArrayOperatorsMixin):
    """A number whose arithmetic writes C++, so that the terms are written down only once."""

    def __init__(self, text: str, lines: list[str]) -> None:
        self.text, self._lines = text, lines

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> "_Value":
        name, texts = ufunc.__name__, list(map(_spelled, inputs))
        call = f"std::{_CALLS.get(name, name)}({', '.join(texts)})"
        value = _Value(f"v{len(self._lines)}", self._lines)
        expression = f" {_INFIX[name]} ".join(texts) if name in _INFIX else call
        # A term may go unread, and users build with warnings as errors.
        self._lines.append(f"[[maybe_unused]] const double {value.text} = {expression};")
        return value


def _spelled(number: Any) -> str:
    return number.text if isinstance(number, _Value) else repr(float(number))


def as_header(ranking: Ranking) -> str:
    """CK's problem has only sizes, so it matches only entries with plain storage and scalars."""
    ranking = of_ck_instances(ranking) or ranking
    model = ranking.model or Model()
    exact: dict[Variant, list[str]] = {}
    variants = {*model.libraries, *(problem.variant for problem in ranking.entries)}
    gemms = {variant for variant in variants if variant.op == GEMM}
    for problem, entry in ranking.entries.items():
        (m, n, k, _), variant = problem.product, problem.variant
        if variant in gemms and problem == gemm_of(variant, m, n, k):
            ids = _braced(map(cpp_string, entry.without_libraries))
            exact.setdefault(variant, []).append(f"\n    {{{m}, {n}, {k}, {ids}}}")
    # C++ takes the first match, so sort by default types for B and C, then by most entries.
    operations = sorted(
        {*exact, *gemms.intersection(model.libraries)},
        key=lambda o: (o[1:3] != (o.dtype, o.dtype.default_output), -len(exact.get(o, ())), o),
    )
    if not operations:
        raise InputError("The ranking has no heuristic, and no entry that CK's problem can state.")
    families = [_family(variant, exact.get(variant, []), model) for variant in operations]
    parts = {
        "DEVICE": cpp_string(str(ranking.device)),
        "MODEL": model_header().rstrip(),
        "FAMILIES": ",\n".join(families),
        "CORRECTION": _correction(model),
    }
    return _filled("heuristic.h", parts)


def is_from_ck_kernels(ranking: Ranking) -> bool:
    """Whether the header's order comes from timing CK's own code."""
    return ranking.methods == {TILE_ENGINE} or of_ck_instances(ranking) is not None


def model_header() -> str:
    """The model's code with no data, which a bundle reads at run time."""
    return _filled("model.h", {name.upper(): _terms(name) for name in TERMS})


def _filled(name: str, parts: Mapping[str, str]) -> str:
    lines = (NATIVE / "export" / name).read_text(encoding="utf-8").splitlines()
    return "".join(f"{parts.get(line.strip().removeprefix('// @'), line)}\n" for line in lines)


def _terms(name: str) -> str:
    lines: list[str] = []

    def values(kind: Any, array: str) -> Any:
        return kind(*(_Value(f"{array}[{i}]", lines) for i in range(len(kind._fields))))

    time, terms = TERMS[name].estimate(
        values(Sizes, "size"), values(Traits, "kernel"), values(Machine, "machine")
    )
    result = f"return {{{time.text}, {_braced(map(_spelled, terms))}}};"
    return "\n".join(f"  {line}" for line in [*lines, result])


def _family(variant: Variant, exact: list[str], model: Model) -> str:
    library: Library | None = model.libraries.get(variant)
    kernels = []
    if library:
        words = library.words(model.correction.vocabulary if model.correction else ())
        for name, traits, row in zip(
            library.ids, model.stored_traits(library).T, words, strict=True
        ):
            indices = _braced(map(str, np.flatnonzero(row)))
            kernels.append(f"\n    {{{cpp_string(name)}, {_numbers(traits)}, {indices}}}")
    names = map(cpp_string, variant.fields.values())
    sizes = str(variant.dtype.size), str(variant.out_dtype.size)
    machine = _numbers(np.array(library.machine if library else ()))
    return "  " + _braced([*names, *sizes, machine, _braced(exact), _braced(kernels)])


def _correction(model: Model) -> str:
    if (correction := model.correction) is None:
        return ""
    networks = (
        _braced(f"\n    Layer{{{_numbers(w.ravel())},\n     {_numbers(b)}}}" for w, b in layers)
        for layers in correction.networks
    )
    bounds = _numbers(correction.lowest), _numbers(correction.highest)
    return ",\n".join([f"  {LARGEST_CORRECTION}", *bounds, _braced(networks)])


def _numbers(values: Array) -> str:
    return _braced(repr(float(value)).removesuffix(".0") for value in values)


def _braced(items: Iterable[str]) -> str:
    return f"{{{', '.join(items)}}}"
