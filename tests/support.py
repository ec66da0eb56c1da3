"""Operands, an independent reference, and ways to run the command line."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from cktune import GpuBuffer, Kernel, KernelKeyBuilder
from cktune.cli.app import main
from cktune.model.arch import architecture
from cktune.runtime.discovery import resolve_arch

ROOT = Path(__file__).parent.parent
RELEASED = ROOT / "tests/released/files"
"""Files that cktune 0.1.0 stored. They never change, so tests also use them as fixtures."""
CPU = resolve_arch("cpu")


def cpu_kernel(dtype="fp32", layout="rcr", tile=(48, 64, 32), split_k=1, arch=CPU):
    return Kernel(
        KernelKeyBuilder().dtype(dtype).layout(layout).tile(*tile).split_k(split_k).build(arch)
    )


def array_for(matrix, values, arch, offset):
    """The values, stored as the problem says, `offset` elements past an aligned address."""
    name = architecture(arch).array_name(matrix.dtype)
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    memory = np.full(offset + matrix.batch * matrix.outer * matrix.ld, junk(dtype), dtype)
    lines = memory[offset:].reshape(matrix.batch, matrix.outer, matrix.ld)[:, :, : matrix.inner]
    view = lines if matrix.row_major else lines.transpose(0, 2, 1)
    view[...] = values
    return view[0] if matrix.batch == 1 else view


def junk(dtype):
    return 99 if dtype.kind in "iu" else np.nan


def operands(problem, seed=0, integers=True, arch=CPU, offset=0):
    """With junk in the padding, and in C unless beta reads it."""
    generator = np.random.default_rng(seed)

    def values(shape):
        return generator.integers(-3, 4, shape) if integers else generator.uniform(-1, 1, shape)

    a, b, c = (array_for(matrix, values(matrix.shape), arch, offset) for matrix in problem.matrices)
    if not problem.beta:
        c[...] = junk(c.dtype)
    return a, b, c


def scales_for(problem, seed=0):
    """Powers of two, which keep a product exact."""
    generator = np.random.default_rng(seed)
    return [generator.choice(np.float32([0.5, 1, -2]), scale.shape) for scale in problem.scales]


def product(problem, a, b, c, scales=()):
    """In float64, before any rounding."""
    old = problem.beta * c.astype(np.float64) if problem.beta else 0
    factor = problem.alpha * math.prod(scales)
    return (factor * (a.astype(np.float64) @ b.astype(np.float64))).reshape(c.shape) + old


def assert_computes(run, problem, seed=0, **storage):
    a, b, c = operands(problem, seed, **storage)
    scales = scales_for(problem, seed)
    expected = product(problem, a, b, c, scales).astype(c.dtype)
    run(a, b, c, problem, **({"scales": scales} if scales else {}))
    np.testing.assert_array_equal(c.astype(np.float64), expected.astype(np.float64))


def run_on_copies(kernel):
    """Each buffer is exactly its operand's size, so that a memory checker sees any overrun."""

    def run(a, b, c, problem, scales=None):
        spans = [
            np.lib.stride_tricks.as_strided(
                array.view(f"u{array.itemsize}"),
                (matrix.span_bytes // array.itemsize,),
                (array.itemsize,),
            )
            for array, matrix in zip((a, b, c), problem.matrices, strict=True)
        ]
        buffers = [GpuBuffer.from_host(span) for span in spans]
        kernel.run(*buffers, problem, scales=scales and list(map(GpuBuffer.from_host, scales)))
        buffers[2].copy_to_host(spans[2])

    return run


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


def cli(capsys, *arguments):
    """Runs a command in this process. Any traceback fails the test."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return Outcome(stop.code, *capsys.readouterr())
    raise AssertionError("the command did not exit")


def python(*arguments, **environment):
    """Runs Python in a new process, on this checkout."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
    )
    return Outcome(done.returncode, done.stdout, done.stderr)
