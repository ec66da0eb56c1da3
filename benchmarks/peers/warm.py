"""Fills DeepGEMM's and Humming's caches from many processes, since each compiles one at a time.

Usage: python -m benchmarks.peers.warm llm_fp8_block llm_int4 moe

Run it before `cktune tune --set benchmarks/peers/NAME.toml` or benchmarks.expert_products.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import typer

from cktune import Problem
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType, Scale
from cktune.ops.moe.problem import MoeProblem
from cktune.workloads.reader import read_workloads


def run_once(problem: AnyProblem) -> None:
    import torch

    from cktune.runtime.torch_memory import matrix_form

    def zeros(name: str) -> Any:
        matrix = problem.operand(name).tensor
        stored = torch.zeros(matrix.span_bytes, dtype=torch.uint8, device="cuda")
        form = matrix_form(matrix, matrix.batch)
        return stored.view(getattr(torch, matrix.dtype.array_name)).as_strided(*form)

    if isinstance(problem, MoeProblem) and problem.b_dtype is DataType.BF16:
        from benchmarks.expert_products import deepgemms, random, routings

        experts, hidden, intermediate = problem.experts, problem.hidden, problem.intermediate
        weights = random(experts, 2 * intermediate, hidden), random(experts, hidden, intermediate)
        for launch in deepgemms(problem, weights, routings(problem)):
            launch()
    elif isinstance(problem, Problem) and problem.scale is Scale.BLOCK:
        from benchmarks.peers.deepgemm_kernels import deepgemm

        deepgemm(*map(zeros, ("a", "b", "c", "scale_a", "scale_b")))
    elif isinstance(problem, Problem) and problem.b_dtype is DataType.INT4:
        from benchmarks.peers.humming_kernels import humming, transformed

        humming(zeros("a"), c=zeros("c"), **transformed(zeros("b"), zeros("scale_b")))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def main(workloads: list[str], processes: int = min(14, os.cpu_count() or 1)) -> None:
    began, failures = time.monotonic(), 0
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        names = {pool.submit(run_once, x.problem): x.name for x in read_workloads(workloads)}
        for future in as_completed(names):
            if error := future.exception():
                failures += 1
                print(f"{names[future]}: {type(error).__name__}: {error}", flush=True)
    print(f"{len(names) - failures} of {len(names)} ran, in {time.monotonic() - began:.0f} s")
    raise typer.Exit(int(failures > 0))


if __name__ == "__main__":
    typer.run(main)
