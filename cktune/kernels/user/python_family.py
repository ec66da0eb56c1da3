"""Users' kernels that are Python functions on PyTorch's tensors."""

from collections.abc import Mapping

from cktune.errors import InputError
from cktune.kernels.common import why_not_scalars
from cktune.kernels.family import Generator
from cktune.kernels.key import KernelAlgorithm, KernelKey
from cktune.kernels.user.key import UserKey
from cktune.kernels.user.python_recipe import PythonRecipe
from cktune.model.plan import Alignments, LaunchPlan
from cktune.model.source import CodeObject, Source
from cktune.ops.gemm.problem import Problem
from cktune.runtime.python_program import PythonProgram

_DEFAULTS = {"batch": 1, "alpha": 1, "beta": 0, "zero_point": False}


class PythonFunction(Generator[KernelAlgorithm, Problem]):
    """The generator of one key."""

    name = "user"
    needs_python = True

    def __init__(self, key: UserKey, recipe: PythonRecipe) -> None:
        self._key, self._recipe = key, recipe
        self.accuracy, self.compile_seconds = recipe.accuracy, recipe.compile_seconds

    def why_not(self, key: KernelKey, problem: Problem) -> str | None:
        recipe = self._recipe
        for name, default in _DEFAULTS.items():
            if name not in recipe.accepts and getattr(problem, name) != default:
                return f"`accepts` lacks {name}, so that must be {default}"
        if problem.scale not in recipe.scales:
            return f"its `scale` is {' or '.join(recipe.scales)}"
        if problem.epilogue not in recipe.epilogues:
            return f"its `epilogue` is {self._epilogues}"
        try:
            return self._key.broken_constraint(problem) or why_not_scalars(problem)
        except InputError as error:
            return str(error)

    def traits(self, key: KernelKey) -> Mapping[str, str]:
        recipe = self._recipe
        return {
            **self._key.traits,
            "Accepts": ", ".join(sorted(recipe.accepts))
            or "none of batch, alpha, beta and zero_point",
            "Scale": " or ".join(recipe.scales),
            "Epilogue": self._epilogues,
            "Accuracy": ", ".join(self.accuracy.to_json()) or "full",
        }

    @property
    def _epilogues(self) -> str:
        return " or ".join(formula or "none" for formula in self._recipe.epilogues)

    def source(self, key: KernelKey, problem: Problem | None) -> Source:
        return Source(self._recipe.text, key.arch, is_python=True)

    def plan(self, key: KernelKey, problem: Problem, alignments: Alignments) -> LaunchPlan:
        """The function makes its own launches."""
        return LaunchPlan((), alignment=self._recipe.alignment)

    def program(self, problem: Problem, code: CodeObject, plan: LaunchPlan) -> PythonProgram:
        recipe = self._recipe
        scalars = {name: getattr(problem, name) for name in recipe.accepts & {"alpha", "beta"}}
        return PythonProgram(
            code=code,
            path=recipe.source,
            function=recipe.entry,
            keywords=dict(sorted([*scalars.items(), *self._key.constants])),
            problem=problem,
            alignment=plan.alignment,
            accuracy=recipe.accuracy,
            compile_seconds=recipe.compile_seconds,
            dependencies=recipe.dependencies,
            prepare=recipe.prepare,
        )
