"""The key of a user's kernel: a recipe, and a value for each of its constants."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from cktune.errors import InputError
from cktune.kernels.key import KernelAlgorithm, KernelKey, KernelSignature, Shape
from cktune.kernels.user.python_recipe import PythonRecipe
from cktune.kernels.user.recipe import Constants, Recipe, Value
from cktune.kernels.user.source_recipe import SourceRecipe
from cktune.model.arch import Backend, architecture
from cktune.ops.gemm import GEMM
from cktune.ops.gemm.problem import Problem

USER_PREFIX = "user_"
_UNKNOWN = Shape(0, 0, 0)


@dataclass(frozen=True)
class UserKey(KernelKey):
    """Its id does not parse back, since only the kernel set knows the source."""

    recipe: Recipe
    constants: Constants

    @classmethod
    def of(cls, recipe: Recipe, constants: Constants, arch: str) -> Self:
        signature = KernelSignature(*recipe.types, recipe.types[0].accumulator, recipe.layout, GEMM)
        algorithm = KernelAlgorithm(tile=_UNKNOWN, wave=_UNKNOWN, warp=_UNKNOWN, pipeline="user")
        return cls(signature, algorithm, arch, recipe, constants)

    @cached_property
    def id(self) -> str:
        stem = f"{USER_PREFIX}{self.recipe.name}", self.signature.dtype, self.signature.layout
        values = (f"{name}={spelled(value)}" for name, value in self.constants)
        return "_".join([*stem, *self.suffixes, *values])

    @property
    def entry(self) -> str:
        """The function, with the constants' values as its template arguments."""
        values = {name: spelled(value) for name, value in self.constants}
        return re.sub(r"\w+", lambda word: values.get(word[0], word[0]), self.recipe.entry)

    @property
    def traits(self) -> dict[str, str]:
        constants = ", ".join(f"{name} = {spelled(value)}" for name, value in self.constants)
        return {
            "Source": str(self.recipe.source),
            "Entry": self.entry,
            "Constants": constants or "none",
            "Constraints": "; ".join(rule.text for rule in self.recipe.constraints) or "none",
        }

    def variables(self, problem: Problem) -> dict[str, Any]:
        """The values of the names that its expressions may use."""
        strides = {
            f"stride_{matrix.name.lower()}": matrix.strides[0] for matrix in problem.matrices
        }
        return vars(problem) | strides | dict(self.constants)

    def broken_constraint(self, problem: Problem) -> str | None:
        values = self.variables(problem)
        broken = next((rule for rule in self.recipe.constraints if not rule(values)), None)
        return f"it needs {broken.text}" if broken else None


def read_recipe(table: Mapping[str, Any], folder: Path) -> Recipe:
    """Relative paths start at `folder`."""
    return (PythonRecipe if "python" in table else SourceRecipe).read(table, folder)


def spelled(value: Value) -> str:
    """As C++ has it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _check_grid(recipe: SourceRecipe, arch: str) -> None:
    on_host = architecture(arch).backend is Backend.CPU
    if on_host and (recipe.grid or recipe.block):
        raise InputError(
            "a host function is called once, so it has no grid or block. "
            'If this is GPU code, state arch = "hip" or "cuda".'
        )
    if not on_host and not (recipe.grid and recipe.block):
        raise InputError(f"a kernel for {arch} needs `grid` and `block`.")


def keys_of(recipe: Recipe, arch: str) -> list[KernelKey]:
    if isinstance(recipe, SourceRecipe):
        _check_grid(recipe, arch)
    keys: list[KernelKey] = [UserKey.of(recipe, chosen, arch) for chosen in recipe.combinations()]
    if not keys:
        raise InputError("the constraints leave no value of the constants.")
    return keys
