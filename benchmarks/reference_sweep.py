"""How near a ranking's picks come to the best of a fixed set of kernels.

Usage: python -m benchmarks.reference_sweep WORKLOAD... [--ranking FILE] [--records DIR]

Every kernel of benchmarks/reference.toml is screened for at most 5 ms, or for two launches. The
best ten are then verified and timed afresh, in the same rounds as the ranking's pick.
"""

import statistics
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from cktune.cli.console import console
from cktune.dispatch.heuristic import Quality
from cktune.measure.contest import Contest
from cktune.measure.messages import Candidate, Options
from cktune.measure.supervisor import Supervisor
from cktune.model.records import Measurement, Stage, Status
from cktune.report.progress import ProgressDisplay
from cktune.runtime.discovery import open_device
from cktune.tuning.bench import record_of
from cktune.tuning.candidates import KernelChoice
from cktune.tuning.programs import Programs, environment_of
from cktune.tuning.records import RecordWriter
from cktune.workloads.reader import read_workloads

_REFERENCE = Path(__file__).with_name("reference.toml")
_RETIMED = 10
_LONGEST_REPEATED_US = 1000  # Five launches of a slower kernel would pass 5 ms.


class Sweep(Contest):
    def _screen(self, candidate: Candidate) -> None:
        self._note(candidate, Measurement(candidate.id, Status.OK))
        timings = self._supervisor.screen(candidate, _LONGEST_REPEATED_US)
        self._note_times([candidate], Stage.SCREEN, timings.launches[:1], [timings.times_us])

    def retime(self, reference: list[Candidate], pick: list[Candidate]) -> dict[str, float]:
        field = {c.id: c for c in [*self._fastest(reference)[:_RETIMED], *pick]}.values()
        sound = [c for c in field if self._survives(c, self._supervisor.verify)]
        self._stage(Stage.FINAL, sound)
        return {candidate.id: self._time(candidate) for candidate in self._fastest(sound)}


def main(
    workloads: list[str],
    ranking: Path | None = None,
    records: Path | None = None,
    kernels: Path = _REFERENCE,
    dtype: str | None = None,
    spec: Annotated[str, typer.Option("--device")] = "auto",
) -> None:
    device, workload = open_device(spec), read_workloads(workloads, dtype)
    reference = KernelChoice(device.model.arch, (str(kernels),)).field()
    picks = (
        KernelChoice(device.model.arch, ranking=str(ranking)).field() if ranking else lambda _: []
    )
    problems, efficiencies = [item.problem for item in workload], []
    if unserved := [str(p) for p in problems if not any(k.supports(p) for k in reference(p))]:
        raise SystemExit(f"No kernel of {kernels} can run {unserved[0]}.")
    writer = records and RecordWriter(records)
    with ProgressDisplay(console(stderr=True)) as progress:
        programs = Programs(device, progress)
        programs.compile((k for p in problems for k in (*reference(p), *picks(p))), problems)
    with closing(Supervisor(device, Options(vendor=False))) as supervisor:
        for item, problem in zip(workload, problems, strict=True):
            fixed, pick = (
                [
                    c
                    for k in field(problem)
                    if isinstance(c := programs.candidate(k, problem), Candidate)
                ]
                for field in (reference, picks)
            )
            sweep = Sweep(supervisor, problem, supervisor.load(problem))
            for candidate in {c.id: c for c in [*fixed, *pick]}.values():
                sweep.screen(candidate)
            times = sweep.retime(fixed, pick)
            best = min(times[c.id] for c in fixed if c.id in times)
            efficiencies += (own := [best / times.get(c.id, float("inf")) for c in pick])
            print(item.name, len(fixed), best, *own, flush=True)
            if writer:
                medians = [replace(m, samples_us=()) for m in sweep.measurements]
                writer.append(record_of(item, environment_of(device), medians, sweep))
    if efficiencies:
        mean = statistics.geometric_mean(efficiencies) if all(efficiencies) else 0
        print(f"{device.model}: geometric mean {mean:.4f}, {Quality.of(efficiencies)}")


if __name__ == "__main__":
    typer.run(main)
