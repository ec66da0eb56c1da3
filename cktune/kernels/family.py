"""What a kernel family must answer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from cktune.model.arch import Architecture
from cktune.model.key import KernelKey
from cktune.model.plan import LaunchPlan
from cktune.model.problem import Problem
from cktune.model.source import Source

Fields = Mapping[str, Any]
Knob = Sequence[Any] | Callable[[Fields], Sequence[Any]]
"""The values that a wildcard stands for, the default first. They may depend on earlier fields."""


class Generator(Protocol):
    """Turns a legal key into code and launches. Users' kernels need no more than this."""

    name: str

    def why_not(self, key: KernelKey, problem: Problem) -> str | None:
        """Why a legal key cannot run a valid problem of its own types and layout."""

    def traits(self, key: KernelKey) -> Mapping[str, str]:
        """What the key's fields mean in this family, for `describe`."""

    def source(self, key: KernelKey) -> Source: ...

    def plan(self, key: KernelKey, problem: Problem) -> LaunchPlan: ...


class Family(Generator, Protocol):
    def serves(self, arch: Architecture) -> bool: ...

    def knobs(self, arch: Architecture) -> Mapping[str, Knob]:
        """The key fields that this family reads. Every other one must stay at its default.

        `dtype`, `layout` and `pipeline` come first, and list every value that is legal. The
        kernel's instance string names the knobs in this order.
        """

    def violation(self, key: KernelKey) -> str | None:
        """The rule that a key breaks."""
