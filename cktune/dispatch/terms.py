"""What the analytic model knows of a machine, a problem and a kernel, as plain numbers."""

import re
from typing import Any, NamedTuple, Self

from cktune.errors import InputError
from cktune.kernels.families import space_of
from cktune.kernels.family import CostTraits
from cktune.kernels.key import DependentLaunch, KernelKey
from cktune.model.arch import Backend, architecture
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType

Numbers = Any
"""A number, an array with one for each kernel, or a C++ expression."""

_FMA_LANES = 256  # Of a GPU's compute unit, where no matrix rate is known.
_PLAUSIBLE_TILE = 128, 128, 32
_ALIGNED_LD = 64


class Machine(NamedTuple):
    units: Numbers
    unit_flops_per_us: Numbers
    bytes_per_us: Numbers

    @classmethod
    def of(cls, arch_name: str, dtype: DataType, units: int | None = None) -> Self:
        arch = architecture(arch_name)
        fallback = arch.vector_bytes if arch.backend is Backend.CPU else _FMA_LANES
        if arch.instructions.get(dtype):
            fallback *= 2
        per_clock, typical = arch.flops_per_clock.get(dtype, fallback), arch.typical
        count = units or typical.compute_units
        share = count / typical.compute_units if arch.backend is Backend.CPU else 1
        return cls(count, per_clock * typical.clock_mhz, typical.gb_per_s * 1e3 * share)


class Sizes(NamedTuple):
    m: Numbers
    n: Numbers
    k: Numbers
    batch: Numbers
    input_bytes: Numbers
    output_bytes: Numbers
    a_k_major: Numbers = 1
    b_k_major: Numbers = 1
    lda: Numbers = _ALIGNED_LD
    """Zero for tight storage, where it follows from the sizes. So too for `ldb` and `ldc`."""
    ldb: Numbers = _ALIGNED_LD
    ldc: Numbers = _ALIGNED_LD
    four_bit: Numbers = 0
    """1 where B is 4-bit weights."""

    @classmethod
    def of(cls, problem: AnyProblem) -> Self:
        dtype, b_dtype, out_dtype, *_ = problem.variant
        numbers = [*problem.tiled_product, dtype.size, out_dtype.size]
        if matrices := problem.product_matrices:
            a, b, _ = matrices
            numbers += [a.row_major, not b.row_major]
            numbers += [0 if matrix.ld == matrix.inner else matrix.ld for matrix in matrices]
        return cls(*map(float, numbers))._replace(four_bit=float(b_dtype.is_four_bit))


class Traits(NamedTuple):
    """A kernel, as the analytic model sees it. `CostTraits` describes most of the fields.

    New fields go last, since stored heuristics hold them by position.
    """

    tile_m: Numbers
    tile_n: Numbers
    tile_k: Numbers
    split_k: Numbers = 1
    cluster_m: Numbers = 1
    cluster_n: Numbers = 1
    overlap: Numbers = 0
    """1 for a kernel whose start overlaps its predecessor's end."""
    peak_fraction: Numbers = CostTraits().peak_fraction
    cluster: Numbers = 1
    resident: Numbers = 1
    stages: Numbers = CostTraits().stages
    stream_k: Numbers = 0
    waves_m: Numbers = 1
    waves_n: Numbers = 1
    waves_k: Numbers = 1
    packs: Numbers = 0
    unaligned_cost: Numbers = 0
    multistage: Numbers = 0
    most_resident: Numbers = 1
    split_blocks: Numbers = 1
    transposes_a: Numbers = 0
    transposes_b: Numbers = 0
    unstaged: Numbers = 0
    instruction_width: Numbers = 0
    swapped: Numbers = 0
    halo: Numbers = 0

    @classmethod
    def of_key(cls, key: KernelKey) -> Self:
        algorithm, fields, space = key.algorithm, key.fields, space_of(key)
        if min(algorithm.tile) < 1:
            return cls(*_PLAUSIBLE_TILE)
        overlap = int(fields["dependent_launch"] is not DependentLaunch.OFF)
        cluster_m, cluster_n, _ = fields["cluster"]
        traits = cls(*algorithm.tile, key.signature.split_k, cluster_m, cluster_n, overlap)
        traits = traits._replace(stream_k=int(fields["stream_k"]))
        if space.violation(key):
            return traits
        waves_m, waves_n, waves_k = algorithm.wave
        traits = traits._replace(waves_m=waves_m, waves_n=waves_n, waves_k=waves_k)
        return traits._replace(**space.family.cost_traits(key)._asdict())

    @classmethod
    def of_name(cls, name: str, arch: str) -> Self:
        """In a name that is no id, the first MxNxK is taken for the tile."""
        try:
            return cls.of_key(KernelKey.parse(name, arch))
        except InputError:
            sides = re.search(r"(MT)?([1-9]\d{0,4})x([1-9]\d{0,4})x([1-9]\d{0,4})", name)
        m, n, k = map(int, sides.groups()[1:]) if sides else _PLAUSIBLE_TILE
        split = re.search(r"(?:splitk|GSU)([1-9]\d{0,3})", name)
        column_major = sides and sides[1]  # Tensile's macro tile has N first.
        return cls(*((n, m) if column_major else (m, n)), k, int(split[1]) if split else 1)
