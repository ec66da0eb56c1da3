"""One operator's event in a PyTorch profiler trace, read as an ATen call."""

import ast
from collections.abc import Mapping
from typing import Any

from cktune.errors import InputError
from cktune.model.cells import UnsupportedError
from cktune.workloads.formats import aten
from cktune.workloads.readings import WorkloadCall

RECORDED_KEYS = "Input Dims", "Input Strides", "Input type", "Concrete Inputs"
"""What `record_shapes=True` adds to an event. Each is a list with an item for each argument."""

_ADDMM = "self", "mat1", "mat2", "beta", "alpha"
_BADDBMM = "self", "batch1", "batch2", "beta", "alpha"
_WINDOW = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
_CONVOLUTION = "input", "weight", "bias", *_WINDOW
_SIGNATURES = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "_int_mm": ("self", "mat2"),
    "addmm": _ADDMM,
    "addmm_": _ADDMM,
    "_addmm_activation": (*_ADDMM, "use_gelu"),
    "baddbmm": _BADDBMM,
    "baddbmm_": _BADDBMM,
    "_scaled_mm": (
        *("self", "mat2", "scale_a", "scale_b"),
        *("bias", "scale_result", "out_dtype", "use_fast_accum"),
    ),
    "_scaled_mm_v2": (
        *("self", "mat2", "scale_a", "recipe_a", "swizzle_a", "scale_b", "recipe_b", "swizzle_b"),
        *("bias", "out_dtype", "contraction_dim", "use_fast_accum"),
    ),
    **dict.fromkeys(aten.INT4_PRODUCTS, ("self", "mat2", "qGroupSize", "qScaleAndZeros")),
    "_grouped_mm": ("self", "mat2", "offs", "bias", "out_dtype"),
    "convolution": _CONVOLUTION,
    "_convolution": (*_CONVOLUTION, "benchmark", "deterministic", "cudnn_enabled", "allow_tf32"),
    "convolution_backward": ("grad", "input", "weight", "bias_sizes", *_WINDOW, "output_mask"),
}
_C_TYPES = {"signed char": "int8", "int": "int32"}
_SCALAR_TYPES = {
    1: "int8",
    3: "int32",
    5: "float16",
    6: "float32",
    7: "float64",
    15: "bfloat16",
    23: "float8_e5m2",
    24: "float8_e4m3fn",
    25: "float8_e5m2fnuz",
    26: "float8_e4m3fnuz",
}
"""An argument such as `out_dtype` is recorded as its number in `c10::ScalarType`."""
_MALFORMED = (ArithmeticError, AttributeError, LookupError, SyntaxError, TypeError, ValueError)


def read(operator: str, recorded: Mapping[str, Any], is_cpu: bool) -> list[WorkloadCall]:
    if "Input Dims" not in recorded:
        raise InputError("its shapes were not recorded. Profile with record_shapes=True.")
    if missing := [key for key in RECORDED_KEYS if key not in recorded]:
        raise InputError(f"it has no {missing[0]!r}. Record the trace with a newer PyTorch.")
    try:
        columns = (recorded[key] for key in RECORDED_KEYS)
        values = [_value(*argument) for argument in zip(*columns, strict=True)]
        readings = aten.read(operator, _named(operator, values), aten.Backend(is_cpu))
    except InputError:
        raise
    except _MALFORMED:
        raise InputError(f"its arguments are not those of aten::{operator}.") from None
    return [WorkloadCall(reading) for reading in readings]


def _value(shape: list[Any], strides: list[Any], kind: str, text: str) -> Any:
    if not kind:
        return None
    if kind in ("Scalar", "ScalarList"):
        return ast.literal_eval(text)
    if kind == "TensorList":
        return [_tensor(*each, None) for each in zip(shape, strides, strict=True)]
    return _tensor(shape, strides, _C_TYPES.get(kind, kind.removeprefix("c10::")))


def _tensor(shape: list[Any], strides: list[Any], dtype: str | None) -> aten.Tensor:
    if shape and not strides:
        raise UnsupportedError(aten.NOT_DENSE)
    if len(shape) != len(strides) or not all(type(size) is int for size in shape + strides):
        raise ValueError("Not a tensor's sizes.")
    return aten.Tensor(tuple(shape), tuple(strides), dtype)


def _named(operator: str, values: list[Any]) -> dict[str, Any]:
    """An event does not name its overload, which shows only in its further arguments."""
    names = list(_SIGNATURES[operator])
    if len(values) > len(names) and isinstance(values[-1], aten.Tensor):
        names.append("out")
    if len(values) > len(names):
        names.insert(names.index(aten.PRODUCTS[operator][1]) + 1, "out_dtype")
    given = dict(zip(names, values, strict=True))
    if (code := given.get("out_dtype")) is not None:
        if code not in _SCALAR_TYPES:
            raise UnsupportedError(f"the output type with PyTorch's code {code} is not supported.")
        given["out_dtype"] = _SCALAR_TYPES[code]
    if operator.endswith("_"):
        given["out"] = given["self"]
    return given
