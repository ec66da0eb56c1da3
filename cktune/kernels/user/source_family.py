"""Source and launch plans for users' CUDA, HIP and C++ kernels. See native/user/."""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from cktune.errors import InputError
from cktune.kernels.family import Generator
from cktune.kernels.key import KernelAlgorithm, KernelKey
from cktune.kernels.user.key import UserKey, spelled
from cktune.kernels.user.source_recipe import SCALAR_FORMATS, ScalarArgument, SourceRecipe
from cktune.model.arch import Backend, architecture
from cktune.model.expressions import Expression
from cktune.model.plan import (
    ALIGNED,
    Alignments,
    Argument,
    Launch,
    LaunchPlan,
    Pointer,
    Scalar,
    Slot,
)
from cktune.model.source import Source, prelude
from cktune.model.types import Broadcast
from cktune.ops.gemm.problem import Problem, gemm_of

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = 1024
_PARAMETER_TESTS = {"fp16": "kHalf<{}>", "fp32": "kReal<{}, 4>", "fp64": "kReal<{}, 8>"}


class SourceFunction(Generator[KernelAlgorithm, Problem]):
    """The generator of one key."""

    name = "user"

    def __init__(self, key: UserKey, recipe: SourceRecipe) -> None:
        self._key, self._recipe = key, recipe

    def why_not(self, key: KernelKey, problem: Problem) -> str | None:
        recipe, values = self._recipe, self._key.variables(problem)
        plain = Problem(problem.m, problem.n, problem.k, layout=problem.layout)
        for name in ("batch", "alpha", "beta", "lda", "ldb", "ldc"):
            if name not in recipe.mentioned and values[name] != (only := getattr(plain, name)):
                return f"it is not given {name}, so that must be {int(only)}"
        has_scales = problem.scales or problem.weight_format
        if has_scales or problem.epilogue or problem.broadcast is not Broadcast.NONE:
            return "a user's kernel is given no scales, no epilogue and no broadcast operand"
        try:
            if reason := self._key.broken_constraint(problem):
                return reason
            self.plan(key, problem, ALIGNED)
        except InputError as error:
            return str(error)
        return None

    def traits(self, key: KernelKey) -> Mapping[str, str]:
        return self._key.traits

    def source(self, key: KernelKey, problem: Problem | None) -> Source:
        """The user's file, unedited, between its constants and checks of the recipe against it."""
        own, recipe, entry = self._key, self._recipe, self._key.entry
        # A macro would also replace the template parameter of the same name.
        macros = [(n, v) for n, v in own.constants if n not in re.findall(r"\w+", recipe.entry)]
        lines = [
            prelude("user/entry.h"),
            '#line 1 "generated"',
            *(f"#define {name} {spelled(value)}" for name, value in macros),
            f'#include "{recipe.source}"',
            *(
                f'static_assert({name} == {value:d}, "the source redefines {name}. '
                f'Put #ifndef {name} round its own value");'
                for name, value in macros
                if isinstance(value, int)
            ),
            f"using cktune_function = decltype(cktune_user::parameters_of({entry}));",
            f"static_assert(cktune_function::kCount == {len(recipe.arguments)}, "
            f'"the kernel does not take {len(recipe.arguments)} arguments");',
            *map(_parameter_check, range(len(recipe.arguments)), recipe.arguments),
            f"CKTUNE_ENTRY({entry})",
        ]
        return Source("\n".join([*lines, ""]), key.arch, recipe.flags)

    def plan(self, key: KernelKey, problem: Problem, alignments: Alignments) -> LaunchPlan:
        recipe, values, arch = self._recipe, self._key.variables(problem), architecture(key.arch)
        grid, block = _dimensions(recipe.grid, values), _dimensions(recipe.block, values)
        if not all(0 < size <= most for size, most in zip(grid, _MOST_BLOCKS, strict=True)):
            raise InputError(f"its grid would be {'x'.join(map(str, grid))}")
        if min(block) < 1 or math.prod(block) > _MOST_THREADS:
            raise InputError(f"its block would be {'x'.join(map(str, block))}")
        shared = _whole(recipe.shared_bytes, values)
        if arch.backend is not Backend.CPU and shared > arch.shared_bytes:
            raise InputError(
                f"it needs {shared:,} bytes of shared memory, of {arch.shared_bytes:,}"
            )
        arguments = tuple(_argument(argument, values) for argument in recipe.arguments)
        launch = Launch(
            "entry", grid[0], block[0], arguments, shared, blocks_yz=grid[1:], threads_yz=block[1:]
        )
        return LaunchPlan((launch,), _whole(recipe.workspace_bytes, values), recipe.alignment)

    def nominal_problems(self, key: KernelKey) -> list[Problem]:
        """A user's kernel states no tile, and gets the largest small cube that it can launch."""
        return [gemm_of(key.variant, side, side, side) for side in (1024, 256, 64, 32, 16, 8, 1)]


def _whole(expression: Expression, values: Mapping[str, Any]) -> int:
    if not isinstance(value := expression(values), int) or value < 0:
        raise InputError(f"{expression.text} is {value!r}, which is not a size")
    return int(value)


def _dimensions(sizes: Sequence[Expression], values: Mapping[str, Any]) -> tuple[int, int, int]:
    x, y, z, *_ = *(_whole(size, values) for size in sizes), 1, 1, 1
    return x, y, z


def _argument(argument: Slot | ScalarArgument, values: Mapping[str, Any]) -> Argument:
    if isinstance(argument, Slot):
        return Pointer(argument)
    code, value = SCALAR_FORMATS[argument.kind], argument.value(values)
    if isinstance(value, float) and value.is_integer() and "int" in argument.kind:
        value = int(value)
    try:
        struct.pack(f"={code}", value)
    except (struct.error, OverflowError):
        raise InputError(f"{argument.value.text} is {value}, which is no {argument.kind}") from None
    return Scalar(code, value)


def _parameter_check(index: int, argument: Slot | ScalarArgument) -> str:
    """A launch copies bytes, so an int given for a size_t would silently shift what follows."""
    if isinstance(argument, Slot):
        test, given = "kPointer<{}>", f"the pointer {argument.name.lower()}"
    else:
        size = struct.calcsize(SCALAR_FORMATS[argument.kind])
        test = _PARAMETER_TESTS.get(argument.kind, f"kInteger<{{}}, {size}>")
        given = f"{argument.kind}, so cast it to the parameter's type, as in int64(...)"
    condition = "cktune_user::" + test.format(f"cktune_function::At<{index}>")
    return f'static_assert({condition}, "argument {index + 1} does not fit: it is {given}");'
