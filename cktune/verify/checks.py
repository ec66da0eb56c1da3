"""Calling the kernels of native/verify/checks.hip."""

import numpy as np

from cktune.errors import InputError
from cktune.model.arch import Backend, architecture
from cktune.model.plan import Argument, Launch, Pointer, ceil_div, float32, int64
from cktune.model.problem import Problem
from cktune.model.source import Source
from cktune.model.types import DataType
from cktune.runtime import cache
from cktune.runtime.buffers import GpuBuffer
from cktune.runtime.device import Device

_GPU_THREADS = 128


def checks_source(problem: Problem, arch: str) -> Source:
    types = {matrix.name: matrix.dtype for matrix in problem.operands}
    if problem.out_dtype.size == 1 or DataType.INT32 in (problem.dtype, problem.b_dtype):
        raise InputError("The reference takes no int32 inputs, and gives no 8-bit outputs.")
    return Source.assemble("verify/checks.hip", arch, types)


class Checks:
    """The checking kernels for one problem's types, on one stream."""

    def __init__(self, device: Device, problem: Problem, stream: int, offset: int = 0) -> None:
        """`offset` misaligns the test operands by so many elements."""
        self.device, self.problem, self.stream, self.offset = device, problem, stream, offset
        self._code = cache.compiled(checks_source(problem, device.target))
        self._tally = GpuBuffer(16, device)

    def run(self, entry: str, work: int, addresses: list[int], *scalars: float) -> None:
        """The addresses come first. Then an int is passed as 64 bits, and a float as 32."""
        arguments: list[Argument] = [Pointer(slot) for slot in range(len(addresses))]
        arguments += [float32(v) if isinstance(v, float) else int64(v) for v in scalars]
        threads = 1 if architecture(self.device.model.arch).backend is Backend.CPU else _GPU_THREADS
        blocks = min(ceil_div(work, threads), 16 * self.device.model.compute_units)
        launch = Launch(entry, max(blocks, 1), threads, tuple(arguments))
        self.device.bind(self._code, launch)(addresses, self.stream)

    def tally(self, entry: str, work: int, addresses: list[int], *scalars: float) -> list[int]:
        """Runs a kernel whose last address is a pair of counters, and returns them."""
        self.device.fill(self._tally.address, 0, self._tally.nbytes, self.stream)
        self.run(entry, work, [*addresses, self._tally.address], *scalars)
        return list(map(int, self._tally.copy_to_host(np.empty(2, np.uint64), self.stream)))

    def checksum(self, buffer: GpuBuffer) -> int:
        words = buffer.nbytes // 8
        return self.tally("checksum", words, [buffer.address], words)[0]

    def touched(self, address: int, length: int, lines: int = 1, pitch: int = 0) -> int:
        """How many bytes have lost their poison."""
        if length * lines == 0:
            return 0
        return self.tally("count_touched", length * lines, [address], lines, length, pitch)[0]
