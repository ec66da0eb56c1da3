"""A convolution as a log or a table states it, which can be more than a `ConvProblem` can hold."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.model.fusion import library_epilogue
from cktune.model.problem_base import spelt
from cktune.model.reading import NO_TYPE_TEXT, settings_text
from cktune.model.types import DataType, Direction
from cktune.ops.conv import CONV
from cktune.ops.conv.problem import CONVOLUTION_TYPES, ConvProblem, layout_name

_USUAL_SIZES = {"g": {"1"}, "stride": {"1"}, "dilation": {"1"}, "pad": {"0"}}


class Convolution(NamedTuple):
    """`c` and `k` are per group. `input` is x's size in every direction."""

    direction: str
    n: int
    g: int
    c: int
    k: int
    input: tuple[int, ...]
    filter: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad: tuple[int, ...]
    dtype: str | None
    layout: str
    # The rest are unusual, and are shown only where they are set.
    filter_layout: str | None = None
    out_layout: str | None = None
    bias: bool | None = None
    pad_right: tuple[int, ...] | None = None
    epilogue: str | None = None
    ignored: str | None = None
    """The source's own names for whatever else changes the work. With any, it cannot run."""

    @property
    def output(self) -> tuple[int, ...]:
        return self.geometry.output

    @property
    def geometry(self) -> ConvProblem:
        """In the default type and layout."""
        fields = {
            name: getattr(self, name) for name in (*self._fields[:10], "pad_right", "epilogue")
        }
        return ConvProblem(**fields)

    def checked(self) -> "Convolution":
        """The one form in which equal convolutions compare equal, or why there is none."""
        if reason := (geometry := self.geometry).why_invalid():
            raise InputError(f"{reason}.")
        if self.bias and self.epilogue:
            raise InputError("it states both a bias and an epilogue. Put the bias in the formula.")
        for layout in (self.layout, self.filter_layout, self.out_layout):
            if layout is not None and not (layout.isascii() and layout.isalnum()):
                raise InputError(f"the layout is {layout!r}. Write one such as NHWC.")
        return self._replace(
            filter_layout=None if self.filter_layout == self.layout else self.filter_layout,
            out_layout=None if self.out_layout == self.layout else self.out_layout,
            direction=geometry.direction.value,
            bias=self.bias or None,
            pad_right=None if self.pad_right == self.pad else self.pad_right,
            epilogue=geometry.epilogue or None,
        )

    def with_dtype(self, dtype: str) -> "Convolution":
        return self._replace(dtype=dtype).checked()

    def with_epilogue(self, epilogue: str) -> "Convolution":
        if self.epilogue or self.bias or self.direction != Direction.FORWARD:
            return self
        return self._replace(epilogue=epilogue).checked()

    def with_m(self, m: int) -> None:
        return None

    def why_not_runnable(self) -> str | None:
        if self.ignored:
            return f"cktune cannot run it with {self.ignored}."
        if self.dtype and self.dtype not in CONVOLUTION_TYPES:
            return f"no kernel has {self.dtype} for a convolution."
        return _why_not_layouts(self)

    def problem(self) -> ConvProblem:
        biased = self.bias and self.direction == Direction.FORWARD
        epilogue = self.epilogue or library_epilogue(bool(biased), "none")
        dtype = DataType.of(self.dtype)
        return replace(self.geometry, dtype=dtype, layout=self.layout, epilogue=epilogue)

    def stated(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def described(self) -> str:
        cells = {name: spelt(value) for name, value in self.stated().items() if name != "dtype"}
        head = CONV, cells.pop("direction"), self.dtype or NO_TYPE_TEXT, cells.pop("layout")
        unusual = {
            n: text for n, text in cells.items() if {*text.split("x")} != _USUAL_SIZES.get(n)
        }
        return " ".join([*head, *settings_text(unusual)])

    def to_json(self) -> dict[str, Any]:
        usual = self._fields[: self._fields.index("filter_layout")]
        fields = {name: x for name, x in self._asdict().items() if x is not None or name in usual}
        return {"op": CONV, **fields, "output": self.output}


def _why_not_layouts(convolution: Convolution) -> str | None:
    layout = convolution.layout
    known = [layout_name(len(convolution.input), last) for last in (True, False)]
    if layout.replace("GC", "C") not in known:
        return f"the layout {layout} is neither {' nor '.join(known)}."
    # With one channel or one pixel, both orders are the same memory.
    tensors = (
        ("filter", convolution.filter_layout, convolution.c, convolution.filter),
        ("output", convolution.out_layout, convolution.g * convolution.k, convolution.output),
    )
    for name, own, channels, size in tensors:
        if own and not (own in known and 1 in (channels, math.prod(size))):
            return f"the input is {layout} and the {name} {own}, but a problem has one layout."
    return None
