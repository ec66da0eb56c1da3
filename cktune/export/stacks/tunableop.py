"""The results file of PyTorch's TunableOp: its validators, then `op,params,solution,ms` rows."""

import re
from collections.abc import Sequence
from pathlib import Path

from cktune.dispatch.ranking import Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.errors import InputError
from cktune.export.stacks.consumer import Consumer, LeftOutError, check_build
from cktune.model.fusion import BIAS, library_epilogue
from cktune.model.records import VENDOR, Record
from cktune.model.types import DataType, Scale
from cktune.ops.gemm.problem import Problem
from cktune.providers.cublaslt.algorithm import Algorithm
from cktune.providers.hipblaslt.ids import solution_index
from cktune.workloads.formats import tunableop_results
from cktune.workloads.formats.blas import ColumnMajor

_TYPES = {
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float8_e4m3fn": "Float8_e4m3fn",
    "float8_e5m2": "Float8_e5m2",
    "float8_e4m3fnuz": "Float8_e4m3fnuz",
    "float8_e5m2fnuz": "Float8_e5m2fnuz",
}
_BIAS_EPILOGUES = {library_epilogue(True, name) for name in ("none", "relu", "fast_gelu")}
_FIRST_RELEASE = 2, 7
"""The first that spells problems and solutions as they are written here."""
_FIRST_WITH_CUBLASLT = 2, 14
_CUBLASLT_WORKSPACE_BYTES = 1 << 20
"""The least that PyTorch gives it by default. Split-K keeps its partial sums there."""


class TunableOp(Consumer):
    name = "TunableOp"

    def __init__(self, ranking: Ranking, records: Sequence[Record]) -> None:
        super().__init__(ranking, records)
        every = (tunableop_results.validators_in(record.versions) for record in records)
        self._validators = next(filter(None, every), {})
        if not self._validators:
            raise InputError(
                "PyTorch ignores a TunableOp file that lacks its version lines, and the ranking's "
                "records have none. Tune with the PyTorch that will read the file installed, and "
                "`torch` among the providers. If the records are elsewhere, pass --records."
            )
        self._release = tuple(map(int, re.findall(r"\d+", self._validators["PT_VERSION"])[:2]))
        self._last_records = {record.problem: record for record in reversed(records)}

    def head(self) -> list[str]:
        return [f"Validator,{name},{value}" for name, value in self._validators.items()]

    def key(self, problem: Problem) -> str:
        """The operation and its parameters. They say nothing of alpha, beta or an activation."""
        call = ColumnMajor.of(problem)
        transposes = f"{call.trans_a}{call.trans_b}"
        sizes = f"{transposes.lower()}_{call.m}_{call.n}_{call.k}"
        strides = f"_ld_{call.lda}_{call.ldb}_{call.ldc}"
        types = [self._type(dtype) for dtype in (problem.dtype, problem.b_dtype, problem.out_dtype)]
        is_one_product = problem.batch == 1 and problem.beta == 0

        if problem.dtype.is_float8:
            has_scales = problem.scale in (Scale.TENSOR, Scale.ROW)
            is_plain = is_one_product and problem.alpha == 1 and problem.epilogue in ("", BIAS)
            if not (has_scales and is_plain and problem.layout == "rcr"):
                raise LeftOutError("it is not a call that torch._scaled_mm makes")
            if problem.has_output_scale:
                raise LeftOutError("TunableOp's key does not say that C has a scale")
            bias = types[2].replace("float", "Float") if problem.epilogue else "None"
            scales = f"_rw_{int(problem.scale is Scale.ROW)}_bias_{bias}"
            return f"ScaledGemmTunableOp_{'_'.join(types)}_{transposes},{sizes}{strides}{scales}"
        if not problem.dtype.stored is problem.b_dtype.stored is problem.out_dtype:
            raise LeftOutError("TunableOp does not tune these types")
        if not problem.epilogue:
            operation = "Gemm" if problem.batch == 1 else "GemmStridedBatched"
        elif problem.epilogue in _BIAS_EPILOGUES and is_one_product:
            operation = "GemmAndBias"
        else:
            raise LeftOutError("PyTorch does not fuse this epilogue")
        batch = f"_B_{problem.batch}" if problem.batch > 1 else ""
        return f"{operation}TunableOp_{types[0]}_{transposes},{sizes}{batch}{strides}"

    def rows(self, problem: Problem, entry: RankingEntry, kernel: str) -> list[str]:
        if imported := self._imported_rows(entry, kernel):
            return imported
        if self._release < _FIRST_RELEASE:
            raise LeftOutError("rows are written only for PyTorch 2.7 or later")
        milliseconds = entry.times_us[kernel] / 1000
        return [f"{self.key(problem)},{self._solution(problem, entry, kernel)},{milliseconds:.6g}"]

    def usage(self, path: Path) -> str:
        return (
            f"In PyTorch {self._validators['PT_VERSION']}, before the first GEMM: "
            "from torch.cuda import tunable; tunable.enable(); tunable.tuning_enable(False); "
            f"assert tunable.read_file({str(path.resolve())!r})"
        )

    def _imported_rows(self, entry: RankingEntry, kernel: str) -> list[str]:
        """Rows that this same PyTorch wrote. Several of its calls can be one problem."""
        record = self._last_records.get(entry.problem)
        if record is None or record.method != entry.method:
            return []
        if tunableop_results.validators_in(record.versions) != self._validators:
            return []
        measurements = [*record.measurements, *record.vendor]
        if not any(m.imported_rows for m in measurements if m.kernel == kernel):
            return []
        by_call: dict[str, str] = {}
        for measurement in sorted(measurements, key=lambda m: (m.kernel != kernel, m.sort_key())):
            for row in measurement.imported_rows:
                by_call.setdefault(row.rsplit(",", 2)[0], row)
        return list(by_call.values())

    def _solution(self, problem: Problem, entry: RankingEntry, kernel: str) -> str:
        if kernel == VENDOR:
            return tunableop_results.DEFAULT
        if (index := solution_index(kernel)) is not None:
            check_build(entry, tunableop_results.hipblaslt_build(self._validators))
            if problem.dtype is not problem.b_dtype:  # It lists them with A's and B's exchanged.
                raise LeftOutError("TunableOp has no hipBLASLt solutions for mixed 8-bit types")
            return f"Gemm_Hipblaslt_{index}"
        if algorithm := Algorithm.parse(kernel):
            if self._release < _FIRST_WITH_CUBLASLT:
                raise LeftOutError("TunableOp runs cuBLASLt's algorithms only from PyTorch 2.14")
            partial_sums = 4 * algorithm.splitk * problem.batch * problem.m * problem.n
            if algorithm.splitk > 1 and partial_sums > _CUBLASLT_WORKSPACE_BYTES:
                raise LeftOutError("its split of K may need more workspace than PyTorch gives")
            return tunableop_results.CUBLASLT_SOLUTION.format(**algorithm._asdict())
        raise LeftOutError("TunableOp runs only the vendor library's kernels")

    def _type(self, dtype: DataType) -> str:
        if dtype is DataType.TF32:
            return "tf32"
        if (name := _TYPES.get(self.type_name(dtype))) is None:
            raise LeftOutError("TunableOp does not tune these types")
        return name
