"""What several of the analytic estimates work out alike, with only arithmetic and ufuncs."""

from typing import NamedTuple

import numpy as np

from cktune.dispatch.terms import Machine, Numbers, Sizes


def cluster_slots(cluster: Numbers, machine: Machine) -> Numbers:
    """How many blocks run at once, with one on each compute unit.

    A cluster cannot span two groups of about 16 compute units, so large ones leave some idle.
    """
    idle = 0.085 * above(cluster, 2) + 0.025 * (16 - np.floor(16 / cluster) * cluster)
    return np.maximum(np.floor(machine.units * (1 - idle) / cluster), 1) * cluster


class Operand(NamedTuple):
    size_bytes: Numbers
    unaligned: Numbers
    """1 if its lines do not start on multiples of 16 bytes."""
    odd: Numbers
    """1 if they do not even start on multiples of 4."""
    off_sectors: Numbers
    off_cache_lines: Numbers
    """The same for multiples of 32 and of 128."""

    @classmethod
    def of(cls, lines: Numbers, length: Numbers, ld: Numbers, element_bytes: Numbers) -> "Operand":
        pitch = (ld + length * (1 - np.minimum(ld, 1))) * element_bytes
        misses = (np.ceil(pitch / unit) - np.floor(pitch / unit) for unit in (16, 4, 32, 128))
        return cls(lines * length * element_bytes, *misses)


def operands_of(size: Sizes) -> tuple[Operand, Operand, Operand]:
    def of_input(extent: Numbers, k_major: Numbers, ld: Numbers) -> Operand:
        lines = either(k_major, extent, size.k)
        length = either(k_major, size.k, extent)
        return Operand.of(size.batch * lines, length, ld, size.input_bytes)

    return (
        of_input(size.m, size.a_k_major, size.lda),
        of_input(size.n, size.b_k_major, size.ldb),
        Operand.of(size.batch * size.m, size.n, size.ldc, size.output_bytes),
    )


def either(flag: Numbers, if_set: Numbers, if_clear: Numbers) -> Numbers:
    return flag * if_set + (1 - flag) * if_clear


def above(count: Numbers, limit: int) -> Numbers:
    """1 or 0."""
    return np.minimum(np.maximum(count - limit, 0), 1)
