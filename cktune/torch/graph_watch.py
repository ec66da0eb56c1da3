"""Knowing that PyTorch is capturing a graph, without asking it on every call of every layer.

Asking costs a host-bound model 2% of its time. PyTorch has no hook for a capture, so this wraps the
two methods that all of its captures go through. A capture that is begun some other way goes
unnoticed, and a layer that takes its shortcut then leaves the call to PyTorch.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

open_captures: set[int] = set()
"""The id of each graph that any thread is capturing. One left by a failure only costs time."""


@cache
def start() -> None:
    graph_type = torch.cuda.CUDAGraph
    graph_type.capture_begin = _noting(graph_type.capture_begin, open_captures.add)
    graph_type.capture_end = _noting(graph_type.capture_end, open_captures.discard)


def _noting(method: Callable[..., Any], note: Callable[[int], None]) -> Callable[..., Any]:
    @wraps(method)
    def noting(graph: Any, *arguments: Any, **options: Any) -> Any:
        note(id(graph))
        return method(graph, *arguments, **options)

    return noting
