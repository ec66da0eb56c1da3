"""AITER's table of tuned GEMMs, `bf16_tuned_gemm.csv`, which `aiter.tuned_gemm` reads."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from cktune.dispatch.ranking import Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.errors import InputError
from cktune.export.stacks.consumer import Consumer, LeftOutError, check_build, current_build
from cktune.model.arch import Backend
from cktune.model.fusion import BIAS
from cktune.model.records import Record
from cktune.model.types import DataType, Scale
from cktune.ops.gemm.problem import Problem
from cktune.providers.hipblaslt.ids import solution_index
from cktune.workloads.formats.aiter import Solution

_KEY_COLUMNS = "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle"
_RESULT_COLUMNS = "libtype,solidx,splitK,us,kernelName,err_ratio,tflops,bw"
_INPUTS = DataType.BF16, DataType.FP16, DataType.FP8
_OUTPUTS = DataType.BF16, DataType.FP16, DataType.FP32


class Aiter(Consumer):
    name = "AITER"

    def __init__(self, ranking: Ranking, records: Sequence[Record]) -> None:
        super().__init__(ranking, records)
        if self.arch.backend is not Backend.HIP:
            raise InputError(f"AITER runs on AMD GPUs, and the ranking is for {ranking.device}.")
        self._build = current_build(ranking, records)

    def head(self) -> list[str]:
        return [f"{_KEY_COLUMNS},{_RESULT_COLUMNS}"]

    def key(self, problem: Problem) -> str:
        if problem.dtype not in _INPUTS or problem.out_dtype not in _OUTPUTS:
            raise LeftOutError("AITER's table does not have these types")
        if problem.scale not in (Scale.NONE, Scale.TENSOR):
            raise LeftOutError("AITER's table has only a scale for each whole operand")
        is_linear = problem.unusual.keys() <= {"out_dtype", "scale", "epilogue"}
        if not (is_linear and problem.layout == "rcr" and problem.epilogue in ("", BIAS)):
            raise LeftOutError("AITER's table has only x @ W.T + bias, on contiguous operands")
        cells = (
            self.arch.name,
            self.ranking.device.compute_units,
            problem.m,
            problem.n,
            problem.k,
            problem.epilogue == BIAS,
            f"torch.{self.type_name(problem.dtype)}",
            f"torch.{self.type_name(problem.out_dtype)}",
            problem.scale is Scale.TENSOR,
            False,
        )
        return ",".join(map(str, cells))

    def rows(self, problem: Problem, entry: RankingEntry, kernel: str) -> list[str]:
        if (index := solution_index(kernel)) is not None:
            check_build(entry, self._build)
            solution = Solution("hipblaslt", index)
        elif parsed := Solution.parse(kernel):
            solution = parsed
        else:
            raise LeftOutError("AITER runs only its own kernels, hipBLASLt's and PyTorch's call")
        time_us = entry.times_us[kernel]
        moved_bytes = sum(matrix.payload_bytes for matrix in problem.matrices)
        tflops = problem.flops / time_us / 1e6 if time_us else 0
        bandwidth = moved_bytes / time_us / 1e3 if time_us else 0
        choice = f"{solution.library},{solution.number},{solution.split_k}"
        results = f"{time_us},{solution.name},0.0,{tflops:.2f},{bandwidth:.2f}"
        return [f"{self.key(problem)},{choice},{results}"]

    def usage(self, path: Path) -> str:
        setting = f"export AITER_CONFIG_GEMM_BF16={shlex.quote(str(path.resolve()))}"
        text = f"In place of AITER's own tables: {setting}"
        if self._build is None:
            return text
        return (
            f"{text}\nUse it only with hipBLASLt {self._build}. AITER does not check that, and in "
            "another build an index names another kernel."
        )
