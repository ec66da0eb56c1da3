"""The key of a user's kernel: a recipe, and a value for each of its constants."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from cktune.errors import InputError
from cktune.kernels.key import KernelAlgorithm, KernelKey, KernelSignature, Shape
from cktune.kernels.user.recipe import Constants, Recipe, Value
from cktune.model.arch import Backend, architecture
from cktune.ops.gemm import GEMM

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


def spelled(value: Value) -> str:
    """As C++ has it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def keys_of(recipe: Recipe, arch: str) -> list[KernelKey]:
    on_host = architecture(arch).backend is Backend.CPU
    if on_host and (recipe.grid or recipe.block):
        raise InputError(
            "a host function is called once, so it has no grid or block. "
            'If this is GPU code, state arch = "hip" or "cuda".'
        )
    if not on_host and not (recipe.grid and recipe.block):
        raise InputError(f"a kernel for {arch} needs `grid` and `block`.")
    keys: list[KernelKey] = [UserKey.of(recipe, chosen, arch) for chosen in recipe.combinations()]
    if not keys:
        raise InputError("the constraints leave no value of the constants.")
    return keys
