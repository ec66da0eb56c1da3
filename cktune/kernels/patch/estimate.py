"""The time of a patch kernel. The constants are from a fit to an H100's and an H200's times."""

import math

from cktune.kernels.patch.geometry import SIDE, Geometry
from cktune.model.arch import Backend
from cktune.model.plan import ceil_div

# What a byte costs, in bytes of shared memory's bandwidth.
_FRAGMENT_COST = 0.57
_VECTOR_IN_COST, _ELEMENT_IN_COST = 4.0, 13.0
_VECTOR_OUT_COST, _RUN_OUT_COST, _ELEMENT_OUT_COST = 4.2, 15.5, 40.0
_SHARED_BYTES_PER_CLOCK = 128
_FMA_FLOPS = 256  # In a clock of a compute unit, where no matrix rate is known.

_BATCH = 4  # How many loads a thread has in flight, where they are not asynchronous.
_WAIT_US, _PREFETCHED_WAIT_US, _BATCH_US = 0.5, 0.15, 0.47
_BUSY_WAVES = 9
_START_US, _SECOND_PASS_US = 1.9, 0.6
_SPREAD_US, _KEEP_US = 0.003, 0.00085  # For a wave, to place one weight or to store one sum.
_LOADS_PER_US = 6000  # Of the block that adds the parts.


def microseconds(geometry: Geometry, unit_flops_per_us: float, bytes_per_us: float) -> float:
    """Shared memory and the matrix units work beside global memory."""
    sharing = _sharing(geometry)
    patch = _patch_us(geometry, unit_flops_per_us)
    busy = min(1, sharing * geometry.waves / _BUSY_WAVES) ** 0.5
    turns = ceil_div(geometry.patches, geometry.workers)
    # Memory latency is hidden by double buffering, or by other resident blocks.
    compute = turns * math.hypot(sharing * patch / busy, patch + _waiting_us(geometry))
    memory = 1.18 * geometry.problem.touched_bytes * _sector_waste(geometry) / bytes_per_us
    return _START_US + math.cbrt(compute**3 + memory**3) + _ends_us(geometry, bytes_per_us)


def cost_terms(geometry: Geometry) -> list[float]:
    arch, problem = geometry.arch, geometry.problem
    unit_flops_per_us = arch.flops_per_clock.get(problem.dtype, _FMA_FLOPS) * arch.typical.clock_mhz
    bytes_per_us = 1e3 * arch.typical.gb_per_s
    patch_us = _patch_us(geometry, unit_flops_per_us)
    ratios = (
        geometry.sets * geometry.workers / arch.typical.compute_units,
        ceil_div(geometry.patches, geometry.workers),
        patch_us,
        _waiting_us(geometry) / patch_us,
        _sector_waste(geometry),
        _flops(geometry) * geometry.patches * geometry.sets / problem.flops,
        _results(geometry) / _threads(geometry),
        geometry.patch_bytes / (16 * _threads(geometry)),
        geometry.merged,
        geometry.bundles,
        geometry.phases,
    )
    whole_us = microseconds(geometry, unit_flops_per_us, bytes_per_us)
    shares = _ends_us(geometry, bytes_per_us) / whole_us, geometry.vectors_in, geometry.vectors_out
    return [*map(math.log, ratios), *map(float, shares)]


def _sharing(geometry: Geometry) -> int:
    """How many blocks a compute unit has."""
    return ceil_div(geometry.sets * geometry.workers, geometry.arch.typical.compute_units)


def _ends_us(geometry: Geometry, bytes_per_us: float) -> float:
    waves = _sharing(geometry) * geometry.waves
    if geometry.gradient:
        return _adding_us(geometry, waves, bytes_per_us)
    return _spreading_us(geometry, waves)


def _stores_runs(geometry: Geometry) -> bool:
    """With channels first, whether results lie in shared memory in whole vectors."""
    whole = geometry.merged * geometry.outs % geometry.vector == 0
    return whole and not geometry.problem.channels_last


def _results(geometry: Geometry) -> int:
    """Of one patch."""
    lines = geometry.high.lines * geometry.wide.lines
    return lines * geometry.phases * geometry.bundles * geometry.merged * geometry.outs


def _threads(geometry: Geometry) -> int:
    return geometry.waves * geometry.arch.wave_size


def _fragment_bytes(geometry: Geometry) -> int:
    """AMD reads a weight gradient's fragments an element at a time, which costs four times more."""
    by_elements = geometry.gradient and geometry.arch.backend is not Backend.CUDA
    size = SIDE * geometry.key.algorithm.warp.k * geometry.problem.dtype.size
    return 4 * size if by_elements else size


def _flops(geometry: Geometry) -> int:
    """Of one patch."""
    return geometry.work.products * 2 * SIDE * SIDE * geometry.key.algorithm.warp.k


