"""How often `cktune gate check` cries wolf, and how often it catches a real slowdown.

Usage: cktune gate record WORKLOAD... -o BASELINE; python -m benchmarks.gate_trials BASELINE

Every check is a new process. A slowdown is real: one problem's kernel is compiled with a busy-wait
at its end, whose length a separate, longer measurement has set.
"""

import json
import multiprocessing
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from cktune.cli import app as command_line
from cktune.compile import cache
from cktune.gate.baseline import Baseline, BaselineEntry
from cktune.kernels.kernel import Kernel
from cktune.measure.compiler_pool import compile_all
from cktune.measure.messages import Contender, Options
from cktune.measure.paired_timing import PairedTiming
from cktune.measure.supervisor import Supervisor
from cktune.model.arch import Backend
from cktune.model.plan import ALIGNED
from cktune.model.source import Source
from cktune.ops.gemm.problem import Problem
from cktune.runtime.device import Device
from cktune.runtime.discovery import device_for
from cktune.runtime.program import CompiledProgram
from cktune.tuning.programs import Programs
from cktune.wording import counted

_DELAY = """
#if defined(CKTUNE_HOST)
#include <chrono>
#define TICKS() std::chrono::steady_clock::now().time_since_epoch().count()
#elif defined(CKTUNE_AMD)
#define TICKS() i64(__builtin_readcyclecounter())
#else
#define TICKS() clock64()
#endif
struct Delay { CKTUNE_INLINE ~Delay() { for (const i64 end = TICKS() + %d; TICKS() < end;); } };
"""
_ATTEMPTS = 5
_TOLERANCE = 0.06  # Of the slowdown itself: 5% may come out between 4.7% and 5.3%.

app = typer.Typer(add_completion=False)


def delayed(kernel: Kernel, ticks: int) -> Source:
    source = kernel.source()
    head, marker, body = source.text.partition('#line 1 "generated"')
    body, found = re.subn(r"(\sgemm\([^{]*\{)", r"\1 Delay delay;", body)
    assert found == 1, f"{kernel.id} is not one of cktune's own kernels"
    return replace(source, text=head + _DELAY % ticks + marker + body)


def calibrate(
    device: Device, kernels: dict[BaselineEntry, Kernel], slowdown: float, seconds: float
) -> dict[BaselineEntry, tuple[int, float]]:
    """For each entry the busy-wait that comes nearest the slowdown, and the ratio that it gave."""
    ticks, best = {}, dict[BaselineEntry, tuple[int, float]]()
    for entry in kernels:
        waves = (
            kernels[entry].plan(entry.item.problem).launches[0].blocks / device.model.compute_units
        )
        per_us = 1000 / max(waves, 1) if device.backend is Backend.CPU else 1700
        ticks[entry] = round(slowdown * entry.time_us * per_us)
    with closing(Supervisor(device, Options())) as supervisor:
        for _ in range(_ATTEMPTS):
            sources = {entry: delayed(kernels[entry], wait) for entry, wait in ticks.items()}
            compile_all(sources.values(), lambda *_: None)
            for entry, source in sources.items():
                problem = entry.item.problem
                slow = CompiledProgram(cache.compiled(source), kernels[entry].plan(problem))
                setup = supervisor.load(problem)
                paired = PairedTiming(
                    supervisor, problem, setup, entry.contender, Contender("slow", slow)
                )
                ratios = paired.rounds(max(48, round(seconds / paired.round_seconds)))
                loss = statistics.median(ratios) - 1
                if entry not in best or abs(loss - slowdown) < abs(best[entry][1] - 1 - slowdown):
                    best[entry] = ticks[entry], 1 + loss
                ticks[entry] = round(ticks[entry] * slowdown / max(loss, slowdown / 4))
                if abs(loss - slowdown) <= _TOLERANCE * slowdown:
                    del ticks[entry]
    return best


