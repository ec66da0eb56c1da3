"""The time and memory that `cktune import --json` takes for long logs, and for refusals.

Usage: python -m benchmarks.log_import [CASE...]

Each log draws from 2,000 shapes, and every line has a timestamp and a rank of its own. One line
in ten is the program's own output.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from cktune.workloads.readings import MOST_DISTINCT

_LOGS = {
    "hipblaslt": (
        "hipblaslt-bench --api_method c -m {n} -n {m} -k 4096 --lda 4096 --ldb 4096 --ldc {n} "
        "--ldd {n} --stride_a 0 --stride_b 0 --stride_c 0 --stride_d 0 --alpha 1.000000 "
        "--beta 0.000000 --transA T --transB N --batch_count 1 --scaleA 0 --scaleB 0 "
        "--a_type bf16_r --b_type bf16_r --c_type bf16_r --d_type bf16_r --scale_type f32_r "
        "--bias_type f32_r --compute_type f32_r --algo_method index --activation_type none"
    ),
    "cublaslt": (
        "[cublasLt][77][Trace][cublasLtMatmul] A={any:#X} Adesc=[type=R_16BF rows=4096 cols={n} "
        "ld=4096] B={any:#X} Bdesc=[type=R_16BF rows=4096 cols={m} ld=4096] C={any:#X} "
        "Cdesc=[type=R_16BF rows={n} cols={m} ld={n}] D={any:#X} Ddesc=[type=R_16BF rows={n} "
        "cols={m} ld={n}] computeDesc=[computeType=COMPUTE_32F scaleType=R_32F transa=OP_T] "
        "algo=[algoId=6 tile=MATMUL_TILE_64x64] workSpace={any:#X} beta=0 stream={any:#X}"
    ),
    "miopen": (
        "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 -n {m} -c 64 -H 56 "
        "-W 56 -k {n} -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 -m conv -g 1 -F 1 -t 1"
    ),
    "profile": (
        "- {{ function: matmul, M: {n}, N: {m}, K: 4096, lda: 4096, ldb: 4096, ldc: {n}, "
        "alpha: 1.000000, beta: 0.000000, transA: T, transB: N, batch_count: 1, a_type: bf16_r, "
        "b_type: bf16_r, d_type: bf16_r, compute_type: c_f32_r, call_count: {any} }}"
    ),
    "tunableop": "GemmTunableOp_BFloat16_TN,tn_{n}_{m}_4096_ld_4096_4096_{n}",
}


def log(name: str, length: int, shapes: int = 2000) -> Iterator[str]:
    draw = random.Random(0).randrange
    for place in range(length):
        n, m = divmod(draw(shapes), 100)
        call = _LOGS[name].format(m=m + 1, n=128 * (n + 1), any=draw(1, 2**40))
        line = call if place % 10 else f"step {place}: the loss is {draw(10**6) / 1e5}"
        yield f"[2031-02-03 04:05:{place / 1e5:09.6f}][rank{place % 8}] {line}\n"


def table(length: int) -> Iterator[str]:
    yield "M,N,K,dtype\n"
    yield from (f"{place % 2000 + 1},4096,4096,bf16\n" for place in range(length - 1))


def measure(label: str, lines: Iterator[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "model.log")).open("w") as file:
            file.writelines(lines)
        measure_file(label, path)


def measure_file(label: str, path: Path) -> None:
    command = [sys.executable, "-m", "cktune", "import", str(path), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as child:
        said = child.stderr.read().strip() if child.stderr else ""
        usage = os.wait4(child.pid, 0)[2]
    seconds, busy = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    figures = f"{seconds:5.1f} s ({busy:4.1f} s of CPU) {usage.ru_maxrss * 1024 / 1e6:4.0f} MB"
    print(f"{label:<22}{figures}  {said.replace(str(path), path.name)}", flush=True)


if __name__ == "__main__":
    cases = {
        **{f"hipblaslt-{n}": log("hipblaslt", n) for n in (250_000, 500_000, 2_000_000)},
        **{name: log(name, 1_000_000) for name in _LOGS},
        "table": table(1_000_000),
        "most-problems": log("hipblaslt", 1_000_000, MOST_DISTINCT),
        "too-many-problems": log("hipblaslt", 1_000_000, 10**6),
        "too-long-a-line": ("x" * 10**6 for _ in range(200)),
    }
    for name in sys.argv[1:] or cases:
        measure(name, cases[name])
