"""The list of providers."""

import math
from collections.abc import Collection
from functools import cache

from cktune.errors import DeviceError, InputError, unknown_name
from cktune.kernels.candidate import Candidate
from cktune.model.origin import Origin, provider_prefix
from cktune.providers.provider import Provider
from cktune.runtime.device import Device


@cache
def providers() -> list[Provider]:
    """Of those that have a default call for a problem, the first supplies `vendor`."""
    from cktune.providers.ck.provider import ComposableKernel
    from cktune.providers.cublaslt.provider import CublasLt
    from cktune.providers.default_call import Vendor
    from cktune.providers.hipblaslt.provider import HipblasLt
    from cktune.providers.kernel_sets import OwnKernels, UsersKernels
    from cktune.providers.numpy_blas import NumPy
    from cktune.providers.torch.provider import PyTorch

    libraries = PyTorch(), CublasLt(), HipblasLt(), ComposableKernel(), NumPy()
    return [OwnKernels(), UsersKernels(), Vendor(), *libraries]


def register(provider: Provider) -> None:
    if provider.name in (known.name for known in providers()):
        raise InputError(f"There is already a provider named {provider.name}.")
    providers().append(provider)


def provider_named(name: str) -> Provider:
    known = {provider.name: provider for provider in providers()}
    if name not in known:
        raise unknown_name("provider", name, known)
    return known[name]


def provider_of(kernel_id: str) -> Provider:
    """An id that no other provider owns is taken for one of cktune's own."""
    own, *others = providers()
    return next((provider for provider in others if provider.owns(kernel_id)), own)


def origin_of(kernel_id: str) -> Origin:
    return provider_of(kernel_id).origin


def author_of(kernel_id: str) -> str:
    """Its provider's name. An imported id, such as `rocblas:12`, may name one that is not here."""
    return provider_prefix(kernel_id) or origin_of(kernel_id).provider


def resolve(kernel_id: str, arch: str) -> Candidate | None:
    return provider_of(kernel_id).resolve(kernel_id, arch)


def chosen(named: Collection[str], budget_seconds: float = math.nan) -> list[Provider]:
    """Those that take part in a run, given the names in `--provider`."""
    for name in named:
        provider_named(name)
    return [provider for provider in providers() if provider.joins(named, budget_seconds)]


def why_unusable(provider: Provider, device: Device) -> str | None:
    if device.backend not in provider.backends:
        return f"It runs on {' and '.join(provider.backends)} devices, and this is {device.spec}."
    return provider.why_unavailable(device)


def require(named: Collection[str], device: Device) -> None:
    """A provider that the user has named must be there."""
    for name in named:
        if reason := why_unusable(provider_named(name), device):
            raise DeviceError(f"--provider {name} is not available. {reason}")
