"""From bound launches to a call on the user's operands."""

import threading
from collections.abc import Callable, Sequence
from typing import Self

from cktune.errors import NoKernelError
from cktune.model.plan import ALIGNED, Alignments, LaunchPlan, Slot, slot_alignments
from cktune.model.problems import AnyProblem
from cktune.model.source import CodeObject
from cktune.runtime.buffers import GpuTimer
from cktune.runtime.device import BoundLaunch, Device
from cktune.runtime.discovery import check_usable
from cktune.runtime.fork_safety import freed_in_child
from cktune.runtime.operand_order import OperandOrder
from cktune.runtime.operands import Operand, OperandReader, Stream, stream_handle
from cktune.runtime.repacking import BoundRepack, use_repacked
from cktune.runtime.workspaces import Workspaces

_WORKSPACE = int(Slot.WORKSPACE)  # Looking up a member of an enum is slow.


class Executable:
    """Runs a plan on any addresses, from any thread."""

    def __init__(
        self, launches: list[BoundLaunch], workspace_bytes: int = 0, alignment: int = 1
    ) -> None:
        self._launches, self.workspace_bytes, self.alignment = launches, workspace_bytes, alignment
        self.repacks: Sequence[BoundRepack] = ()
        """The launches expect their results in place of those constant operands."""
        self.warm_up: Callable[[int], None] = lambda stream: None
        self.without_copy: Executable | None = None
        """Set where a library allocates its result, which `launch` then copies into C. This is
        the same call without the copy, as the library's own users make it."""
        self.warm_up_launches = 0
        """How many launches must precede capture or timing, since they autotune or allocate."""
        self.may_escape_capture = False
        """Whether it may do work on the host or on another stream, which a graph would omit."""
        self._arguments_in_use = freed_in_child(threading.Lock())

    @classmethod
    def of_plan(cls, device: Device, code: CodeObject, plan: LaunchPlan) -> Self:
        launches = [device.bind(code, launch) for launch in plan.launches]
        executable = cls(launches, plan.workspace_bytes, plan.alignment)
        executable.repacks = [
            BoundRepack(repack, cls([device.bind(code, launch) for launch in repack.launches]))
            for repack in plan.repacks
        ]
        return executable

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
        self.order = OperandOrder(problem)
        self._specs = problem.operands
        check_usable(device)
        self._usual = choose(ALIGNED)
        self._read = OperandReader(problem, device, self._usual.alignment).read
        self._misaligned: dict[Alignments, Executable] = {}
        self._is_plain = not (self._usual.workspace_bytes or self._usual.repacks)

    def prepare(self, stream: Stream) -> None:
        handle = stream_handle(stream, self._device)
        self._usual.warm_up(handle)
        if size := self._usual.workspace_bytes:
            self._workspaces.reserve(size, handle)

    def launch(self, operands: Sequence[Operand], stream: Stream) -> None:
        """`operands` are in the problem's order, which `order` gives."""
        handle = stream_handle(stream, self._device, operands)
        addresses, is_aligned = self._read(operands, handle)
        if is_aligned and self._is_plain:  # The usual case, in as few Python calls as it can take.
            self._usual.launch(addresses, handle)
            return
        executable = self._usual if is_aligned else self._misaligned_executable(addresses)
        if executable.repacks:
            self._use_repacked(executable, operands, addresses, handle)
        self._enqueue(executable, addresses, handle)

    def run(self, operands: Sequence[Operand], stream: Stream) -> float:
        """Waits, and returns the milliseconds. Repacking and allocating are not timed."""
        handle = stream_handle(stream, self._device, operands)
        addresses, is_aligned = self._read(operands, handle)
        executable = self._usual if is_aligned else self._misaligned_executable(addresses)
        if executable.repacks:
            self._use_repacked(executable, operands, addresses, handle)
        if executable.workspace_bytes:
            self._workspaces.reserve(executable.workspace_bytes, handle)
        timer = GpuTimer(self._device)
        timer.start(handle)
        self._enqueue(executable, addresses, handle)
        timer.stop()
        return timer.elapsed_ms()

    def _use_repacked(
        self, executable: Executable, operands: Sequence[Operand], addresses: list[int], stream: int
    ) -> None:
        given = list(zip(self._specs, operands, strict=True))
        use_repacked(self._device, executable.repacks, given, addresses, stream)

    def _misaligned_executable(self, addresses: Sequence[int]) -> Executable:
        alignments = slot_alignments(
            {x.slot: addresses[x.slot] for x in self._specs if x.vectorised}
        )
        if alignments not in self._misaligned:
            executable = self._choose(alignments)
            if executable.alignment > min(alignments):
                raise NoKernelError(
                    f"The kernel for {self._problem} needs operands aligned to "
                    f"{executable.alignment} bytes, and one is aligned to {min(alignments)}."
                )
            self._misaligned[alignments] = executable
        return self._misaligned[alignments]

    def _enqueue(self, executable: Executable, addresses: list[int], stream: int) -> None:
        if not executable.workspace_bytes:
            executable.launch(addresses, stream)
            return
        with self._workspaces.in_use:  # Two threads must not interleave their passes over it.
            addresses[_WORKSPACE] = self._workspaces.reserve(executable.workspace_bytes, stream)
            executable.launch(addresses, stream)