def check_with_delay(path: str, name: str, ticks: int) -> None:
    """Today's build, in which one problem's kernel has become slower."""
    target = next(e for e in Baseline.load(Path(path)).entries if e.item.name == name)
    plain = Programs.contender

    def candidate(programs: Programs, kernel: Kernel, problem: Problem, offset: int = 0) -> Any:
        if problem != target.item.problem:
            return plain(programs, kernel, problem, offset)
        return Contender.of(kernel, problem, ALIGNED, cache.compiled(delayed(kernel, ticks)))

    Programs.contender = candidate  # type: ignore[method-assign, assignment]
    command_line.main(["gate", "check", path, "--json"])


def check(arguments: Sequence[str]) -> tuple[int, dict[str, dict[str, Any]], float]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if not done.stdout:
        raise SystemExit(done.stderr)
    results = {result["name"]: result for result in json.loads(done.stdout)["results"]}
    return done.returncode, results, time.perf_counter() - start


def disturb(seed: int) -> None:
    """A neighbour that computes and copies memory in bursts of up to 200 ms, half the time."""
    generator, memory = random.Random(seed), bytearray(32 << 20)
    while True:
        end = time.perf_counter() + generator.uniform(0.001, 0.2)
        while time.perf_counter() < end:
            memory[:] = memory[::-1] if generator.random() < 0.1 else bytes(memory)
        time.sleep(generator.uniform(0.001, 0.2))


@app.command()
def main(
    path: Path,
    unchanged: Annotated[int, typer.Option(help="Checks of the build as it is.")] = 20,
    slowed: Annotated[int, typer.Option(help="Checks with one problem slowed.")] = 20,
    slowdown: float = 0.05,
    first: Annotated[str, typer.Option(help="A problem to slow; by default the longest.")] = "",
    neighbours: Annotated[int, typer.Option(help="Busy processes to run meanwhile.")] = 0,
) -> None:
    baseline = Baseline.load(path)
    device, entries = device_for(baseline.choice.arch), list(baseline.entries)
    random.Random(0).shuffle(entries)
    lead = max(entries, key=lambda entry: (entry.item.name == first, entry.time_us))
    entries.sort(key=lambda entry: entry is not lead)
    kernels = {entry: baseline.choice.named_kernel(entry.kernel) for entry in entries[:slowed]}
    waits = calibrate(device, kernels, slowdown, 3 if device.backend is Backend.CPU else 0.4)
    for seed in range(neighbours):
        multiprocessing.Process(target=disturb, args=(seed,), daemon=True).start()
    verdicts, alarms, seconds = Counter[str](), 0, []
    for _ in range(unchanged):
        code, results, elapsed = check(["-m", "cktune", "gate", "check", str(path), "--json"])
        verdicts.update(result["verdict"] for result in results.values())
        if code != 0:
            alarms += 1
        seconds.append(elapsed)
    if unchanged:
        print(
            f"{device.model}: {counted(alarms, 'false alarm')} in {unchanged} checks, "
            f"{dict(verdicts)}"
        )
        print(f"A check takes {statistics.median(seconds):.1f} s, and {max(seconds):.1f} at most")
    caught = blamed = 0
    for trial in range(slowed):
        entry = list(waits)[trial % len(waits)]
        (ticks, ratio), name = waits[entry], entry.item.name
        call = f"check_with_delay({str(path)!r}, {name!r}, {ticks})"
        code, results, _ = check(["-c", f"from benchmarks.gate_trials import *; {call}"])
        own = results.pop(name)
        if code == 1 and own["verdict"] == "slower":
            caught += 1
        blamed += sum(result["verdict"] == "slower" for result in results.values())
        print(
            f"{name} slowed to {ratio:.3f}: {own['verdict']}, {own['ratio'] or 0:.3f}", flush=True
        )
    print(
        f"Caught {caught} of {slowed} slowdowns, and blamed {counted(blamed, 'unchanged problem')}"
    )


if __name__ == "__main__":
    app()
