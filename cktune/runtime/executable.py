"""From bound launches to a call on the user's operands."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Self

from cktune.errors import NoKernelError
from cktune.model.plan import ALIGNED, Alignments, LaunchPlan, alignments_of
from cktune.model.problems import AnyProblem
from cktune.model.source import CodeObject
from cktune.model.types import Op
from cktune.runtime.buffers import GpuTimer
from cktune.runtime.device import BoundLaunch, Device
from cktune.runtime.fork_safety import freed_in_child
from cktune.runtime.operands import Extras, Operand, OperandReader, Stream, stream_handle
from cktune.runtime.workspaces import Workspaces

_NO_EXTRAS = Extras()


class Executable:
    """Runs a plan on any addresses, from any thread."""

    def __init__(
        self, launches: list[BoundLaunch], workspace_bytes: int = 0, alignment: int = 1
    ) -> None:
        self._launches, self.workspace_bytes, self.alignment = launches, workspace_bytes, alignment
        self.warm_up: Callable[[int], None] = lambda stream: None
        self.deliver: Callable[[int, int], None] | None = None
        """Set where a launch leaves its result elsewhere. It copies the last to C, on a stream."""
        self.warm_up_launches = 0
        """How many launches must precede capture or timing, since they autotune or allocate."""
        self._arguments_in_use = freed_in_child(threading.Lock())

    @classmethod
    def of_plan(cls, device: Device, code: CodeObject, plan: LaunchPlan) -> Self:
        launches = [device.bind(code, launch) for launch in plan.launches]
        return cls(launches, plan.workspace_bytes, plan.alignment)

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        with self._arguments_in_use:
            for launch in self._launches:
                launch(addresses, stream)

    __call__ = launch  # So it serves as a BoundLaunch. Python calls a named method faster.


class PreparedCall:
    """One problem, ready for operands. `choose` gives the executable for their alignments."""

    def __init__(
        self,
        problem: AnyProblem,
        device: Device,
        choose: Callable[[Alignments], Executable],
        workspaces: Workspaces,
    ) -> None:
        self._problem, self._device, self._choose, self._workspaces = (
            problem,
            device,
            choose,
            workspaces,
        )
        self._reader = OperandReader(problem, device)
        self._usual = choose(ALIGNED)
        self._misaligned: dict[Alignments, Executable] = {}
        self._has_extras = bool(problem.extras)
        self._reads_extras_wide = problem.op is Op.ELEMENTWISE

    def prepare(self, stream: Stream) -> None:
        handle = stream_handle(stream, self._device)
        self._usual.warm_up(handle)
        if size := self._usual.workspace_bytes:
            self._workspaces.reserve(size, handle)

    def launch(
        self, a: Operand, b: Operand, c: Operand, stream: Stream, extras: Extras | None
    ) -> None:
        handle = stream_handle(stream, self._device, (a, b, c))
        addresses = self._reader.addresses(a, b, c, handle)
        a_start, b_start, c_start = addresses
        executable = self._usual
        if (
            extras
            or self._has_extras
            or executable.workspace_bytes
            or (a_start | b_start | c_start) % executable.alignment
        ):
            more = self._reader.extras(extras or _NO_EXTRAS, c_start, handle)
            self._enqueue(self._executable_for(addresses, more), addresses, more, handle)
        else:  # The usual case, in as few Python calls as it can take.
            executable.launch((a_start, b_start, c_start, 0), handle)

    def run(self, a: Operand, b: Operand, c: Operand, stream: Stream, extras: Extras) -> float:
        handle = stream_handle(stream, self._device, (a, b, c))
        addresses = self._reader.addresses(a, b, c, handle)
        more = self._reader.extras(extras, addresses[2], handle)
        executable = self._executable_for(addresses, more)
        if executable.workspace_bytes:
            self._workspaces.reserve(executable.workspace_bytes, handle)
        timer = GpuTimer(self._device)
        timer.start(handle)
        self._enqueue(executable, addresses, more, handle)
        timer.stop()
        return timer.elapsed_ms()

    def _executable_for(self, addresses: Sequence[int], more: Sequence[int]) -> Executable:
        if self._reads_extras_wide:  # They count as B does.
            addresses = addresses[0], math.gcd(addresses[1], *more), addresses[2]
        if (addresses[0] | addresses[1] | addresses[2]) % self._usual.alignment == 0:
            return self._usual
        if (alignments := alignments_of(addresses)) not in self._misaligned:
            executable = self._choose(alignments)
            if executable.alignment > min(alignments):
                raise NoKernelError(
                    f"The kernel for {self._problem} needs operands aligned to "
                    f"{executable.alignment} bytes, and one is aligned to {min(alignments)}."
                )
            self._misaligned[alignments] = executable
        return self._misaligned[alignments]

    def _enqueue(
        self, executable: Executable, addresses: Sequence[int], more: Sequence[int], stream: int
    ) -> None:
        if not executable.workspace_bytes:
            executable.launch((*addresses, 0, *more), stream)
            return
        with self._workspaces.in_use:  # Two threads must not interleave their passes over it.
            workspace = self._workspaces.reserve(executable.workspace_bytes, stream)
            executable.launch((*addresses, workspace, *more), stream)
