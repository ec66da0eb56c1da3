"""What a line says, as plain values. They can say more than a `Problem` can.

None stands for what the line does not say.
"""

from typing import Any, NamedTuple

from cktune.errors import InputError
from cktune.model.fusion import canonical_epilogue, library_terms
from cktune.model.types import Choice, DataType
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.elementwise.problem import ElementwiseProblem
from cktune.ops.gemm.problem import Problem


class Kind(Choice):
    """Why a line was skipped."""

    ERROR = "error"
    UNSUPPORTED = "unsupported"
    NOISE = "noise"
    HEADER = "header"


class UnsupportedError(InputError):
    """A sound line, about something that cktune does not model."""

    kind = Kind.UNSUPPORTED


class NoiseError(InputError):
    """A line that records no call."""

    kind = Kind.NOISE


class HeaderError(InputError):
    """A line that describes the others."""

    kind = Kind.HEADER


class Skip(NamedTuple):
    kind: Kind
    reason: str

    @classmethod
    def of(cls, error: InputError) -> "Skip":
        """A message may quote any amount of the line."""
        return cls(getattr(error, "kind", Kind.ERROR), str(error)[:300])


class Gemm(NamedTuple):
    """In cktune's convention, with a row-major C. A leading dimension of None is tight."""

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
    """`tensor`, `rowwise` or `unspecified`."""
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
        for name, matrix in zip("abc", shape.operands, strict=True):
            changes[f"ld{name}"] = matrix.ld
            if self.batch == 1 or getattr(self, f"batch_stride_{name}") == matrix.strides[0]:
                changes[f"batch_stride_{name}"] = None
        for name in ("dtype", "b_dtype", "out_dtype"):
            if getattr(self, name) == "tf32":
                changes |= {name: "fp32", "compute": "tf32"}
        if self.epilogue:
            changes |= _epilogue_fields(self.epilogue, bool(self.bias), self.activation or "none")
        gemm = self._replace(**changes)
        return gemm._replace(
            b_dtype=None if gemm.b_dtype == gemm.dtype else gemm.b_dtype,
            compute=gemm.compute if gemm.dtype in ("fp32", None) else None,
        )

    def with_output(self) -> "Gemm":
        """In cktune's own files, C's type follows from A's unless it is stated."""
        if self.out_dtype or not self.dtype:
            return self
        return self._replace(out_dtype=plain_type(self.dtype).default_output.value)

    def with_m(self, m: int) -> "Gemm":
        """What followed from the old M is made tight. A matrix that a batch shares stays shared."""
        return self._replace(
            m=m,
            lda=self.lda if self.layout[0] == "r" else None,
            batch_stride_a=0 if self.batch_stride_a == 0 else None,
            batch_stride_c=None,
        ).checked()

    def to_json(self) -> dict[str, Any]:
        return _document("gemm", self, first_unusual="b_dtype")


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
    """As a GEMM's."""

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

    def to_json(self) -> dict[str, Any]:
        return _document("conv", self, first_unusual="filter_layout") | {"output": self.output}


class Elementwise(NamedTuple):
    expression: str
    shape: tuple[int, ...]
    dtype: str | None

    def checked(self) -> "Elementwise":
        if reason := (problem := ElementwiseProblem(self.expression, self.shape)).why_invalid():
            raise InputError(f"{reason}.")
        return self._replace(expression=problem.expression)

    def to_json(self) -> dict[str, Any]:
        return {"op": "elementwise", **self._asdict()}


Reading = Gemm | Convolution | Elementwise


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


def plain_type(dtype: str) -> DataType:
    """Without its encoding."""
    return DataType(dtype.partition("_")[0])


class Prior(NamedTuple):
    """The result that another tuner wrote beside a problem."""

    arch: str | None = None
    cus: int | None = None
    kernel: str | None = None
    split_k: int | None = None
    us: float | None = None

    def to_json(self) -> dict[str, Any] | None:
        return {k: v for k, v in self._asdict().items() if v is not None} if self.us else None


class WorkloadCall(NamedTuple):
    reading: Reading
    times: int = 1
    """How many calls the line stands for. A library's search for an algorithm is none."""
    name: str | None = None
    prior: Prior | None = None


def stated(reading: Reading) -> dict[str, Any]:
    """The fields that tell a reading from the plainest one of its sizes, type and layout."""
    if not isinstance(reading, Gemm):
        return {name: value for name, value in reading._asdict().items() if value is not None}
    core = {name: getattr(reading, name) for name in ("m", "n", "k", "dtype", "layout")}
    plain = Gemm(**core).checked().with_output()._asdict()
    return core | {n: v for n, v in reading._asdict().items() if v not in (None, plain[n])}


def _document(op: str, reading: Gemm | Convolution, first_unusual: str) -> dict[str, Any]:
    usual = reading._fields[: reading._fields.index(first_unusual)]
    fields = reading._asdict().items()
    return {"op": op} | {n: value for n, value in fields if value is not None or n in usual}
