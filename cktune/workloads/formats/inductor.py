"""What `torch.compile` prints for each shape that it autotunes:

AUTOTUNE mm(24x352, 352x704)
strides: [352, 1], [1, 352]
dtypes: torch.bfloat16, torch.bfloat16

Older releases print only the first line.
"""

import re
from collections.abc import Iterable, Iterator

from cktune.errors import InputError
from cktune.model.cells import UnsupportedError, whole
from cktune.workloads.formats import aten
from cktune.workloads.readings import WorkloadCall
from cktune.workloads.source import LONGEST_LINE, is_comment

START = re.compile(r"\bAUTOTUNE (\w+)\((?=[\d)])", re.IGNORECASE)

_CALL = re.compile(r"\bautotune (\w+)\(([^()\n]*)\)")
_DETAIL = re.compile(r"\b(strides|dtypes): *([\[(].*|torch\..*)", re.IGNORECASE)
_STRIDES = re.compile(r"\[([^\[\]]*)\]|(?<![\w*])\(([^()]*)\)")
# Each name that Inductor prints, with its ATen operator and the tensors in the printed order.
_OPERATORS = {
    "mm": ("mm", ("self", "mat2")),
    "bmm": ("bmm", ("self", "mat2")),
    "int_mm": ("_int_mm", ("self", "mat2")),
    "addmm": ("addmm", ("self", "mat1", "mat2")),
    "baddbmm": ("baddbmm", ("self", "batch1", "batch2")),
    "scaled_mm": ("_scaled_mm", ("self", "mat2", "scale_a", "scale_b", "bias")),
}


def joined(statements: Iterable[tuple[range, str]]) -> Iterator[tuple[range, str]]:
    """Makes one statement of a shape's lines, and of those of other processes among them."""
    held: list[str] = []
    first = last = unfinished = length = 0
    for numbers, line in statements:
        starts = "autotune " in line.lower() and bool(START.search(line)) and not is_comment(line)
        if not (starts or held):
            yield numbers, line
            continue
        detail = _DETAIL.search(line)
        if not (starts or detail or not line):
            yield range(first, last), "\n".join(held)
            yield numbers, line
            held = []
            continue
        if not held:
            first, unfinished, length = numbers.start, 0, 0
        held.append(line)
        last, length = numbers.stop, length + len(line) + 1
        unfinished += starts - bool(detail and detail[1].lower() == "dtypes")
        if not unfinished or length > LONGEST_LINE:
            yield range(first, last), "\n".join(held)
            held = []
    if held:
        yield range(first, last), "\n".join(held)


def read(statement: str, layout: str) -> list[WorkloadCall]:
    """A shape is tuned once, however often it runs, so the log has no counts."""
    text = statement.lower()
    calls, details = set(_CALL.findall(text)), set(_DETAIL.findall(text))
    if not calls:
        raise InputError("the line is cut short.")
    if len(calls) > 1 or len(details) > len(dict(details)):
        raise InputError("the lines of several processes are mixed. Give each a log of its own.")
    name, sizes = calls.pop()
    if name == "convolution":
        raise UnsupportedError(
            "Inductor's log lacks a convolution's stride and padding. A profiler trace has them."
        )
    if name not in _OPERATORS:
        raise UnsupportedError(f"Inductor's {name} is not one GEMM.")
    operator, names = _OPERATORS[name]
    tensors = _tensors(sizes, dict(details))
    optional = 1 if name == "scaled_mm" else 0
    if not len(names) - optional <= len(tensors) <= len(names):
        raise InputError(f"{name} takes {len(names)} tensors, and the line has {len(tensors)}.")
    given: dict[str, object] = dict(zip(names, tensors, strict=False))
    if name == "scaled_mm":  # The log omits the output's type, which a bias must have too.
        given["out_dtype"] = tensors[4].dtype if "bias" in given else "bf16"
    gemm = aten.gemm(operator, given, aten.Backend())._replace(alpha=None)
    if "strides" not in dict(details):
        gemm = gemm._replace(layout=layout, lda=None, ldb=None)
        if gemm.beta:  # Only its strides tell an expanded bias from a whole matrix.
            gemm = gemm._replace(bias=None, beta=None)
    return [WorkloadCall(gemm.checked(), times=0)]


def _tensors(sizes: str, details: dict[str, str]) -> list[aten.Tensor]:
    shapes = [
        tuple(whole("a size", size) for size in shape.strip().split("x") if size)
        for shape in sizes.split(",")
    ]
    dtypes: list[str | None] = [None] * len(shapes)
    if "dtypes" in details:
        dtypes = [dtype.strip() for dtype in details["dtypes"].split(",")]
    strides = [square or round_ for square, round_ in _STRIDES.findall(details.get("strides", ""))]
    if len(dtypes) != len(shapes) or ("strides" in details and len(strides) != len(shapes)):
        raise InputError("its sizes, strides and types are not of the same tensors.")
    if not strides:
        return list(map(aten.Tensor.contiguous, shapes, dtypes))
    return list(map(_tensor, shapes, strides, dtypes))


def _tensor(shape: tuple[int, ...], listed: str, dtype: str | None) -> aten.Tensor:
    strides = [stride.strip() for stride in listed.split(",") if stride.strip()]
    if len(strides) != len(shape):
        raise InputError("its sizes and strides are not of the same tensors.")
    if not any(re.search("[a-z]", stride) for stride in strides):
        return aten.Tensor(shape, tuple(whole("a stride", stride) for stride in strides), dtype)
    # With dynamic shapes a stride is a formula of the sizes, as it is for tight storage.
    tight = aten.Tensor.contiguous(shape, dtype)
    if strides[-2:-1] == ["1"]:
        return tight._replace(strides=(*tight.strides[:-2], 1, shape[-2]))
    return tight
