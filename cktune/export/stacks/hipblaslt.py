"""hipBLASLt's override file: the library's revision, then a header and a row for each problem."""

import shlex
from collections.abc import Hashable, Sequence
from pathlib import Path

from cktune.dispatch.ranking import Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.export.stacks.consumer import Consumer, LeftOutError, check_build, current_build
from cktune.model.fusion import library_terms
from cktune.model.records import Record
from cktune.model.types import DataType, Scale
from cktune.ops.gemm.problem import Problem
from cktune.providers.hipblaslt.ids import solution_index
from cktune.workloads.formats.blas import ColumnMajor

_TYPES = {
    "float16": "f16_r",
    "bfloat16": "bf16_r",
    "float32": "f32_r",
    "int8": "i8_r",
    "int32": "i32_r",
    "float8_e4m3fn": "f8_r",
    "float8_e5m2": "bf8_r",
    "float8_e4m3fnuz": "f8_fnuz_r",
    "float8_e5m2fnuz": "bf8_fnuz_r",
}
_COMPUTE_TYPES = {DataType.INT8: "i32_r", DataType.TF32: "xf32_r"}
_SCALES = {Scale.NONE: 0, Scale.TENSOR: 1, Scale.ROW: 2}
_ACTIVATIONS = {"fast_gelu": "gelu", "silu": "swish"}
_FIRST_WITH_OCP = 1200
"""Before version 0.12 the library had only the FNUZ encodings, and gave them the plain names."""


class HipblasLtOverride(Consumer):
    name = "hipBLASLt"

    def __init__(self, ranking: Ranking, records: Sequence[Record]) -> None:
        super().__init__(ranking, records)
        self._build = current_build(ranking, records)

    def head(self) -> list[str]:
        assert self._build  # A file has a row, and so a build.
        return [f"Git Version: {self._build.revision}"]

    def key(self, problem: Problem) -> Hashable:
        """It leaves out the leading dimensions, the scales and the epilogue."""
        types = problem.dtype, problem.b_dtype, problem.out_dtype
        return problem.layout, problem.m, problem.n, problem.k, problem.batch, types

    def rows(self, problem: Problem, entry: RankingEntry, kernel: str) -> list[str]:
        if (index := solution_index(kernel)) is None:
            raise LeftOutError("the file names only hipBLASLt's own solutions")
        check_build(entry, self._build)
        if index == 0:
            raise LeftOutError("hipBLASLt ignores a row whose index is 0")
        cells = self._cells(problem, index, entry.times_us[kernel])
        return [",".join(cells), ",".join(map(str, cells.values()))]

    def usage(self, path: Path) -> str:
        return (
            f"With hipBLASLt {self._build}: "
            f"export HIPBLASLT_TUNING_OVERRIDE_FILE={shlex.quote(str(path.resolve()))}"
        )

    def _cells(self, problem: Problem, index: int, time_us: float) -> dict[str, object]:
        """The 37 columns of hipblaslt-bench. Readers before May 2025 go by their places and their
        number, and later ones by their names and their order."""
        call, (a, b, c) = ColumnMajor.of(problem), problem.matrices
        has_bias, activation = library_terms(problem.epilogue)
        moved_bytes = sum(matrix.payload_bytes for matrix in problem.matrices)
        return {
            "transA": call.trans_a,
            "transB": call.trans_b,
            "grouped_gemm": 0,
            "batch_count": problem.batch,
            "m": call.m,
            "n": call.n,
            "k": call.k,
            "alpha": f"{problem.alpha:g}",
            "lda": call.lda,
            "stride_a": b.batch_step,
            "beta": f"{problem.beta:g}",
            "ldb": call.ldb,
            "stride_b": a.batch_step,
            "ldc": call.ldc,
            "stride_c": c.batch_step,
            "ldd": call.ldc,
            "stride_d": c.batch_step,
            "a_type": self._type(b.dtype),
            "b_type": self._type(a.dtype),
            "c_type": self._type(c.dtype),
            "d_type": self._type(c.dtype),
            "compute_type": _COMPUTE_TYPES.get(problem.dtype, "f32_r"),
            "scaleA": _SCALES[problem.scale],
            "scaleB": _SCALES[problem.scale],
            "scaleC": 0,
            "scaleD": 0,
            "amaxD": 0,
            "activation_type": _ACTIVATIONS.get(activation, activation),
            "bias_vector": int(has_bias),
            "bias_type": self._type(c.dtype),
            "rotating_buffer": 0,
            "hipblaslt-Gflops": f"{problem.flops / time_us / 1e3 if time_us else 0:.6g}",
            "hipblaslt-GB/s": f"{moved_bytes / time_us / 1e3 if time_us else 0:.6g}",
            "us": time_us,
            "solution_index": index,
            "gcnArchName": self.arch.name,
            "CUs": self.ranking.device.compute_units,
        }

    def _type(self, dtype: DataType) -> str:
        name, version = _TYPES[self.type_name(dtype)], self._build.version if self._build else ""
        is_old = version.isdecimal() and int(version) < _FIRST_WITH_OCP
        return name.replace("_fnuz", "") if is_old else name
