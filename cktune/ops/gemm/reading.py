"""A GEMM as a log or a table states it, which can be more than a `Problem` can hold."""

from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.model.fusion import ACTIVATIONS, canonical_epilogue, library_epilogue, library_terms
from cktune.model.problem_base import spelt
from cktune.model.reading import NO_TYPE_TEXT, settings_text
from cktune.model.types import COMPUTE_TYPES, DataType, ScaleOrder
from cktune.model.weights import ACTIVATION_TYPES, group_size_of
from cktune.ops.gemm import GEMM
from cktune.ops.gemm.problem import Problem

_ACTIVATIONS = {"none": "none", "swish": "silu"} | {name: name for name in ACTIVATIONS}
_SCALES = {"tensor": "tensor", "rowwise": "row", "block": "block"}


class Gemm(NamedTuple):
    """In cktune's convention, with a row-major C.

    None stands for what the line does not say, and a leading dimension of None is tight.
    """

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str | None = None
    out_dtype: str | None = None
    layout: str = "rcr"
    lda: int | None = None
    ldb: int | None = None
    ldc: int | None = None
    alpha: float | None = 1.0
    beta: float | None = 0.0
    bias: bool | None = False
    activation: str | None = "none"
    # The rest are unusual, and are shown only where they are set.
    b_dtype: str | None = None
    scale: str | None = None
    """`tensor`, `rowwise`, `block` or `unspecified`."""
    scale_order: str | None = None
    """A `ScaleOrder` other than the default, for block scales."""
    group_size: int | None = None
    zero_point: bool | None = None
    compute: str | None = None
    """`tf32`, for fp32 operands."""
    batch_stride_a: int | None = None
    batch_stride_b: int | None = None
    batch_stride_c: int | None = None
    b_preshuffled: bool | None = None
    split_k: int | None = None
    epilogue: str | None = None
    """A formula, where a bias and an activation do not say it."""
    ignored: str | None = None
    """The source's own names for whatever else changes the work. With any, it cannot run."""

    def checked(self) -> "Gemm":
        """The one form in which equal GEMMs compare equal, or why there can be no such GEMM."""
        storage = {"batch": self.batch, "lda": self.lda, "ldb": self.ldb, "ldc": self.ldc}
        scalars = {"alpha": self.alpha or 0.0, "beta": self.beta or 0.0}
        fields: dict[str, Any] = {"layout": self.layout, **storage, **scalars}
        shape = Problem(self.m, self.n, self.k, **fields)
        if reason := shape.why_invalid():
            raise InputError(f"{reason}.")
        changes: dict[str, Any] = {"layout": shape.layout.value}
        for name, matrix in zip("abc", shape.matrices, strict=True):
            changes[f"ld{name}"] = matrix.ld
            if self.batch == 1 or getattr(self, f"batch_stride_{name}") == matrix.strides[0]:
                changes[f"batch_stride_{name}"] = None
        for name in ("dtype", "b_dtype", "out_dtype"):
            if getattr(self, name) == "tf32":
                changes |= {name: "fp32", "compute": "tf32"}
        if self.epilogue:
            changes |= _epilogue_fields(self.epilogue, bool(self.bias), self.activation or "none")
        gemm = self._replace(**changes | _quantisation_fields(self))
        return gemm._replace(
            b_dtype=None if gemm.b_dtype == gemm.dtype else gemm.b_dtype,
            compute=gemm.compute if gemm.dtype in ("fp32", None) else None,
        )

    def with_output(self) -> "Gemm":
        """In cktune's own files, C's type follows from A's unless it is stated."""
        if self.out_dtype or not self.dtype:
            return self
        if self.dtype == DataType.INT8 and self.scale:
            return self._replace(out_dtype=DataType.FP16.value)
        return self._replace(out_dtype=plain_type(self.dtype).default_output.value)

    def with_m(self, m: int) -> "Gemm":
        """What followed from the old M is made tight. A matrix that a batch shares stays shared."""
        return self._replace(
            m=m,
            lda=self.lda if self.layout[0] == "r" else None,
            batch_stride_a=0 if self.batch_stride_a == 0 else None,
            batch_stride_c=None,
        ).checked()

    def with_dtype(self, dtype: str) -> "Gemm":
        return self._replace(dtype=dtype).checked()

    def with_epilogue(self, epilogue: str) -> "Gemm":
        if self.epilogue or self.bias or self.activation not in (None, "none"):
            return self
        return self._replace(epilogue=epilogue).checked()

    def why_not_runnable(self) -> str | None:
        if self.ignored:
            return f"cktune cannot run it with {self.ignored}."
        checks = _why_not_types, _why_not_scales, _why_not_epilogue, _why_not_storage
        return next(filter(None, (check(self) for check in checks)), None)

    def problem(self) -> Problem:
        """Where alpha and beta are not stated, they are 1 and 0."""
        names = "m", "n", "k", "layout", "batch", "alpha", "beta", "lda", "ldb", "ldc"
        fields: dict[str, Any] = {name: getattr(self, name) for name in names}
        for name in ("dtype", "b_dtype", "out_dtype"):
            fields[name] = (dtype := getattr(self, name)) and plain_type(dtype)
        if self.compute:
            fields["dtype"] = self.compute
        fields["scale"] = self.scale and _SCALES[self.scale]
        for name in ("scale_order", "group_size", "zero_point"):
            fields[name] = getattr(self, name)
        fields["broadcast"] = _broadcast(self)
        activation = _ACTIVATIONS[self.activation or "none"]
        fields["epilogue"] = self.epilogue or library_epilogue(bool(self.bias), activation)
        return Problem(**{name: x for name, x in fields.items() if x is not None}).checked()

    def stated(self) -> dict[str, Any]:
        """Its sizes, type and layout, and what tells it from the plainest GEMM that has those."""
        core = {name: getattr(self, name) for name in ("m", "n", "k", "dtype", "layout")}
        plain = Gemm(**core).checked().with_output()._asdict()
        return core | {n: v for n, v in self._asdict().items() if v not in (None, plain[n])}

    def described(self) -> str:
        cells = {name: spelt(value) for name, value in self.stated().items() if name != "dtype"}
        sizes, layout = "x".join(cells.pop(name) for name in "mnk"), cells.pop("layout")
        return " ".join([sizes, self.dtype or NO_TYPE_TEXT, layout, *settings_text(cells)])

    def to_json(self) -> dict[str, Any]:
        usual = self._fields[: self._fields.index("b_dtype")]
        fields = self._asdict().items()
        return {"op": GEMM} | {name: x for name, x in fields if x is not None or name in usual}


