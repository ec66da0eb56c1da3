"""Declaring kernels in Python. Any value may also be a list, or the wildcard `"*"` or -1."""

from typing import Any, Self

from cktune.errors import InputError
from cktune.kernels.key import KernelKey
from cktune.kernels.patterns import Pattern, expand, read_alternatives
from cktune.runtime.discovery import resolve_arch


class _Builder:
    """Each call returns a changed copy, so that a partial declaration can be reused."""

    def __init__(self) -> None:
        self._pattern: Pattern = {}

    def _with(self, **values: Any) -> Self:
        changed = type(self)()
        stated = {name: read_alternatives(name, v) for name, v in values.items() if v is not None}
        changed._pattern = {**self._pattern, **stated}
        return changed


def pattern_of(*builders: _Builder) -> Pattern:
    return {name: values for builder in builders for name, values in builder._pattern.items()}


def _shape(sides: tuple[Any, ...]) -> Any:
    return sides[0] if len(sides) == 1 else "x".join(map(str, sides))


class Signature(_Builder):
    """What a kernel computes."""

    def dtype(self, a: Any, b: Any = None, c: Any = None, acc: Any = None) -> Self:
        return self._with(dtype=a, b_dtype=b, out_dtype=c, acc_dtype=acc)

    def layout(self, layout: Any) -> Self:
        return self._with(layout=layout)

    def direction(self, direction: Any) -> Self:
        """Of a convolution, whose layout is nhwgc unless it is stated."""
        return self._with(direction=direction)

    def split_k(self, slices: Any) -> Self:
        return self._with(split_k=slices)


class Algorithm(_Builder):
    """How it computes it. A shape is three sizes, or text such as `"128x*x64"`."""

    def tile(self, *shape: Any) -> Self:
        return self._with(tile=_shape(shape))

    def wave(self, *shape: Any) -> Self:
        return self._with(wave=_shape(shape))

    def warp(self, *shape: Any) -> Self:
        return self._with(warp=_shape(shape))

    def cluster(self, *shape: Any) -> Self:
        return self._with(cluster=_shape(shape))

    def footprint(self, *shape: Any) -> Self:
        return self._with(footprint=_shape(shape))

    def pipeline(self, name: Any) -> Self:
        return self._with(pipeline=name)

    def scheduler(self, name: Any) -> Self:
        return self._with(scheduler=name)

    def epilogue(self, name: Any) -> Self:
        return self._with(epilogue=name)

    def pad(self, m: Any = True, n: Any = True, k: Any = True) -> Self:
        return self._with(pad_m=m, pad_n=n, pad_k=k)

    def persistent(self, on: Any = True) -> Self:
        return self._with(persistent=on)

    def swap(self, on: Any = True) -> Self:
        return self._with(swap=on)

    def stages(self, count: Any) -> Self:
        return self._with(stages=count)

    def dependent_launch(self, when: Any) -> Self:
        return self._with(dependent_launch=when)

    def prefetch(self, steps: Any) -> Self:
        return self._with(prefetch=steps)

    def stream_k(self, on: Any = True) -> Self:
        return self._with(stream_k=on)

    def halo(self, pixels: Any) -> Self:
        return self._with(halo=pixels)

    def placed(self, on: Any = True) -> Self:
        return self._with(placed=on)


class KernelKeyBuilder(Signature, Algorithm):
    """One key. The architecture's family fills in whatever is left unsaid."""

    def build(self, arch: str | None = None) -> KernelKey:
        """`arch` defaults to that of the best device here."""
        keys = expand(self._pattern, resolve_arch(arch))
        if len(keys) > 1:
            raise InputError(f"That describes {len(keys)} kernels. Declare them in a KernelSet.")
        return keys[0]


def fp16_rcr(tile_m: int, tile_n: int, tile_k: int, arch: str | None = None) -> KernelKey:
    """The key of an fp16 `x @ W.T` kernel with this tile."""
    return KernelKeyBuilder().dtype("fp16").layout("rcr").tile(tile_m, tile_n, tile_k).build(arch)


def bf16_rcr(tile_m: int, tile_n: int, tile_k: int, arch: str | None = None) -> KernelKey:
    """The key of a bf16 `x @ W.T` kernel with this tile."""
    return KernelKeyBuilder().dtype("bf16").layout("rcr").tile(tile_m, tile_n, tile_k).build(arch)
