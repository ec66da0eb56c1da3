"""Making PyTorch's `meta` device run the operators that a GPU would.

A GPU runs attention and recurrent layers as one fused operator each. `meta` has no such kernels,
so PyTorch takes them apart into matrix products that no GPU would compute.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_RECURRENT = tuple(
    getattr(getattr(torch.ops.aten, name), overload)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload in ("input", "data")
)

_lock = threading.Lock()
_libraries: list[Any] = []
"""The same library once for each capture in progress, since a kernel is registered only once."""


def is_fused_on_a_gpu(operator: Any, arguments: Sequence[Any]) -> bool:
    """Whether the call is on `meta`, and a GPU would run it whole."""
    if operator is _ATTENTION:
        cuda = torch.backends.cuda
        backends = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled
        query = arguments[0]
        return query.is_meta and query.dim() == 4 and any(enabled() for enabled in backends)
    return bool(operator in _RECURRENT and arguments[0].is_meta and torch.backends.cudnn.enabled)


@contextmanager
def fused_operators_kept_whole() -> Iterator[None]:
    """Autograd takes these operators apart before a dispatch mode sees them. This stops it."""
    with _lock:
        _libraries.append(_libraries[0] if _libraries else _registered())
    try:
        yield
    finally:
        with _lock:
            library = _libraries.pop()
            if not _libraries:
                library._destroy()


def _registered() -> Any:
    library = torch.library.Library("aten", "IMPL")
    for operator in (_ATTENTION, *_RECURRENT):
        library.impl(operator, partial(_under_autograd, operator), "AutogradMeta")
    return library


def _under_autograd(operator: Any, *arguments: Any, **options: Any) -> Any:
    if not is_fused_on_a_gpu(operator, arguments):
        return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *arguments, **options)
    leaves, structure = pytree.tree_flatten((arguments, options))
    return _WholeCall.apply(operator, structure, *leaves)


class _WholeCall(torch.autograd.Function):  # type: ignore[misc]
    """Tensors on `meta` have no values, so its gradients need only the right shapes."""

    @staticmethod
    def forward(ctx: Any, operator: Any, structure: Any, *leaves: Any) -> Any:
        ctx.inputs = [each.detach() if torch.is_tensor(each) else None for each in leaves]
        arguments, options = pytree.tree_unflatten(leaves, structure)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments, **options)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        wanted = zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(torch.empty_like(x) if is_wanted else None for x, is_wanted in wanted)
