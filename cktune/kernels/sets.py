"""Kernel sets: named lists of declarations, from Python, TOML or Composable Kernel's JSON."""

import contextlib
import json
import os
import re
import runpy
import sys
import tomllib
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cktune.errors import InputError, unknown_name
from cktune.files import parsing, read_text, shipped
from cktune.kernels import ck_registry, tile_engine
from cktune.kernels.builders import Algorithm, Signature, pattern_of
from cktune.kernels.key import KernelKey
from cktune.kernels.patterns import ANY, Pattern, expand, legal_keys, op_of, read_alternatives
from cktune.kernels.user.key import keys_of, read_recipe
from cktune.kernels.user.recipe import Recipe
from cktune.model.arch import Backend, architecture, architectures
from cktune.model.operation_registry import DEFAULT_OP, operation_named
from cktune.model.problem_base import Variant
from cktune.runtime.discovery import resolve_arch

_VERSION = 1


@dataclass(frozen=True)
class _Declaration:
    pattern: Pattern | Recipe
    archs: frozenset[str]
    origin: str
    borrowed: bool = False
    """From tile_engine, which drops illegal values and takes type and layout as build options."""

    @property
    def op(self) -> str:
        return DEFAULT_OP if isinstance(self.pattern, Recipe) else op_of(self.pattern)

    def keys(self, arch: str, options: Pattern) -> list[KernelKey]:
        if isinstance(self.pattern, Recipe):
            return keys_of(self.pattern, arch)
        if self.borrowed:
            return expand({**options, **self.pattern}, arch, strict=False)
        return expand(self.pattern, arch)


class KernelSet:
    """Declarations that expand, for an architecture, into the legal keys they describe."""

    def __init__(self, name: str, description: str = "") -> None:
        self.name, self.description = name, description
        self._declarations: list[_Declaration] = []
        self._path: Path | None = None

    def add(
        self, signature: Signature, algorithm: Algorithm, arch: str | Sequence[str] = ANY
    ) -> Self:
        """`arch` is a name, several, `hip`, `cuda` or `cpu` for all of that kind, or `*`."""
        self._declare(pattern_of(signature, algorithm), arch)
        return self

    def add_source(
        self,
        source: str | os.PathLike[str],
        arch: str | Sequence[str] | None = None,
        **fields: Any,
    ) -> Self:
        """The user's own kernel. The fields are those of a TOML table that has a `source`."""
        recipe = read_recipe({"source": source, **fields}, Path())
        self._declare(recipe, arch or recipe.default_arch)
        return self

    def add_python(self, python: str, arch: str | Sequence[str] = ANY, **fields: Any) -> Self:
        """The user's function, as in `mine.py:product`, with the fields of its TOML table."""
        self._declare(read_recipe({"python": python, **fields}, Path()), arch)
        return self

    def _declare(
        self, pattern: Pattern | Recipe, arch: str | Sequence[str], borrowed: bool = False
    ) -> None:
        archs: set[str] = set()
        for name in [arch] if isinstance(arch, str) else arch:
            group = [a.name for a in architectures().values() if name in (ANY, a.backend)]
            archs.update(
                group if name == ANY or name in list(Backend) else [architecture(name).name]
            )
        origin = f"Kernel set {self.name}, declaration {len(self) + 1}"
        self._declarations.append(_Declaration(pattern, frozenset(archs), origin, borrowed))

    def __len__(self) -> int:
        """The number of declarations, on all architectures."""
        return len(self._declarations)

    @property
    def archs(self) -> list[str]:
        return sorted({arch for declaration in self._declarations for arch in declaration.archs})

    @property
    def files(self) -> list[Path]:
        """The file that it was loaded from, if any, and the sources of its users' kernels."""
        patterns = (declaration.pattern for declaration in self._declarations)
        sources = [pattern.source for pattern in patterns if isinstance(pattern, Recipe)]
        return [self._path, *sources] if self._path else sources

    def expand(
        self,
        arch: str | None = None,
        *,
        op: str | None = None,
        dtype: str | None = None,
        layout: str | None = None,
    ) -> list[KernelKey]:
        """`arch` defaults to that of the best device here, and `op` to every operation.

        `dtype` and `layout` serve a tile_engine configuration that states none.
        """
        target, keys = resolve_arch(arch), []
        wanted_op = operation_named(op).name if op else None
        options = {
            name: read_alternatives(name, v)
            for name, v in (("dtype", dtype), ("layout", layout))
            if v
        }
        for declaration in self._declarations:
            if target in declaration.archs and wanted_op in (None, declaration.op):
                try:
                    keys += declaration.keys(target, options)
                except InputError as error:
                    raise InputError(f"{declaration.origin}: {error}") from None
        return distinct(keys)

    def narrowed(self, arch: str, variant: Variant) -> list[KernelKey]:
        """Only the keys that compute the variant, which are quicker to find. Nothing is refused.

        A declaration that does not state B's or C's type serves any that its family has.
        """
        wanted = {name: (value,) for name, value in variant.fields.items()}
        unstated: dict[str, tuple[Any, ...]] = {
            "b_dtype": (ANY,),
            "out_dtype": (ANY,),
            "direction": (ANY,),
            "op": (ANY,),
            "layout": operation_named(variant.op).layouts[:1],
        }
        keys: list[KernelKey] = []
        for declaration in self._declarations:
            pattern = declaration.pattern
            elsewhere = arch not in declaration.archs or declaration.op != variant.op
            if elsewhere or isinstance(pattern, Recipe):
                continue
            stated = {**unstated, **pattern}
            if all({ANY, *value} & set(stated.get(name, ())) for name, value in wanted.items()):
                keys += legal_keys({**pattern, **wanted}, arch)
        if not keys and variant != variant.unrounded:
            return self.narrowed(arch, variant.unrounded)
        return distinct(keys)

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> "KernelSet":
        """A shipped set's name, a TOML or JSON file, or a Python file, whose sets are joined."""
        known = shipped("sets")
        path = known.get(os.fspath(source), Path(source))
        if path.suffix.lower() == ".py":
            loaded = _read_python(path)
        elif path.suffix.lower() == ".json":
            loaded = _read_json(path)
        elif path.suffix or os.path.isfile(path):  # noqa: PTH113 (Path raises on an overlong name)
            loaded = _read_toml(path)
        else:
            choices = [*known, "a .toml, .json or .py file"]
            raise unknown_name("kernel set", os.fspath(source), choices)
        loaded._path = path
        return loaded


