"""The one place where a column-major GEMM becomes a row-major one, and back.

Column-major D = A B is the same memory as row-major D' = B' A'. So our M is their n, our A is
their B, and everything that belongs to an operand moves with it.
"""

from typing import Any, NamedTuple, Self

from cktune.errors import InputError
from cktune.model.cells import UnsupportedError
from cktune.ops.gemm.problem import Problem
from cktune.ops.gemm.reading import Gemm, plain_type

OTHER_BLOCKS = (
    "the only block-scaled 8-bit GEMM that cktune runs has an fp32 scale for each 1x128 of the "
    "activations and each 128x128 of the weights."
)


class Operand(NamedTuple):
    dtype: str | None
    transposed: bool = False
    ld: int = 0
    """One that is too small is raised, as the libraries' benchmark programs do."""
    batch_stride: int | None = None


class ColumnMajor(NamedTuple):
    """A problem's sizes as a BLAS call has them."""

    trans_a: str
    trans_b: str
    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(
            trans_a="N" if problem.layout.b_row_major else "T",
            trans_b="N" if problem.layout.a_row_major else "T",
            m=problem.n,
            n=problem.m,
            k=problem.k,
            lda=problem.ldb,
            ldb=problem.lda,
            ldc=problem.ldc,
        )


def from_column_major(
    m: int, n: int, k: int, a: Operand, b: Operand, d: Operand, batch: int = 1, **facts: Any
) -> Gemm:
    for name, size in {"m": m, "n": n, "k": k, "the batch": batch}.items():
        if size <= 0:
            refusal = InputError if size else UnsupportedError
            raise refusal(f"{name} is {size}, so there is nothing to compute.")
    # A column-major C = A B is the row-major product of the same memory with A and B swapped.
    a_order = "c" if a.transposed else "r"
    b_order = "c" if b.transposed else "r"
    return Gemm(
        m=n,
        n=m,
        k=k,
        batch=batch,
        layout=f"{b_order}{a_order}r",
        dtype=b.dtype,
        b_dtype=a.dtype,
        out_dtype=d.dtype,
        lda=max(b.ld, n if b.transposed else k),
        ldb=max(a.ld, k if a.transposed else m),
        ldc=max(d.ld, m),
        batch_stride_a=b.batch_stride,
        batch_stride_b=a.batch_stride,
        batch_stride_c=d.batch_stride or None,
        **facts,
    ).checked()


def is_transposed(name: str, letter: str) -> bool:
    """The conjugate transpose of a real matrix is its transpose."""
    if (operation := letter.upper().removeprefix("OP_")) not in ("N", "T", "C"):
        raise InputError(f"{name} is {letter!r}. Write N or T.")
    return operation != "N"


def activation_name(name: str) -> str:
    """The GELU of hipBLASLt and of cuBLASLt is the approximation by tanh."""
    return "fast_gelu" if name == "gelu" else name


def scale_of(a: str | None, b: str | None) -> str | None:
    """The kind of a GEMM's scales, from A's and B's. A missing scalar is a factor of 1."""
    if "rowwise" in (a, b) and a != b:
        raise UnsupportedError("a vector of scales on only one operand is not supported.")
    return a or b


def is_float8(operand: Operand) -> bool:
    return operand.dtype is not None and plain_type(operand.dtype).is_float8


def has_output_scale(a: Operand, b: Operand, d: Operand) -> bool:
    """Whether a problem of these types can multiply its output by a scale as it stores it."""
    return all(map(is_float8, (a, b, d)))


def is_same_storage(c: Operand, d: Operand, m: int, n: int, batch: int) -> bool:
    """Whether the C that beta multiplies lies as the output D does. A problem has one for both."""
    ld = max(d.ld, m)
    if (c.dtype, c.transposed, max(c.ld, m)) != (d.dtype, d.transposed, ld):
        return False
    c_stride = ld * n if c.batch_stride is None else c.batch_stride
    return batch == 1 or c.batch_stride == d.batch_stride or c_stride == (d.batch_stride or ld * n)
