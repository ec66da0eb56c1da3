"""The dispatcher: picks a kernel for each problem and runs it on the caller's operands."""

import os
import threading
import warnings
import weakref
from collections.abc import Iterable
from enum import Enum
from functools import cached_property, partial
from typing import Self

from cktune.bounded import BoundedCache
from cktune.dispatch.first_use_check import why_not_verified
from cktune.dispatch.preference import Heuristic
from cktune.dispatch.ranking import Ranking, check_arch
from cktune.dispatch.selection import Selection, Selector
from cktune.errors import CompileError, DeviceError, InputError, NoKernelError
from cktune.kernels.candidate import Candidate, bind
from cktune.kernels.registry import Registry
from cktune.model.plan import ALIGNED, Alignments
from cktune.model.problems import AnyProblem
from cktune.model.records import IMPORTED, TILE_ENGINE
from cktune.runtime.device import Device
from cktune.runtime.discovery import check_usable, device_for, inherits_gpu, open_device
from cktune.runtime.executable import Executable, PreparedCall
from cktune.runtime.fork_safety import freed_in_child
from cktune.runtime.operand_order import DTensors, OperandOrder, Scales
from cktune.runtime.operands import Operand, Stream
from cktune.runtime.workspaces import Workspaces
from cktune.verify.validation import Validation
from cktune.verify.verifier import validate_operands

# A server meets new sizes for as long as it runs. An entry holds only host memory: loaded code
# belongs to the device, and workspaces to streams and graphs. So a graph or a queued launch does
# not depend on an entry, and dropping one is safe.
_MOST_PROBLEMS = 8192
_MOST_WARNINGS = 100  # Python keeps the text of each warning that it has shown.

_CallKey = tuple[AnyProblem, frozenset[str]]


class SelectionStrategy(Enum):
    FIRST_FIT = "first_fit"
    HEURISTIC = "heuristic"


