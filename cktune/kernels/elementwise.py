"""The elementwise family, whose source the kernel writer makes for each problem."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING

from cktune.kernels.common import layout_knobs, spell_instance
from cktune.kernels.family import Family, Fields, Knob
from cktune.kernels.key import UNIT, KernelAlgorithm, KernelKey, Shape
from cktune.model.arch import Architecture, Backend, architecture
from cktune.model.fusion import Spread
from cktune.model.plan import Alignments, LaunchPlan
from cktune.model.source import Source
from cktune.ops.elementwise import ELEMENTWISE
from cktune.ops.elementwise.problem import ELEMENTWISE_TYPES, ElementwiseProblem
from cktune.wording import counted

if TYPE_CHECKING:
    from cktune.writer.kernel import WrittenKernel

_HOST_WAVE = 32


class Elementwise(Family[KernelAlgorithm, ElementwiseProblem]):
    """A work item takes `tile` m vectors of n elements, and a block has `wave` m waves of them."""

    name = "elementwise"
    operations = (ELEMENTWISE,)
    algorithm = KernelAlgorithm
    pipelines = ("elementwise",)

    def runs_on(self, arch: Architecture) -> bool:
        return True

    def knobs(self, arch: Architecture, op: str) -> Mapping[str, Knob]:
        def tiles(fields: Fields) -> list[Shape]:
            widest = max(16, arch.vector_bytes) // fields["dtype"].size
            widths = dict.fromkeys((widest, 2 * widest, widest // 2, 1))
            return [Shape(rows, width, 1) for rows, width in product((1, 2, 4, 8), widths)]

        return {
            "dtype": ELEMENTWISE_TYPES,
            **layout_knobs(op),
            "pipeline": self.pipelines,
            "tile": tiles,
            "wave": [Shape(waves, 1, 1) for waves in (8, 4, 16)],
            "warp": (UNIT,),
        }

    def microseconds(
        self,
        key: KernelKey,
        problem: ElementwiseProblem,
        unit_flops_per_us: float,
        bytes_per_us: float,
    ) -> float:
        """Memory sets the time, if the accesses are wide."""
        tile, on_host = key.algorithm.tile, architecture(key.arch).backend is Backend.CPU
        narrowness = max(1, (64 if on_host else 16) / (tile.n * problem.dtype.size))
        return float(
            (2 + problem.bytes_moved / bytes_per_us) * narrowness**0.2 * (tile.m * tile.n) ** 0.01
        )

    def nominal_problems(self, key: KernelKey) -> list[ElementwiseProblem]:
        return [nominal_elementwise(key)]

    def self_test_problems(self, key: KernelKey) -> list[ElementwiseProblem]:
        return [ElementwiseProblem("exp(a) * bias + b", (37, 301), key.signature.dtype)]

    def violation(self, key: KernelKey) -> str | None:
        tile, wave = key.algorithm.tile, key.algorithm.wave
        if tile.k != 1 or tile.n & tile.n - 1 or tile.m * tile.n > 128:
            return "tile is vectors x width x 1: up to 128 elements, the width a power of two"
        if wave[1:] != (1, 1) or _threads(key) > 1024 or key.algorithm.warp != UNIT:
            return "wave counts up to 1024 threads' waves along m alone, and warp is 1x1x1"
        return None

    def traits(self, key: KernelKey) -> Mapping[str, str]:
        tile = key.algorithm.tile
        return {
            "Work item": f"{counted(tile.m, 'vector')} of {tile.n}",
            "Compiled for": "each problem. The resources are those of a + b",
        }

    def source(self, key: KernelKey, problem: ElementwiseProblem | None) -> Source:
        written, arch = _written(key, problem or nominal_elementwise(key)), architecture(key.arch)
        instance = spell_instance(self.name, key, self.knobs(arch, ELEMENTWISE))
        text = (
            f'{written.source(key.arch).text}CKTUNE_DATA char cktune_instance[] = "{instance}";\n'
        )
        emulated = None if arch.backend is Backend.CPU else written.source(f"emu:{key.arch}").text
        return Source(text, key.arch, emulated_text=emulated)

    def plan(
        self, key: KernelKey, problem: ElementwiseProblem, alignments: Alignments
    ) -> LaunchPlan:
        arguments = *map(problem.operand, problem.fusion.tensors), problem.result
        places = {place: (operand.slot, 0) for place, operand in enumerate(arguments)}
        return _written(key, problem).plan(key.arch).moved(places)


def nominal_elementwise(key: KernelKey) -> ElementwiseProblem:
    return ElementwiseProblem("a + b", 1 << 20, key.signature.dtype)


def _threads(key: KernelKey) -> int:
    return key.algorithm.wave.m * max(architecture(key.arch).wave_size, _HOST_WAVE)


@lru_cache(256)
def _written(key: KernelKey, problem: ElementwiseProblem) -> WrittenKernel:
    from cktune.writer.formulas import elementwise

    rows, columns, *_ = problem.product
    shapes = {Spread.FULL: (rows, columns), Spread.ROW: (1, columns), Spread.COLUMN: (rows, 1)}
    return elementwise(
        problem.expression,
        (rows, columns),
        problem.dtype,
        shapes={name: shapes[Spread.of(name)] for name in problem.fusion.tensors},
        tile=key.algorithm.tile.m,
        vector=key.algorithm.tile.n,
        threads=_threads(key),
    )