def distinct(keys: Iterable[KernelKey]) -> list[KernelKey]:
    """Without repeats. Results are stored by id, so two kernels must never share one."""
    found: dict[str, KernelKey] = {}
    for key in keys:
        if found.setdefault(key.id, key) != key:
            raise InputError(f"Two different kernels are called {key.id}. Give each a `name`.")
    return list(found.values())


def shipped_sets() -> list[KernelSet]:
    return [KernelSet.load(name) for name in shipped("sets")]


def _read_toml(path: Path) -> KernelSet:
    """Fields at the top of the file hold for every [[kernels]] table that does not restate them."""
    text = read_text(path)
    with parsing(path, "kernel set"):
        shared = _normalised(tomllib.loads(text))
        if (version := _tidied(shared.pop("version", _VERSION))) > _VERSION:
            raise InputError(f"this is a version {version} kernel set. Upgrade cktune.")
        kernel_set = KernelSet(
            str(shared.pop("name", path.stem)), str(shared.pop("description", ""))
        )
        tables = shared.pop("kernels", None)
        if not tables or not isinstance(tables, list):
            raise InputError("it declares no kernels. Add a [[kernels]] table.")
        for table in tables:
            fields = shared | _normalised(table)
            arch = _tidied(fields.pop("arch", None))
            if {"source", "entry", "python"} & set(fields):
                recipe = read_recipe(fields, path.parent)
                kernel_set._declare(recipe, arch or recipe.default_arch)
            else:
                for own in _for_each_op(fields):
                    pattern = {name: read_alternatives(name, _tidied(v)) for name, v in own.items()}
                    kernel_set._declare(pattern, ANY if arch is None else arch)
    return kernel_set


def _for_each_op(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """A pattern has one operation, so a table that lists several is a pattern for each."""
    ops = fields.get("op")
    return [fields | {"op": op} for op in ops] if ops and isinstance(ops, list) else [fields]


def _read_json(path: Path) -> KernelSet:
    text = read_text(path)
    with parsing(path, "tile_engine configuration"):
        document = json.loads(text)
        config = _normalised(document)
    if {"metadata", "kernels"} <= config.keys():
        return _read_ck_registry(document, path)
    with parsing(path, "tile_engine configuration"):
        kernel_set = KernelSet(str(config.get("kernel_set_name", path.stem)))
        config = _tidied(config)
        kernel_set._declare(
            tile_engine.read_pattern(config, path),
            tile_engine.read_targets(config, path),
            borrowed=True,
        )
    return kernel_set


def _read_ck_registry(document: dict[str, Any], path: Path) -> KernelSet:
    kernel_set = KernelSet(path.stem)
    with parsing(path, "registry export of CK"):
        if not ck_registry.is_ck_export(document):
            raise InputError("cktune wrote it. Name the kernel set that it came from.")
        for kernel in ck_registry.read_kernels(document):
            pattern = {name: (value,) for name, value in kernel.key.fields.items()}
            kernel_set._declare(pattern, kernel.arch)
    return kernel_set


def _normalised(table: dict[str, Any]) -> dict[str, Any]:
    return {re.sub(r"[\s-]", "_", name.strip().lower()): value for name, value in table.items()}


def _tidied(value: Any) -> Any:
    """Letter case and spaces are free, and `4.0`, `"4"` and `"True"` are what they look like."""
    if isinstance(value, dict):
        return {name: _tidied(item) for name, item in _normalised(value).items()}
    if isinstance(value, list):
        return [_tidied(item) for item in value]
    if not isinstance(value, str | float):
        return value
    text = str(value).strip().lower()
    if number := re.fullmatch(r"(-?\d{1,18})(\.0)?", text):
        return int(number[1])
    return {"true": True, "false": False}.get(text, text.replace("\u00d7", "x"))


def _read_python(path: Path) -> KernelSet:
    read_text(path)  # For its message when the file is missing.
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output may be promised to JSON.
            names = runpy.run_path(str(path))
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"{where}: {type(error).__name__}: {error}") from None
    sets = list(dict.fromkeys(value for value in names.values() if isinstance(value, KernelSet)))
    if not sets:
        raise InputError(f"{path} declares no kernels. Assign a KernelSet to a module-level name.")
    joined = KernelSet(
        "+".join(s.name for s in sets), " ".join(s.description for s in sets).strip()
    )
    joined._declarations = [declaration for s in sets for declaration in s._declarations]
    return joined
