"""The shortest way from a linear layer's tensors to its kernel.

A small layer's time is all the host's, where each Python call and attribute counts. So what
`Router.run` decides for every call is decided here once, for the routes that need nothing special.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cktune.model.arch import Backend
from cktune.torch.loading import Loaded
from cktune.torch.products import Product

DirectCall = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]
"""Takes the input, the weight and the bias. None leaves the call to `Router.run`."""


@dataclass(slots=True)
class Tally:
    count: int = 0


def direct_call(
    product: Product, loaded: Loaded, has_bias: bool, tally: Tally
) -> DirectCall | None:
    """None for a route that copies an operand, or adds its bias in a second pass."""
    if product.copies_a or product.copies_b or has_bias != product.fuses_bias:
        return None
    shape, executable = product.shape, loaded.executable
    alignment, workspace_bytes = executable.alignment, executable.workspace_bytes
    current_stream = None
    if loaded.device.backend is not Backend.CPU:
        current_stream = partial(torch._C._cuda_getCurrentRawStream, loaded.device.index)

    def call(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        output = x.new_empty(*shape)
        left, right, result = x.data_ptr(), weight.data_ptr(), output.data_ptr()
        if (left | right | result) % alignment or not (left and right):
            return None
        addresses = [left, right, result, 0]
        if bias is not None:
            addresses.append(bias.data_ptr())
            if not addresses[-1]:
                return None
        if workspace_bytes:
            workspace = x.new_empty(workspace_bytes, dtype=torch.uint8)
            addresses[3] = workspace.data_ptr()
        executable.launch(addresses, current_stream() if current_stream else 0)
        tally.count += 1
        return output

    return call
