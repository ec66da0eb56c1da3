"""Times many kernels on many problems, quickly and roughly, as records for a fit.

Usage: python -m benchmarks.training_sweep WORKLOAD... --records DIR [--kernels SET] [--verify]

The heuristic's top picks, and some other kernels, each get one launch. Those near the best then
get two samples of one length. This gives the next fit data where the present heuristic is wrong.
No ranking comes of it, so nothing is verified unless you ask.
"""

import random
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from cktune.cli.console import console
from cktune.dispatch.heuristic import Library, Model
from cktune.dispatch.ranking import shipped_ranking
from cktune.dispatch.terms import Machine, Traits
from cktune.gate.gated_set import with_keys
from cktune.kernels.kernel import Kernel
from cktune.measure.messages import Contender, Options
from cktune.measure.staged_timing import StagedTiming
from cktune.measure.supervisor import Supervisor
from cktune.measure.worker import WorkerLostError
from cktune.model.arch import DeviceModel
from cktune.model.problems import AnyProblem
from cktune.model.records import Measurement, Stage, Status
from cktune.model.types import DataType
from cktune.model.workload import NamedProblem
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.gemm.problem import Problem
from cktune.providers.provider import Provider
from cktune.report.progress import ProgressDisplay
from cktune.runtime.discovery import open_device
from cktune.tuning.bench import record_of
from cktune.tuning.candidates import KernelChoice
from cktune.tuning.programs import Programs, environment_of
from cktune.tuning.records import RecordWriter
from cktune.workloads.reader import read_workloads

_TRAINING_SET = Path(__file__).with_name("training.toml")
_PLAUSIBLE = 0.9  # As a logarithm of the predicted time over the best's.
_NEAR, _LONE_LAUNCH_US = 1.6, 6.0
_SAMPLE_US, _MOST_LAUNCHES = 200.0, 16

_traits = cache(Traits.of_key)


class Sweep(StagedTiming):
    def run(
        self, candidates: Sequence[Contender], providers: Sequence[Provider], verify: bool
    ) -> None:
        if verify:
            candidates = [c for c in candidates if self._survives(c, self._supervisor.verify)]
        group = list(candidates)
        for provider in providers:
            listed = self._list(provider)
            # A library's first call cannot be captured, so it is made here.
            if listed and self._survives(listed[0], self._supervisor.verify):
                group += listed
        pilots = self._fastest_of_two(group, 1)
        best = min(pilots[c.id] for c in candidates)
        near = [c for c in group if pilots[c.id] <= _NEAR * best + _LONE_LAUNCH_US]
        launches = max(1, min(_MOST_LAUNCHES, round(_SAMPLE_US / best)))
        times = self._fastest_of_two(near, launches)
        # A lone launch's time includes its events', which the others show.
        overheads = sorted(pilots[name] - time for name, time in times.items())
        overhead = overheads[len(overheads) // 2]
        for candidate in group:
            time_us = round(times.get(candidate.id, pilots[candidate.id] - overhead), 3)
            timed = Measurement(candidate.id, Status.OK, stage=Stage.SCREEN, time_us=time_us)
            self._store(candidate, timed)

    def _fastest_of_two(self, group: Sequence[Contender], launches: int) -> dict[str, float]:
        schedule = [(candidate, launches) for candidate in group] * 2
        times = self._supervisor.time(schedule, 1.0).times_us
        return {c.id: min(times[place :: len(group)]) for place, c in enumerate(group)}


def representative(problem: AnyProblem) -> AnyProblem:
    """fp16 and bf16 share a heuristic."""
    if isinstance(problem, ConvProblem) and problem.dtype.size == 2:
        return replace(problem, dtype=DataType.FP16)
    if isinstance(problem, Problem) and problem.dtype is problem.out_dtype is DataType.FP16:
        bf16 = DataType.BF16
        return replace(problem, dtype=bf16, b_dtype=bf16, out_dtype=bf16)
    return problem


def with_channels_first(problem: AnyProblem) -> AnyProblem:
    return (
        replace(problem, layout="channels_first") if isinstance(problem, ConvProblem) else problem
    )


def promising(
    kernels: Sequence[Kernel], problem: AnyProblem, device: DeviceModel, count: int
) -> list[Kernel]:
    """Half are the shipped heuristic's top picks. The rest show where it may be wrong: its best of
    each pipeline, the analytic model's top picks, and some at random."""
    machine = Machine.of(device.arch, problem.dtype, device.compute_units)
    traits = {kernel.id: _traits(kernel.key) for kernel in kernels}
    library = Library.of(machine, traits, device.arch)
    shipped = shipped_ranking(device.arch)
    model = shipped.model if shipped and shipped.model else Model()
    times = model.log_times(problem, library)
    ordered = [kernels[i] for i in times.argsort() if times[i] <= times.min() + _PLAUSIBLE]
    leaders = {kernel.key.algorithm.pipeline: kernel for kernel in reversed(ordered)}
    analytic = [kernels[i] for i in Model().log_times(problem, library).argsort()[: count // 8]]
    shuffled = random.Random(str(problem)).sample(ordered, len(ordered))
    wanted = [*ordered[: count // 2], *leaders.values(), *analytic, *shuffled]
    return list({kernel.id: kernel for kernel in wanted}.values())[:count]


def main(
    workloads: list[str],
    records: Annotated[Path, typer.Option()],
    kernels: Path = _TRAINING_SET,
    sample: Annotated[int, typer.Option(help="Kernels for each problem.")] = 24,
    seconds: Annotated[float, typer.Option(help="Start no problem after so long.")] = 3600,
    verify: bool = False,
    vendor: bool = False,
    channels_first: Annotated[bool, typer.Option(help="Change the convolutions' layout.")] = False,
    spec: Annotated[str, typer.Option("--device")] = "auto",
) -> None:
    deadline = time.monotonic() + seconds
    device = open_device(spec)
    workload = [NamedProblem(w.name, representative(w.problem)) for w in read_workloads(workloads)]
    if channels_first:
        workload = [NamedProblem(w.name, with_channels_first(w.problem)) for w in workload]
    choice = KernelChoice(device.model.arch, (str(kernels),))
    candidates_for, providers = choice.candidate_source(), choice.other_providers(libraries=vendor)
    writer = RecordWriter(records)
    chosen = {}
    for item in workload:
        able = [kernel for kernel in candidates_for(item.problem) if kernel.supports(item.problem)]
        if able:
            chosen[item] = promising(with_keys(able), item.problem, device.model, sample)
    with ProgressDisplay(console(stderr=True)) as progress:
        programs = Programs(device, progress)
        programs.compile((k, item.problem) for item, found in chosen.items() for k in found)
    with closing(Supervisor(device, Options(providers=providers))) as supervisor:
        for item, found in chosen.items():
            if time.monotonic() > deadline:
                break
            entries = [programs.contender(kernel, item.problem) for kernel in found]
            sweep = Sweep(supervisor, item.problem, supervisor.load(item.problem))
            try:
                sweep.run(
                    [entry for entry in entries if isinstance(entry, Contender)], providers, verify
                )
            except WorkerLostError as loss:
                print(f"Leaving out {item.problem}: {loss}", file=sys.stderr)
                continue
            writer.append(record_of(item, environment_of(device), sweep.measurements, sweep))


if __name__ == "__main__":
    typer.run(main)
