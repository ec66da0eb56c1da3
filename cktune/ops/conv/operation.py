"""The convolution operation."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from cktune.errors import InputError
from cktune.model.cells import Fields, UnsupportedError
from cktune.model.fusion import ACTIVATIONS, library_epilogue
from cktune.model.operation import Operation
from cktune.model.problem_base import Variant, spelt
from cktune.model.reading import Reading
from cktune.model.reference import ReferencePlan
from cktune.model.types import DIRECTIONS, DataType, Layout
from cktune.ops.conv.problem import CONVOLUTION_TYPES, TENSOR_NAMES, ConvProblem, layout_name
from cktune.ops.conv.reading import Convolution
from cktune.ops.conv.reference import ConvReference


class ConvOperation(Operation[ConvProblem]):
    problem_type = ConvProblem
    noun = "a convolution"
    dtypes = CONVOLUTION_TYPES
    layouts = Layout.NHWGC, Layout.NWGC, Layout.NDHWGC
    directions = DIRECTIONS
    required_columns = "k", "input", "filter"
    size_columns = ("k",)
    columns = *Convolution._fields, "activation"

    def reference(self, problem: ConvProblem) -> ReferencePlan:
        return ConvReference(problem)

    def example(self, variant: Variant) -> ConvProblem:
        size = (4, 8, 16)[-variant.layout.rank :]
        return ConvProblem(
            2, 64, 64, size, 3, pad=1, direction=variant.direction, dtype=variant.dtype
        )

    def edge_cases(self, problem: ConvProblem) -> Iterable[tuple[str, ConvProblem]]:
        rank = len(problem.input)
        changes: dict[str, dict[str, Any]] = {
            "ragged input": {"input": [size + 3 for size in problem.input]},
            "odd channels": {"c": problem.c + 3, "k": problem.k + 1},
            "ragged channels, aligned": {"c": problem.c + 8, "k": problem.k + 24},
            "unequal pads": {"pad": range(rank), "pad_right": range(rank + 1, 1, -1)},
            "strided": {"stride": 2},
            "stride above the filter": {"stride": max(problem.filter) + 1},
            "dilated": {"dilation": 2, "pad": problem.filter, "pad_right": problem.filter},
            "grouped": {"g": 3 * problem.g},
            "depthwise": {"g": 24, "c": 1, "k": 1},
            "channels first": {"layout": "channels_first"},
        }
        return ((name, replace(problem, **fields)) for name, fields in changes.items())

    def recognises(self, row: Mapping[str, str]) -> bool:
        return "input" in row

    def read(self, row: Fields, layout: str) -> Mapping[str, Reading]:
        """A row that states no direction stands for all three, unless it has an epilogue."""
        if "direction" in row:
            return {"": _read_convolution(row, row["direction"])}
        is_fused = "epilogue" in row or row.word("activation", "none") != "none"
        directions = DIRECTIONS[:1] if is_fused else DIRECTIONS
        return {f":{direction}": _read_convolution(row, direction) for direction in directions}

    def describe(self, variant: Variant) -> str:
        return f"{variant.layout.rank}-D convolution, {variant.direction}"

    def describe_operands(self, variant: Variant) -> Mapping[str, tuple[DataType, str]]:
        tensors = zip("ABC", TENSOR_NAMES[variant.direction], strict=True)
        return {name: (variant.dtype, f"{tensor}, channels last") for name, tensor in tensors}


def _read_convolution(row: Fields, direction: str) -> Convolution:
    sizes = row.sizes
    axes = len(size := sizes("input"))
    bias, epilogue = row.switch("bias"), row.text("epilogue")
    if (activation := row.word("activation", "none")) != "none":
        if epilogue or activation not in ACTIVATIONS:
            raise UnsupportedError(f"the activation {activation} must be written in the epilogue.")
        bias, epilogue = False, library_epilogue(bias, activation)
    convolution = Convolution(
        direction=direction,
        n=row.whole("n"),
        g=row.whole("g", 1),
        c=row.whole("c"),
        k=row.whole("k"),
        input=size,
        filter=sizes("filter", "", axes),
        stride=sizes("stride", "1", axes),
        dilation=sizes("dilation", "1", axes),
        pad=sizes("pad", "0", axes),
        dtype=row.type("dtype"),
        layout=row.get("layout", layout_name(axes, channels_last=True)).upper(),
        filter_layout=row.get("filter_layout", "").upper() or None,
        out_layout=row.get("out_layout", "").upper() or None,
        bias=bias,
        pad_right=sizes("pad_right", "", axes) if "pad_right" in row else None,
        epilogue=epilogue,
        ignored=row.get("ignored"),
    ).checked()
    if "output" in row and sizes("output", "", axes) != convolution.output:
        raise InputError(
            f"output is {row['output']}, but the other sizes give {spelt(convolution.output)}."
        )
    return convolution


OPERATION = ConvOperation()