def _epilogue_fields(text: str, bias: bool, activation: str) -> dict[str, Any]:
    """A formula that is only a bias and an activation is kept as those."""
    terms = library_terms(epilogue := canonical_epilogue(text))
    if (bias, activation) not in (terms, (False, "none")):
        raise InputError(
            "its epilogue contradicts its bias or activation. State only the epilogue."
        )
    return {
        "bias": terms[0],
        "activation": terms[1],
        "epilogue": (terms == (False, "none") and epilogue) or None,
    }


def _quantisation_fields(gemm: Gemm) -> dict[str, Any]:
    """Raises the reason why the weights cannot have such groups."""
    order = ScaleOrder.of(gemm.scale_order or ScaleOrder.MK)
    has_order = gemm.scale == "block" and order is not ScaleOrder.MK
    b_type = plain_type(gemm.b_dtype or DataType.FP16)
    group_size, zero_point = group_size_of(b_type, gemm.group_size, gemm.k), bool(gemm.zero_point)
    weights = Problem(1, 1, gemm.k, b_dtype=b_type, group_size=group_size, zero_point=zero_point)
    if (group_size or zero_point) and (reason := weights.why_invalid()):
        raise InputError(f"{reason}.")
    return {
        "scale_order": order.value if has_order else None,
        "group_size": group_size or None,
        "zero_point": zero_point or None,
    }


def plain_type(dtype: str) -> DataType:
    """Without its encoding."""
    return DataType(dtype.partition("_")[0])


def _broadcast(gemm: Gemm) -> str | None:
    return "b" if gemm.batch_stride_b == 0 else "a" if gemm.batch_stride_a == 0 else None


def _why_not_types(gemm: Gemm) -> str | None:
    for name, dtype in (("A", gemm.dtype), ("C", gemm.out_dtype)):
        if dtype and plain_type(dtype) not in COMPUTE_TYPES:
            return f"{dtype} is not supported for {name}. Only B, the weights, may have four bits."
    if gemm.b_dtype == DataType.UINT8:
        return "uint8 is not supported for B. For packed weights, write int4 or mxfp4."
    if not gemm.group_size:
        return None
    if gemm.dtype and plain_type(gemm.dtype) not in ACTIVATION_TYPES:
        return f"{gemm.b_dtype} weights with {gemm.dtype} activations are not supported."
    if gemm.layout != "rcr":
        return f"{gemm.b_dtype} weights are supported only in layout rcr."
    return None


def _why_not_scales(gemm: Gemm) -> str | None:
    if not gemm.scale:
        return None
    is_int8 = gemm.dtype == DataType.INT8 and gemm.b_dtype is None and gemm.scale != "block"
    for dtype in filter(None, (gemm.dtype, gemm.b_dtype)):
        if not (is_int8 or plain_type(dtype).is_float8):
            kind = "block scales" if gemm.scale == "block" else "scales"
            return f"{kind} on {dtype} operands are not supported."
    if gemm.scale not in _SCALES:
        return "it does not say which scales it has. Add a scale column: tensor, rowwise or block."
    output = plain_type(gemm.with_output().out_dtype or DataType.FP16)
    if output in (DataType.INT8, DataType.INT32):
        return f"scales with {output} output are not supported."
    if output.is_float8 and gemm.beta:
        return f"a beta with scaled {output} output is not supported."
    return None


def _why_not_epilogue(gemm: Gemm) -> str | None:
    activation = gemm.activation or "none"
    if activation not in _ACTIVATIONS:
        return (
            f"the activation {activation} is unknown, or its parameters are not stated. "
            "Write it as an epilogue, such as clamp(acc + bias, 0, 6)."
        )
    has_epilogue = gemm.epilogue or gemm.bias or activation != "none"
    if has_epilogue and gemm.with_output().out_dtype == DataType.INT32:
        return "a bias or an epilogue with int32 output is not supported."
    return None


def _why_not_storage(gemm: Gemm) -> str | None:
    for operand in "abc":
        if getattr(gemm, f"batch_stride_{operand}") is not None and operand != _broadcast(gemm):
            return f"the matrices of {operand.upper()}'s batch do not follow one another."
    types = (gemm.dtype, gemm.b_dtype, gemm.out_dtype)
    if {name.partition("_")[2] for name in types if name} >= {"ocp", "fnuz"}:
        return "it mixes the OCP and FNUZ encodings, and a device has only one."
    return None
