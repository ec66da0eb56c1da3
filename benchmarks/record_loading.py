"""How long 100,000 records take to load and rank.

Usage: python -m benchmarks.record_loading

A record is a line for one problem, here with seven samples of each kernel and of the vendor.
"""

import random
import tempfile
import time
from pathlib import Path

from cktune.files import to_json
from cktune.model.arch import DeviceModel
from cktune.model.records import (
    METHOD,
    VENDOR,
    Environment,
    Measurement,
    Record,
    Stage,
    Status,
    now,
)
from cktune.ops.gemm.problem import Problem
from cktune.tuning.merging import ranking_of
from cktune.wording import counted


def timed(kernel: str) -> Measurement:
    samples = tuple(round(random.uniform(9, 11), 3) for _ in range(7))
    return Measurement(kernel, Status.OK, None, "0" * 16, Stage.FINAL, 100, samples, samples[0])


def seconds_to_rank(problems: int, kernels: int) -> float:
    environment = Environment(DeviceModel("H100", "sm90", 132), "CUDA", "NVRTC", "cuBLAS", "0")
    own = tuple(sorted(map(timed, map(str, range(kernels))), key=Measurement.sort_key))
    record = Record(
        "", 1, Problem(1, 1, 1), environment, now(), own, (timed(VENDOR),), True, METHOD
    )
    document = record.to_json()
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "made-up.jsonl").open("w") as file:
            for m in range(1, problems + 1):
                problem = Problem(m, 4096, 4096).to_json()
                print(to_json(document | {"name": f"m{m}", "problem": problem}, None), file=file)
        start = time.perf_counter()
        assert len(ranking_of(Path(folder)).entries) == problems
        return time.perf_counter() - start


if __name__ == "__main__":
    for problems, kernels in ((100_000, 1), (1000, 100)):
        seconds = seconds_to_rank(problems, kernels)
        print(f"{problems:,} records of {counted(kernels, 'kernel')}: {seconds:.1f} s")
