"""How near rankings' picks come to the best of a fixed set of kernels.

Usage: python -m benchmarks.reference_sweep WORKLOAD... [--ranking FILE]... [--records DIR]

Every kernel of benchmarks/reference.toml is screened for at most 5 ms, or for two launches. The
best ten are then verified and timed afresh, in the same rounds as the rankings' picks. The output
is CSV: the best kernel's median and each pick's, in microseconds.
"""

import csv
import statistics
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from cktune.cli.console import console
from cktune.dispatch.heuristic import Quality
from cktune.measure.messages import Contender, Options
from cktune.measure.staged_timing import StagedTiming
from cktune.measure.supervisor import Supervisor
from cktune.model.records import Measurement, Stage, Status
from cktune.report.progress import ProgressDisplay
from cktune.runtime.discovery import open_device
from cktune.tuning.bench import record_of
from cktune.tuning.candidates import KernelChoice
from cktune.tuning.programs import Programs, environment_of
from cktune.tuning.records import RecordWriter, read_like
from cktune.workloads.reader import read_workloads

_REFERENCE = Path(__file__).with_name("reference.toml")
_RETIMED = 10
_LONGEST_REPEATED_US = 1000  # Five launches of a slower kernel would pass 5 ms.


class Sweep(StagedTiming):
    def _screen(self, candidate: Contender) -> None:
        self._store(candidate, Measurement(candidate.id, Status.OK))
        timings = self._supervisor.screen(candidate, _LONGEST_REPEATED_US)
        self._store_times([candidate], Stage.SCREEN, timings.launches[:1], [timings.times_us])

    def retime(self, reference: list[Contender], picks: list[Contender]) -> dict[str, float]:
        retimed = {c.id: c for c in [*self._fastest(reference)[:_RETIMED], *picks]}.values()
        sound = [c for c in retimed if self._survives(c, self._supervisor.verify)]
        self._run_stage(Stage.FINAL, sound)
        return {candidate.id: self._time(candidate) for candidate in self._fastest(sound)}


def main(
    workloads: list[str],
    rankings: Annotated[list[Path] | None, typer.Option("--ranking")] = None,
    records: Annotated[
        Path | None, typer.Option(help="Screenings are kept here, and used again.")
    ] = None,
    kernels: Path = _REFERENCE,
    dtype: str | None = None,
    spec: Annotated[str, typer.Option("--device")] = "auto",
) -> None:
    device, workload = open_device(spec), read_workloads(workloads, dtype)
    reference = KernelChoice(device.model.arch, (str(kernels),)).candidate_source()
    sources = {
        p: KernelChoice(device.model.arch, ranking=str(p)).candidate_source()
        for p in rankings or ()
    }
    problems = [item.problem for item in workload]
    able = {p: [k for k in reference(p) if k.supports(p)] for p in problems}
    if unserved := [problem for problem in problems if not able[problem]]:
        raise SystemExit(f"No kernel of {kernels} can run {unserved[0]}.")
    picked = {p: [candidates_for(p)[0] for candidates_for in sources.values()] for p in problems}
    earlier = {r.problem: r for r in read_like(records, device.model)} if records else {}
    writer = records and RecordWriter(records)
    with ProgressDisplay(console(stderr=True)) as progress:
        programs = Programs(device, progress)
        programs.compile((k, p) for p in problems for k in (*able[p], *picked[p]))
    table, efficiencies = csv.writer(sys.stdout, lineterminator="\n"), []
    table.writerow(["name", *"mnk", "kernels", "best_us", *(f"{path.stem}_us" for path in sources)])
    with closing(Supervisor(device, Options())) as supervisor:
        for item, problem in zip(workload, problems, strict=True):
            fixed, picks = (
                [c for k in group if isinstance(c := programs.contender(k, problem), Contender)]
                for group in (able[problem], picked[problem])
            )
            sweep = Sweep(supervisor, problem, supervisor.load(problem))
            stored = earlier[problem].measurements if problem in earlier else ()
            known = {measurement.digest: measurement for measurement in stored}
            for candidate in {c.id: c for c in [*fixed, *picks]}.values():
                sweep.screen(known.get(candidate.digest, candidate) if known else candidate)
            times = sweep.retime(fixed, picks)
            best = min(times[c.id] for c in fixed if c.id in times)
            own = [times.get(kernel.id, float("inf")) for kernel in picked[problem]]
            efficiencies.append([best / time for time in own])
            table.writerow([item.name, *problem.product[:3], len(fixed), best, *own])
            sys.stdout.flush()
            if writer:
                medians = [replace(m, samples_us=()) for m in sweep.measurements]
                writer.append(record_of(item, environment_of(device), medians, sweep))
    for path, column in zip(sources, zip(*efficiencies, strict=True), strict=True):
        mean = statistics.geometric_mean(column) if all(column) else 0
        print(f"{path}: geometric mean {mean:.4f}, {Quality.of(column)}", file=sys.stderr)


if __name__ == "__main__":
    typer.run(main)
