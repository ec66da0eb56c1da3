"""What a kernel family must answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from cktune.kernels.key import KernelAlgorithm, KernelKey
from cktune.model.accuracy import Accuracy
from cktune.model.arch import Architecture
from cktune.model.operation_registry import operation_named
from cktune.model.plan import Alignments, LaunchPlan
from cktune.model.problems import AnyProblem
from cktune.model.source import CodeObject, Source
from cktune.runtime.program import CompiledProgram, Program

A = TypeVar("A", bound=KernelAlgorithm)
P = TypeVar("P", bound=AnyProblem)
"""The kinds of problem that a family runs."""
Fields = Mapping[str, Any]
Knob = Sequence[Any] | Callable[[Fields], Sequence[Any]]
"""The values that a wildcard stands for, the default first. They may depend on earlier fields."""

MOST_COST_TERMS = 14
"""How many inputs a fitted heuristic has for `Family.cost_terms`. A shorter list gets zeros."""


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
    transposes_a: int = 0
    """1 if it transposes A in registers, and so packs it only where it is misaligned."""
    transposes_b: int = 0
    unstaged: int = 0
    """1 if each thread reads its own rows of A and columns of B from global memory."""
    instruction_width: int = 0
    """The columns of a wgmma. A narrow one reads more shared memory for each product."""
    swapped: int = 0
    """1 if the instruction's rows are N, so that a warp stores short pieces of C's rows."""
    halo: int = 0
    """How many taps of a convolution, beyond the first, share each load of pixels."""


class SelfTest(NamedTuple):
    """What `cktune doctor` tries of a family, for one operation."""

    name: str
    kernels: int | None
    """None for enough to cover every instruction."""


class Generator(ABC, Generic[A, P]):
    """Turns a legal key into code and launches. Users' kernels need no more than this."""

    name: str
    accuracy = Accuracy.FULL
    compile_seconds = 0.0
    needs_python = False
    """Whether its kernels are more than machine code and a plan, so that no bundle holds them."""

    def why_not(self, key: KernelKey[A], problem: P) -> str | None:
        """Why a legal key cannot run a valid problem of its own variant."""
        return None

    def traits(self, key: KernelKey[A]) -> Mapping[str, str]:
        """What the key's fields mean in this family, for `describe`."""
        return {}

    def lds_read_conflicts(self, key: KernelKey[A]) -> int | None:
        """How many ways the main loop's reads conflict, if the family models the banks."""
        return None

    @abstractmethod
    def source(self, key: KernelKey[A], problem: P | None) -> Source:
        """It may depend on anything in the problem. None stands for a plain one."""

    @abstractmethod
    def plan(self, key: KernelKey[A], problem: P, alignments: Alignments) -> LaunchPlan:
        """A family that cannot adapt to the alignments states what it needs in the plan."""

    def program(self, problem: P, code: CodeObject, plan: LaunchPlan) -> Program:
        return CompiledProgram(code, plan)

    def nominal_problems(self, key: KernelKey[A]) -> Sequence[AnyProblem]:
        """The first that has a plan gives the block size and shared memory that reports show."""
        return [operation_named(key.signature.op).example(key.variant)]


class Family(Generator[A, P]):
    operations: tuple[str, ...]
    """The names of those that it serves."""
    algorithm: type[A]
    """The record of its kernels' choices."""
    pipelines: tuple[str, ...]
    """Its own names in the `pipeline` field, by which an id shows its family."""
    chains_launches = False
    """Whether every plan has several launches, each of which overlaps the one before."""
    is_tiled_product = False
    """Then the analytic model predicts its times, from `cost_traits`. Else `microseconds` does."""
    optional_knobs: tuple[str, ...] = ()
    """Those that an instance string omits when they are 0, so that stored strings stay valid."""

    @abstractmethod
    def runs_on(self, arch: Architecture) -> bool: ...

    @abstractmethod
    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        """The key fields that may vary. Every other one must stay at its default.

        `dtype`, `layout`, any `direction` and `pipeline` come first, and list every value that is
        legal. The kernel's instance string names the knobs in this order.
        """

    def violation(self, key: KernelKey[A]) -> str | None:
        """The rule that a key breaks."""
        return None

    def cost_traits(self, key: KernelKey[A]) -> CostTraits:
        return CostTraits()

    def microseconds(
        self, key: KernelKey[A], problem: P, unit_flops_per_us: float, bytes_per_us: float
    ) -> float:
        """A rough time, to order kernels that have not been measured."""
        return problem.bytes_moved / bytes_per_us

    def cost_terms(self, key: KernelKey[A], problem: P) -> Sequence[float]:
        """The quantities that `microseconds` depends on. A heuristic learns its error from them.

        There are at most MOST_COST_TERMS. Stored heuristics know them by position.
        """
        return ()

    def original_microseconds(
        self, key: KernelKey[A], problem: P, unit_flops_per_us: float, bytes_per_us: float
    ) -> float:
        """The estimate that heuristics with the terms waves-1 or waves-2 were fitted to."""
        return self.microseconds(key, problem, unit_flops_per_us, bytes_per_us)

    def self_test(self, op: str) -> SelfTest:
        return SelfTest(self.name, 1)

    def self_test_problems(self, key: KernelKey[A]) -> Sequence[AnyProblem]:
        """A kernel need not take them all."""
        return self.nominal_problems(key)
