"""What a kernel family must answer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from cktune.model.arch import Architecture
from cktune.model.key import KernelKey
from cktune.model.plan import Alignments, LaunchPlan
from cktune.model.source import Source
from cktune.model.types import Op

P = TypeVar("P", contravariant=True)
"""The kinds of problem that a family runs."""
Fields = Mapping[str, Any]
Knob = Sequence[Any] | Callable[[Fields], Sequence[Any]]
"""The values that a wildcard stands for, the default first. They may depend on earlier fields."""


class CostTraits(NamedTuple):
    """What the cost model needs to know of a kernel, and cannot read from its key."""

    peak_fraction: float = 0.85
    """About what share of the architecture's peak rate the main loop reaches on a large tile."""
    cluster: int = 1
    """How many blocks must be placed together."""
    resident: int = 1
    """How many blocks surely fit on a compute unit."""
    stages: int = 8
    """About how many steps' loads a compute unit has in flight."""
    packs: int = 0
    """1 if it first copies an operand that is misaligned, or that must be transposed."""
    unaligned_cost: float = 0.0
    """How much longer it takes where an operand is misaligned, as a share of its usual time."""
    multistage: int = 0
    """1 for the multistage family, whose own estimate alone reads the next two fields."""
    most_resident: int = 1
    """How many blocks fit on a compute unit when K is a single step."""
    split_blocks: int = 1
    """How many blocks for each compute unit its split of K aims at."""


class Generator(Protocol[P]):
    """Turns a legal key into code and launches. Users' kernels need no more than this."""

    name: str

    def why_not(self, key: KernelKey, problem: P) -> str | None:
        """Why a legal key cannot run a valid problem of its own types and layout."""

    def traits(self, key: KernelKey) -> Mapping[str, str]:
        """What the key's fields mean in this family, for `describe`."""

    def source(self, key: KernelKey, problem: P | None) -> Source:
        """It may depend on the problem, such as on its epilogue. None stands for a plain one."""

    def plan(self, key: KernelKey, problem: P, alignments: Alignments) -> LaunchPlan:
        """A family that cannot adapt to the alignments states what it needs in the plan."""


class Family(Generator[P], Protocol[P]):
    def serves(self, arch: Architecture, op: Op) -> bool: ...

    def knobs(self, arch: Architecture, op: Op) -> Mapping[str, Knob]:
        """The key fields that this family reads. Every other one must stay at its default.

        `dtype`, `layout`, any `direction` and `pipeline` come first, and list every value that is
        legal. The kernel's instance string names the knobs in this order.
        """

    def cost_traits(self, key: KernelKey) -> CostTraits: ...

    def violation(self, key: KernelKey) -> str | None:
        """The rule that a key breaks."""