def _patch_us(geometry: Geometry, unit_flops_per_us: float) -> float:
    """How long one patch keeps a compute unit busy."""
    arch, work, size = geometry.arch, geometry.work, geometry.problem.dtype.size
    out_cost = _RUN_OUT_COST if _stores_runs(geometry) else _ELEMENT_OUT_COST
    shared = (
        _FRAGMENT_COST * work.reads * _fragment_bytes(geometry)
        + geometry.patch_bytes * (_VECTOR_IN_COST if geometry.vectors_in else _ELEMENT_IN_COST)
        + _results(geometry) * size * (_VECTOR_OUT_COST if geometry.vectors_out else out_cost)
    )
    peak_fraction = 0.7 if arch.name in ("sm90", "sm100") else 0.85
    multiply = _flops(geometry) / (peak_fraction * unit_flops_per_us)
    return math.hypot(shared / (_SHARED_BYTES_PER_CLOCK * arch.typical.clock_mhz), multiply)


def _waiting_us(geometry: Geometry) -> float:
    """For one patch's loads."""
    each_batch, batches = _BATCH * _threads(geometry), 0
    if not geometry.vectors_in:
        batches += ceil_div(geometry.patch_bytes, 16 * each_batch)
    if geometry.gradient and not geometry.vectors_out:
        run = geometry.vector if _stores_runs(geometry) else 1
        batches += ceil_div(_results(geometry), run * each_batch)
    is_prefetched = geometry.key.algorithm.stages != 1 and not batches
    return _PREFETCHED_WAIT_US if is_prefetched else _WAIT_US + batches * _BATCH_US


def _sector_waste(geometry: Geometry) -> float:
    """Short runs of the input use only part of what memory sends."""
    problem, wide = geometry.problem, geometry.wide
    if (geometry.sets if problem.channels_last else wide.patches) == 1:
        return 1.0
    channels = geometry.bundles * geometry.merged * geometry.ins
    run = channels if problem.channels_last else wide.lines * wide.step
    return math.pow(max(1.0, 48 / (run * problem.dtype.size)), 0.8)


def _spreading_us(geometry: Geometry, waves: int) -> float:
    """Each block first places its filters in shared memory, an element at a time."""
    problem = geometry.problem
    groups = geometry.bundles * geometry.merged
    each = groups * problem.c * problem.k * math.prod(problem.filter) / _threads(geometry)
    batch = min(16, max(4, 32 // geometry.phases))
    return 1.4 * _BATCH_US * math.ceil(each / batch) + _SPREAD_US * each * geometry.phases * waves


def _adding_us(geometry: Geometry, waves: int, bytes_per_us: float) -> float:
    """A weight gradient's blocks store their parts, and a second launch adds them."""
    parts = geometry.workers * geometry.phases
    sums = 8 * geometry.high.window * math.prod(geometry.work.repeats)
    moving = 2 * 4 * parts * geometry.weights / bytes_per_us
    return (
        _SECOND_PASS_US
        + _KEEP_US * sums * waves
        + moving
        + parts * geometry.added_weights / _LOADS_PER_US
    )


def original_microseconds(
    geometry: Geometry, unit_flops_per_us: float, bytes_per_us: float
) -> float:
    """Stored heuristics correct this estimate, so it must not change."""
    arch, work, size = geometry.arch, geometry.work, geometry.problem.dtype.size
    shared = work.reads * _fragment_bytes(geometry)
    shared += geometry.patch_bytes * (2 if geometry.vectors_in else 6)
    shared += geometry.result_bytes * (3 if geometry.vectors_out else 10)
    peak_fraction = 0.6 if arch.name in ("sm90", "sm100") else 0.85
    multiply = _flops(geometry) / (peak_fraction * unit_flops_per_us)
    patch = math.hypot(shared / (_SHARED_BYTES_PER_CLOCK * arch.typical.clock_mhz), multiply)
    sharing = ceil_div(geometry.sets * geometry.workers, arch.typical.compute_units)
    is_prefetched = geometry.key.algorithm.stages != 1 and geometry.vectors_in
    waiting = 0.25 if is_prefetched else 1.25
    busy = min(1, sharing * geometry.waves / 8) ** 0.5
    turns = ceil_div(geometry.patches, geometry.workers)
    compute = turns * math.hypot(sharing * patch / busy, patch + waiting)
    run_bytes = geometry.bundles * geometry.merged * geometry.ins * size
    sectors = 1.0 if geometry.sets == 1 else max(1.0, 48 / run_bytes)
    memory = geometry.problem.bytes_moved * sectors / (0.9 * bytes_per_us)
    return math.cbrt(compute**3 + memory**3) + (6.5 if geometry.gradient else 4)
