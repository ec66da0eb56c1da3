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
    from cktune.torch.operators import linear, matmul
    from cktune.torch.patching import calls, patch, unpatch
    from cktune.torch.router import Calls, prepare
    from cktune.torch.tuning import Tuned, tune

__all__ = [
    "Calls",
    "Comparison",
    "Tuned",
    "calls",
    "linear",
    "matmul",
    "patch",
    "prepare",
    "tune",
    "unpatch",
]
