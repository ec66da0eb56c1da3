"""Verifying what a timed check does not time: the set's other kernels, and new problems."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from cktune.errors import CompileError
from cktune.gate.gated_set import GatedSet, new_kernels_note
from cktune.gate.static import inspect
from cktune.gate.verdicts import Finding, Verdict
from cktune.kernels.candidate import Candidate
from cktune.kernels.kernel import Kernel
from cktune.measure.messages import Contender, Options
from cktune.measure.supervisor import LoadError, Supervisor
from cktune.measure.worker import WorkerLostError
from cktune.model.problems import AnyProblem
from cktune.model.records import Measurement, Record, Status
from cktune.model.workload import NamedProblem
from cktune.runtime.device import Device
from cktune.tuning.bench import Run
from cktune.tuning.edge_cases import plain_problems
from cktune.tuning.programs import Programs, Progress


def verify_untimed(
    device: Device,
    gated: GatedSet,
    judged: Mapping[AnyProblem, set[str]],
    options: Options,
    progress: Progress,
) -> tuple[list[Finding], list[str]]:
    """A finding for each new problem and each faulty kernel, and notes.

    `judged` has, for each of the baseline's problems, the kernels that already have a verdict.
    """
    items = [*(entry.item for entry in gated.baseline.entries), *gated.new_problems]
    fields = {item.problem: gated.kernels_for(item.problem) for item in items}
    in_use = {kernel.id for kernels in fields.values() for kernel in kernels}
    for problem, ids in judged.items():
        fields[problem] = [kernel for kernel in fields[problem] if kernel.id not in ids]

    # A new kernel that runs none of those problems is tried on a plain one of its own types.
    only_compiled: list[Kernel] = []
    for kernel in (kernel for kernel in gated.new_users_kernels if kernel.id not in in_use):
        (problem,) = plain_problems([kernel])
        if not kernel.supports(problem):
            only_compiled.append(kernel)
            continue
        if problem not in fields:
            items.append(NamedProblem(str(problem), problem))
        fields.setdefault(problem, []).append(kernel)

    records: dict[AnyProblem, Record] = {}
    if work := [item for item in items if fields[item.problem]]:
        run = Run(
            device, work, fields.__getitem__, replace(options, timed=False, providers=()), progress
        )
        with closing(run.records()) as results:
            records = {record.problem: record for record in results}
        _soak(device, gated, fields, records, options, progress)
    sound = {m.kernel for record in records.values() for m in record.measurements}
    sound -= {m.kernel for record in records.values() for m in record.failures}

    findings = [_new_problem(gated, i, records.pop(i.problem, None)) for i in gated.new_problems]
    findings += _faulty_kernels(gated, list(records.values()))
    compiled = []
    for name, found in inspect(only_compiled, progress).items():
        if isinstance(found, CompileError):
            reason = f"it does not compile: {found}"
            findings.append(Finding(name, Verdict.BROKEN, reason=reason, kernel=name))
        else:
            compiled.append(name)
    notes = new_kernels_note(filter(gated.is_new, sound), "passed verification")
    notes += new_kernels_note(compiled, "run no gated problem, and were only compiled")
    return findings, notes


def _soak(
    device: Device,
    gated: GatedSet,
    fields: Mapping[AnyProblem, Sequence[Candidate]],
    records: dict[AnyProblem, Record],
    options: Options,
    progress: Progress,
) -> None:
    """Gives each new or user's kernel one long run, for a fault that only some launches have.

    What it finds goes into `records`. A long run takes up to a second, so others are spared it.
    """
    first_problems: dict[str, tuple[Candidate, AnyProblem]] = {}
    knows_new_kernels = gated.baseline.gated_kernels is not None
    for problem, record in records.items():
        passed = {m.kernel for m in record.measurements if m.status is Status.OK}
        for kernel in (kernel for kernel in fields[problem] if kernel.id in passed):
            if kernel.origin.is_user_code or (knows_new_kernels and gated.is_new(kernel.id)):
                first_problems.setdefault(kernel.id, (kernel, problem))
    if not first_problems:
        return
    programs, loaded = Programs(device, progress), None
    programs.compile(first_problems.values())
    with closing(Supervisor(device, options)) as supervisor:
        for kernel, problem in first_problems.values():
            if problem != loaded:
                supervisor.load(loaded := problem)
            if failure := _long_run_failure(supervisor, programs.contender(kernel, problem)):
                record = records[problem]
                others = [m for m in record.measurements if m.kernel != kernel.id]
                records[problem] = replace(record, measurements=(*others, failure))


def _long_run_failure(supervisor: Supervisor, own: Contender | Measurement) -> Measurement | None:
    if isinstance(own, Measurement):
        return own
    try:
        fault = supervisor.verify(own) or supervisor.soak(own)
    except (WorkerLostError, LoadError) as loss:
        return Measurement(own.id, loss.status, str(loss))
    supervisor.remove_candidate(own)
    return Measurement(own.id, Status.WRONG, fault) if fault else None


def faults(gated: GatedSet, record: Record) -> list[Measurement]:
    """Those that fail a check, wrong results first."""
    # A library kernel that fails in a race is never dispatched, and so harms no one.
    library_failures = [] if record.method else record.library_failures
    found = [
        m for m in (*record.failures, *library_failures) if not gated.excuses(m.kernel, m.status)
    ]
    return sorted(found, key=lambda m: m.status is not Status.WRONG)


def _new_problem(gated: GatedSet, item: NamedProblem, record: Record | None) -> Finding:
    finding = Finding(item.name, Verdict.NEW, item.problem)
    if record and (failures := faults(gated, record)):
        first = failures[0]
        verdict, reason = Verdict.of_failure(first.status), f"a new problem: {first.reason}"
        return replace(finding, verdict=verdict, reason=reason, kernel=first.kernel)
    if not (record and record.is_served):
        return replace(finding, verdict=Verdict.MISSING, reason="a new problem: no kernel runs it")
    return replace(finding, reason="verified, and timed once the baseline is recorded again")


def _faulty_kernels(gated: GatedSet, records: Sequence[Record]) -> list[Finding]:
    """One finding for each kernel, of its gravest fault."""
    findings: dict[str, Finding] = {}
    for record in records:
        for fault in faults(gated, record):
            name, verdict = fault.kernel, Verdict.of_failure(fault.status)
            if name not in findings or verdict.gravity > findings[name].verdict.gravity:
                reason = f"on {record.name}: {fault.reason}"
                findings[name] = Finding(name, verdict, record.problem, reason, kernel=name)
    return list(findings.values())
