"""Tuned kernels inside a PyTorch program. The names in `__all__` are the public interface."""

from cktune.errors import DeviceError, extra

with extra("torch"):
    from torch import __version__ as _torch_version

    if _torch_version < (2, 11):  # PyTorch's version compares as a version, not as text.
        raise DeviceError(
            f"cktune.torch needs PyTorch 2.11 or later, and this is {_torch_version}. "
            "Install a later build for your GPU from pytorch.org."
        )

    from cktune.torch.comparing import Comparison
    from cktune.torch.expert_adapter import experts_forward
    from cktune.torch.expert_layer import experts
    from cktune.torch.grouped import grouped_mm
    from cktune.torch.operators import linear, matmul
    from cktune.torch.patching import calls, patch, unpatch
    from cktune.torch.quantised import block_scaled_mm, quantised_linear
    from cktune.torch.router import Calls, prepare
    from cktune.torch.tuning import Tuned, tune
    from cktune.torch.weights import QuantisedWeights

__all__ = [
    "Calls",
    "Comparison",
    "QuantisedWeights",
    "Tuned",
    "block_scaled_mm",
    "calls",
    "experts",
    "experts_forward",
    "grouped_mm",
    "linear",
    "matmul",
    "patch",
    "prepare",
    "quantised_linear",
    "tune",
    "unpatch",
]