class Dispatcher:
    """Safe to share between threads.

    With no registry it chooses from the default one, and then from the kernels that cktune ships,
    by the shipped ranking or else the analytic model.
    With no device it takes the one that the registry's kernels are for, or else the best here,
    and keeps to it from its first use on.
    """

    def __init__(self, registry: Registry | None = None, *, device: str | None = None) -> None:
        self._given_registry = registry
        self._registry = Registry.default() if registry is None else registry
        self._named_device = None if device is None else open_device(device)
        self._strategy = SelectionStrategy.HEURISTIC  # With none set, the shipped one.
        self._heuristic: Heuristic | None = None
        self._lock = freed_in_child(threading.RLock())
        # By kernel and not by id, since a set that is registered again may have been edited.
        self._executables = BoundedCache[tuple[Candidate, AnyProblem, Alignments], Executable](
            _MOST_PROBLEMS
        )
        self._vetoes = BoundedCache[tuple[Candidate, AnyProblem], str | None](_MOST_PROBLEMS)
        self._warnings_left = _MOST_WARNINGS
        self._forget_choices()
        _dispatchers.add(self)

    @classmethod
    def from_ranking(
        cls,
        path: str | os.PathLike[str],
        registry: Registry | None = None,
        *,
        device: str | None = None,
    ) -> Self:
        """Dispatches what `cktune tune` or `bench` found, by default on the same kind of device."""
        ranking = Ranking.load(path)
        if device is None:
            try:
                device = device_for(ranking.device.arch).spec
            except DeviceError as error:
                raise DeviceError(f"{path} is for {ranking.device}. {error}") from None
        dispatcher = cls(registry, device=device)
        dispatcher.set_heuristic(ranking)
        return dispatcher

    @property
    def device(self) -> str:
        return self._device.spec

    def set_strategy(self, strategy: SelectionStrategy) -> None:
        with self._lock:
            self._strategy = SelectionStrategy(strategy)
            self._forget_choices()

    def set_heuristic(self, heuristic: Heuristic | None) -> None:
        """Takes a callable from a problem to ranked ids, and switches to it. None is first fit.

        Answers are remembered, so set it again if it changes its mind.
        """
        if heuristic is not None and not callable(heuristic):
            raise InputError("A heuristic must be callable. For a file, use Ranking.load(path).")
        if isinstance(heuristic, Ranking):
            check_arch(heuristic, self._arch)
            if heuristic.methods & {TILE_ENGINE, IMPORTED}:
                warnings.warn(
                    "The ranking's times were imported. cktune's kernels are other code, even "
                    "under the same names, so its choices may not be the fastest.",
                    stacklevel=2,
                )
            if (here := self._reachable_device) and here.model != heuristic.device:
                warnings.warn(
                    f"The ranking was measured on {heuristic.device}, and this is {here.model}: "
                    "its choices may not be the fastest here.",
                    stacklevel=2,
                )
        with self._lock:
            self._heuristic = heuristic
            self.set_strategy(
                SelectionStrategy.FIRST_FIT if heuristic is None else SelectionStrategy.HEURISTIC
            )

    def explain(self, problem: AnyProblem) -> Selection:
        """The choice, where it came from, and what was passed over."""
        selection = self._selections.get(problem)
        if selection and self._revision == self._registry._revision:
            return selection
        with self._lock:
            if self._revision != self._registry._revision:
                self._forget_choices()
            selection = self._selections[problem] = self._select(problem, None)
            return selection

    def select_kernel(self, problem: AnyProblem) -> Candidate | None:
        """None for an invalid or unserved problem."""
        return self.explain(problem).kernel

    def prepare(self, problems: AnyProblem | Iterable[AnyProblem], stream: Stream = None) -> None:
        """After this, `launch` on that stream is quick for these problems, and can be captured."""
        for problem in [problems] if isinstance(problems, AnyProblem) else problems:
            with self._lock:
                call = self._prepared[problem, problem.transposed] = self._call(problem)
            call.prepare(stream)

    def call(self, problem: AnyProblem, /, *, stream: Stream = None, **operands: Operand) -> None:
        """Enqueues the problem on operands that are given by name, and does not wait for it."""
        call = self._call(problem)
        call.launch(call.order.by_name(operands), stream)

    def launch(
        self,
        a: Operand,
        b: Operand,
        c: Operand,
        problem: AnyProblem,
        stream: Stream = None,
        *,
        scales: Scales = None,
    ) -> None:
        """As `call`, with the operands by position."""
        # This is the hottest path, and the first lines of `_call` cost less here than a call does.
        call = self._calls.get((problem, problem.transposed))
        if call is None or self._revision != self._registry._revision:
            call = self._call(problem)
        if scales is None and call.order.is_abc:
            call.launch((a, b, c), stream)
        else:
            call.launch(call.order.by_position(a, b, c, scales, None), stream)

    def run(
        self,
        a: Operand,
        b: Operand,
        c: Operand,
        problem: AnyProblem,
        stream: Stream = None,
        *,
        scales: Scales = None,
    ) -> float:
        """Computes the product, waits, and returns the milliseconds that it took."""
        return self.run_fused(a, b, c, None, problem, stream, scales=scales)

    def launch_fused(
        self,
        a: Operand,
        b: Operand,
        c: Operand,
        d_tensors: DTensors,
        problem: AnyProblem,
        stream: Stream = None,
        *,
        scales: Scales = None,
    ) -> None:
        """As `run_fused`, and does not wait."""
        call = self._call(problem)
        call.launch(call.order.by_position(a, b, c, scales, d_tensors), stream)

    def run_fused(
        self,
        a: Operand,
        b: Operand,
        c: Operand,
        d_tensors: DTensors,
        problem: AnyProblem,
        stream: Stream = None,
        *,
        scales: Scales = None,
    ) -> float:
        """As `run`, with the tensors that the problem's formula names: by name, or sorted by it."""
        call = self._call(problem)
        return call.run(call.order.by_position(a, b, c, scales, d_tensors), stream)

    def run_explicit(
        self,
        kernel_id: str,
        a: Operand,
        b: Operand,
        c: Operand,
        problem: AnyProblem,
        stream: Stream = None,
        *,
        scales: Scales = None,
        d_tensors: DTensors = None,
    ) -> float:
        """As `run`, with the kernel of that id."""
        problem.checked()
        if (kernel := self._selector.find(kernel_id)) is None:
            raise NoKernelError(f"There is no {self._arch} kernel {kernel_id!r} in the registry.")
        call = PreparedCall(
            problem, self._device, partial(self._bind, kernel, problem), self._workspaces
        )
        return call.run(call.order.by_position(a, b, c, scales, d_tensors), stream)

    def validate(
        self,
        a: Operand,
        b: Operand,
        c: Operand,
        problem: AnyProblem,
        tolerance: float | None = None,
        *,
        old_c: Operand | None = None,
        scales: Scales = None,
        d_tensors: DTensors = None,
        stream: Stream = None,
    ) -> Validation:
        """Checks a finished C, element by element, against an fp64 reference made on the device.

        The default bound follows from the types, K and each element's magnitudes. A `tolerance`
        replaces it with `tolerance * (1 + |expected|)`. With a beta, `old_c` is C before the run.
        """
        operands = OperandOrder(problem.checked()).by_position(a, b, c, scales, d_tensors)
        return validate_operands(self._device, problem, operands, tolerance, old_c, stream)

    def validate_call(
        self,
        problem: AnyProblem,
        /,
        *,
        tolerance: float | None = None,
        old_c: Operand | None = None,
        stream: Stream = None,
        **operands: Operand,
    ) -> Validation:
        """As `validate`, with the operands that `call` took."""
        ordered = OperandOrder(problem.checked()).by_name(operands)
        return validate_operands(self._device, problem, ordered, tolerance, old_c, stream)

    @cached_property
    def _arch(self) -> str:
        if self._named_device:
            return self._named_device.model.arch
        archs = {kernel.arch for kernel in self._registry}
        return archs.pop() if len(archs) == 1 else open_device().model.arch

    @cached_property
    def _device(self) -> Device:
        return self._named_device or device_for(self._arch)

    @cached_property
    def _reachable_device(self) -> Device | None:
        """Selecting for a GPU must work on a machine that has none."""
        try:
            return self._device
        except DeviceError:
            return None

    @cached_property
    def _selector(self) -> Selector:
        return Selector(self._given_registry, self._arch, self._reachable_device)

    @cached_property
    def _workspaces(self) -> Workspaces:
        return Workspaces(self._device)

    def _forget_choices(self) -> None:
        revision = self._registry._revision
        self._calls = BoundedCache[_CallKey, PreparedCall](_MOST_PROBLEMS)
        # Kept apart, so that other calls never evict a problem that a graph may yet capture.
        self._prepared = BoundedCache[_CallKey, PreparedCall](_MOST_PROBLEMS)
        self._selections = BoundedCache[AnyProblem, Selection](_MOST_PROBLEMS)
        self._revision = revision  # Last, so that no thread or child takes an old choice for new.

    def _call(self, problem: AnyProblem) -> PreparedCall:
        key = problem, problem.transposed  # Equal problems may take different arrays.
        call = self._calls.get(key)
        if call and self._revision == self._registry._revision:
            return call
        problem.checked()
        with self._lock:
            if self._revision != self._registry._revision:
                self._forget_choices()
            if key not in self._calls:
                self._calls[key] = self._prepared.get(key) or PreparedCall(
                    problem, self._device, partial(self._choose, problem), self._workspaces
                )
            return self._calls[key]

    def _select(self, problem: AnyProblem, alignments: Alignments | None) -> Selection:
        guided = self._strategy is SelectionStrategy.HEURISTIC
        heuristic = self._heuristic if guided else None
        selection = self._selector.select(
            problem, heuristic, alignments, guided=guided, veto=self._veto
        )
        unranked = selection.source in ("first_fit", "priority")
        if heuristic and (unranked or selection.shipped):
            fallback = "the first fit" if unranked else "cktune's own choice"
            causes = "".join(f" {name}: {reason}." for name, reason in selection.skipped[:1])
            self._warn(f"Nothing is ranked that can run {problem}, so it gets {fallback}.{causes}")
        return selection

    def _warn(self, message: str) -> None:
        if self._warnings_left > 0:
            self._warnings_left -= 1
            warnings.warn(message, stacklevel=4)

    def _veto(self, kernel: Candidate, problem: AnyProblem) -> str | None:
        """Verifies a user's kernel, once for each problem."""
        with self._lock:
            if (key := (kernel, problem)) not in self._vetoes:
                if (device := self._reachable_device) is None:
                    return None
                try:
                    check_usable(device)
                    executable = self._bind(kernel, problem, ALIGNED)
                except (CompileError, DeviceError):
                    return None  # It cannot run either, and a launch raises this same error.
                accuracy = kernel.accuracy(problem)
                self._vetoes[key] = why_not_verified(executable, problem, device, accuracy)
                if reason := self._vetoes[key]:
                    self._warn(f"{kernel.id} is not used for {problem}: {reason}.")
            return self._vetoes[key]

    def _choose(self, problem: AnyProblem, alignments: Alignments) -> Executable:
        selection = self._select(problem, alignments)
        if selection.kernel is None:
            raise NoKernelError(f"No kernel can run {problem}: {selection.reason}.")
        return self._bind(selection.kernel, problem, alignments)

    def _bind(self, kernel: Candidate, problem: AnyProblem, alignments: Alignments) -> Executable:
        with self._lock:
            if (key := (kernel, problem, alignments)) not in self._executables:
                self._executables[key] = bind(kernel, problem, self._device, alignments)
            return self._executables[key]


_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def _drop_inherited_calls() -> None:
    """A new PreparedCall refuses a GPU inherited through a fork, so launches need not check."""
    if inherits_gpu():
        for dispatcher in _dispatchers:
            dispatcher._calls.clear()
            dispatcher._prepared.clear()


os.register_at_fork(after_in_child=_drop_inherited_calls)
