"""Tuned kernels inside a PyTorch program. The names in `__all__` are the public interface."""

from cktune.errors import extra

with extra("torch"):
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
