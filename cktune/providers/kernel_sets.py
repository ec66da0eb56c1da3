"""The providers whose kernels are declared in kernel sets: cktune's own, and the user's."""

import math
from collections.abc import Collection

from cktune.errors import InputError
from cktune.kernels.kernel import Kernel
from cktune.kernels.key import KernelKey
from cktune.kernels.user.key import USER_PREFIX
from cktune.model.origin import OWN_KERNELS, USERS_KERNELS
from cktune.model.problems import AnyProblem
from cktune.providers.provider import Provider, Target


class _KernelSetProvider(Provider):
    in_kernel_sets = True

    def candidates(self, problem: AnyProblem, target: Target) -> list[Kernel]:
        return [kernel for kernel in target.set_kernels(problem) if kernel.origin is self.origin]


class OwnKernels(_KernelSetProvider):
    origin = OWN_KERNELS

    def resolve(self, kernel_id: str, arch: str) -> Kernel | None:
        try:
            return Kernel(KernelKey.parse(kernel_id, arch))
        except InputError:
            return None


class UsersKernels(_KernelSetProvider):
    origin = USERS_KERNELS

    def owns(self, kernel_id: str) -> bool:
        return kernel_id.startswith(USER_PREFIX)

    def joins(self, named: Collection[str], budget_seconds: float = math.nan) -> bool:
        """Naming their kernel set is what asks for them."""
        return True

    def resolve(self, kernel_id: str, arch: str) -> None:
        """Only a registry that holds their kernel set can find them."""
