"""Programs: a kernel made ready for one problem, in a form that can be sent to a worker."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from cktune.model.plan import LaunchPlan
from cktune.model.source import CodeObject
from cktune.runtime.device import Device

if TYPE_CHECKING:  # NumPy comes with it, and listing kernels should not wait for that.
    from cktune.runtime.executable import Executable


class Program(Protocol):
    """It must pickle, and must hold nothing of a device."""

    @property
    def digest(self) -> str | None:
        """When it changes, earlier measurements are stale. None if the code is a library's."""

    def load(self, device: Device) -> Executable:
        """Raises NoKernelError if it cannot run here, or CompileError."""


@dataclass(frozen=True)
class CompiledProgram:
    """Machine code and its launch plan, which need nothing else to run."""

    code: CodeObject
    plan: LaunchPlan

    @cached_property
    def digest(self) -> str:
        contents = json.dumps([self.code.digest, self.plan.to_json()])
        return hashlib.sha256(contents.encode()).hexdigest()[:16]

    def load(self, device: Device) -> Executable:
        from cktune.runtime.executable import Executable

        return Executable.of_plan(device, self.code, self.plan)
