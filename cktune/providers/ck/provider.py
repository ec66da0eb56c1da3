"""The `ck` provider."""

import math
from collections.abc import Collection
from typing import cast

from cktune import host
from cktune.errors import DeviceError, InputError
from cktune.kernels.key import KernelKey
from cktune.kernels.tile.algorithm import TileKey
from cktune.model.arch import Backend
from cktune.model.plan import ceil_div
from cktune.model.problems import AnyProblem
from cktune.providers.ck.instance import ORIGIN, Instance, has_instance, why_not_installed
from cktune.providers.ck.toolchain import find_toolchain
from cktune.providers.provider import Provider, Target, Versions
from cktune.runtime.device import Device

_USUAL_INSTANCES = 32
"""About what the default set has for one type and layout."""
_SECONDS_TO_COMPILE = 60
"""One instance on one core, on the safe side."""
_SHARE_OF_BUDGET = 0.25


class ComposableKernel(Provider):
    origin = ORIGIN
    backends: tuple[Backend, ...] = (Backend.HIP,)

    def joins(self, named: Collection[str], budget_seconds: float = math.nan) -> bool:
        """Unasked, it joins only if its compiling would take a small share of the budget."""
        if named:
            return self.name in named
        seconds = ceil_div(_USUAL_INSTANCES, host.cores()) * _SECONDS_TO_COMPILE
        return seconds <= _SHARE_OF_BUDGET * budget_seconds

    def why_unavailable(self, device: Device) -> str | None:
        if device.target != device.model.arch:
            return "The emulator runs only cktune's own kernels."
        return why_not_installed(device.model.arch)

    def installed_version(self, device: Device) -> str:
        try:
            return find_toolchain().version
        except DeviceError:
            return ""

    def versions(self, device: Device) -> Versions:
        toolchain = find_toolchain()
        return {"headers": toolchain.headers_digest, "compiler": toolchain.clang_version}

    def label(self, problem: AnyProblem, device: Device) -> str:
        return "CK's best"

    def resolve(self, kernel_id: str, arch: str) -> Instance | None:
        """CK may have an instance where cktune's own kernel of that key would not be legal."""
        try:
            return _instance_of(KernelKey.parse(kernel_id.partition(":")[2], arch))
        except InputError:
            return None

    def candidates(self, problem: AnyProblem, target: Target) -> list[Instance]:
        keys = (kernel.key for kernel in target.set_kernels(problem))
        instances = list(filter(None, map(_instance_of, keys)))
        return instances if instances and not why_not_installed(target.arch) else []


def _instance_of(key: KernelKey) -> Instance | None:
    return Instance(cast(TileKey, key)) if has_instance(key) else None
