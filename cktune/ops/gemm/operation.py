"""The GEMM operation."""

from collections.abc import Iterable, Mapping
from typing import Any

from cktune.errors import InputError
from cktune.model.cells import Fields, UnsupportedError
from cktune.model.operation import Operation
from cktune.model.plan import round_up
from cktune.model.problem_base import Variant
from cktune.model.reading import Reading
from cktune.model.reference import ReferencePlan
from cktune.model.types import COMPUTE_TYPES, GEMM_LAYOUTS, Broadcast, DataType, Scale, ScaleOrder
from cktune.model.weights import SMALLEST_GROUP, WHOLE_ROW
from cktune.ops.gemm.problem import Problem, gemm_of
from cktune.ops.gemm.reading import Gemm
from cktune.ops.gemm.reference import GemmReference

_SIDE = 256  # A multiple of nearly every tile, so that a kernel declines only what is disturbed.
_DEEP_K = 16384
_STORAGE = {"r": "row-major", "c": "column-major"}
_SCALES = {"none": None, "row": "rowwise", "blockwise": "block"}
_SCALES |= {name: name for name in ("tensor", "rowwise", "block", "unspecified")}


class GemmOperation(Operation[Problem]):
    problem_type = Problem
    noun = "a GEMM"
    dtypes = COMPUTE_TYPES
    layouts = GEMM_LAYOUTS
    required_columns = "k", "m", "n"
    columns = *Gemm._fields, "broadcast"

    def reference(self, problem: Problem) -> ReferencePlan:
        return GemmReference(problem)

    def example(self, variant: Variant) -> Problem:
        return gemm_of(variant, _SIDE, _SIDE, _SIDE)

    def edge_cases(self, problem: Problem) -> Iterable[tuple[str, Problem]]:
        def changed(**changes: Any) -> Problem:
            kept = {
                name: value for name, value in vars(problem).items() if not name.startswith("ld")
            }
            if problem.group_size == problem.k:
                kept["group_size"] = WHOLE_ROW
            return Problem(**kept | changes)

        m, n, k = problem.m, problem.n, problem.k
        for name, size in (("m", m), ("n", n), ("k", k)):
            yield f"ragged {name}", changed(**{name: size + 3})
            yield f"ragged {name}, aligned", changed(**{name: size + 16})
            yield f"{name} of 1", changed(**{name: 1})
        yield "ragged all", changed(m=m // 2 + 2, n=n // 4 + 6, k=7)
        for name, excess in (("padded", 16), ("padded, odd", 1)):
            lds = {f"ld{matrix.name.lower()}": matrix.inner + excess for matrix in problem.matrices}
            if problem.weight_format:
                lds["ldb"] = k + SMALLEST_GROUP
            yield name, changed(**lds)
        yield "scaled", changed(alpha=2, beta=-1)
        yield "batched", changed(batch=3)
        yield "broadcast", changed(batch=3, broadcast="b")
        yield "scaled by row", changed(m=m + 3, n=n + 16, scale="row")
        yield "deep", changed(k=round_up(_DEEP_K, k))
        for order in ScaleOrder:
            ragged = {"m": m + 3, "n": n + 16, "k": k + 16}
            yield f"block scales, {order}", changed(**ragged, scale=Scale.BLOCK, scale_order=order)
        yield "block scales, m of 1", changed(m=1, scale=Scale.BLOCK)
        yield "block scales, batched", changed(batch=3, scale=Scale.BLOCK)
        if problem.weight_format:
            ragged = {"m": m + 3, "n": n + 6}
            for group in (32, 64, 128, WHOLE_ROW):
                deeper = round_up(k, 128) + max(group, SMALLEST_GROUP)
                name = "whole rows" if group == WHOLE_ROW else f"groups of {group}"
                yield name, changed(**ragged, k=deeper, group_size=group, zero_point=False)
                with_zeros = changed(**ragged, k=deeper, group_size=group, zero_point=True)
                yield f"{name}, zero points", with_zeros
            yield "one group", changed(k=SMALLEST_GROUP, group_size=SMALLEST_GROUP)

    def read(self, row: Fields, layout: str) -> Mapping[str, Reading]:
        return {"": read_gemm(row, layout).with_output()}

    def describe(self, variant: Variant) -> str:
        return "GEMM"

    def describe_operands(self, variant: Variant) -> Mapping[str, tuple[DataType, str]]:
        types = variant.dtype, variant.b_dtype, variant.out_dtype
        operands = zip("ABC", types, variant.layout, strict=True)
        return {name: (dtype, _STORAGE[order]) for name, dtype, order in operands}


def read_gemm(row: Fields, layout: str) -> Gemm:
    if (scale := row.word("scale", "none")) not in _SCALES:
        if "block" in scale:
            raise UnsupportedError(f"the only block scales are 1x128 with 128x128, not {scale}.")
        raise InputError(f"scale is {scale!r}. Choose from: {', '.join(_SCALES)}.")
    if (compute := row.word("compute", "fp32")) not in ("fp32", "tf32"):
        raise InputError(f"compute is {compute!r}. Choose from: fp32, tf32.")
    strides = [name for name in Gemm._fields if name.startswith(("ld", "batch_stride", "split"))]
    numbers: dict[str, Any] = {name: row.optional(name) for name in strides}
    if (shared := Broadcast(row.word("broadcast", "none"))) is not Broadcast.NONE:
        numbers[f"batch_stride_{shared}"] = 0
    gemm = Gemm(
        m=row.whole("m"),
        n=row.whole("n"),
        k=row.whole("k"),
        batch=row.whole("batch", 1),
        dtype=row.type("dtype"),
        b_dtype=row.type("b_dtype"),
        out_dtype=row.type("out_dtype"),
        layout=row.get("layout", layout),
        alpha=row.real("alpha", 1.0),
        beta=row.real("beta", 0.0),
        bias=row.switch("bias"),
        activation=row.word("activation", "none"),
        scale=_SCALES[scale],
        scale_order=row.get("scale_order"),
        group_size=row.optional("group_size"),
        zero_point=row.switch("zero_point") or None,
        compute="tf32" if compute == "tf32" else None,
        b_preshuffled=row.switch("b_preshuffled") or None,
        epilogue=row.text("epilogue"),
        ignored=row.get("ignored"),
        **numbers,
    )
    return gemm.checked()


OPERATION = GemmOperation()
