"""The edges of a CUDA graph that is being captured.

This calls the driver itself, since early cuda-bindings 13 return edges that they have freed.
"""

import ctypes
from ctypes import POINTER, byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

from cktune.runtime.stream_capture import Driver

# A CUgraphEdgeData as one word: the port in its first byte, and "programmatic" in its third.
WHEN_BEGUN = 0x10002
_ACTIVE = 1


class Edge(NamedTuple):
    source: int
    target: int
    data: int


def capture_of(stream: int) -> tuple[int | None, list[int]]:
    """The graph, and the nodes that the stream's next one will follow."""
    status, graph, count = c_int(), c_void_p(), c_size_t()
    nodes, edges = POINTER(c_void_p)(), c_void_p()
    answers = map(byref, (status, c_uint64(), graph, nodes, edges, count))
    driver().call("StreamGetCaptureInfo_v3", c_void_p(stream), *answers)
    return graph.value, [nodes[i] for i in range(count.value if status.value == _ACTIVE else 0)]


def only_edge_to(node: int) -> Edge | None:
    sources, data, count = (c_uint64 * 2)(), (c_uint64 * 2)(), c_size_t(2)
    driver().call("GraphNodeGetDependencies_v2", c_void_p(node), sources, data, byref(count))
    return Edge(sources[0], node, data[0]) if count.value == 1 else None


@cache
def driver() -> Driver:
    return Driver(ctypes.CDLL("libcuda.so.1"), "cu")
