"""The gate that needs no GPU: what the compiler makes of each kernel."""

from collections.abc import Sequence

from cktune.errors import CompileError, InputError
from cktune.gate.baseline import Baseline, Footprint
from cktune.gate.verdicts import Finding, Outcome, Verdict
from cktune.kernels.kernel import Kernel
from cktune.kernels.reflection import describe_code
from cktune.measure.compiling import compile_all
from cktune.model.records import now
from cktune.model.source import MATRIX_INSTRUCTIONS, CodeObject
from cktune.runtime import cache
from cktune.tuning.candidates import KernelChoice
from cktune.tuning.programs import Progress


def footprint(kernel: Kernel, code: CodeObject) -> Footprint | None:
    described = describe_code(kernel, code)
    if not ((used := described.resources) and described.occupancy):
        return None
    waves = described.occupancy.waves_per_simd
    return Footprint(
        used.registers, used.spills, described.shared_bytes, waves, used.matrix_instruction
    )


def compilers(kernels: Sequence[Kernel]) -> str:
    return ", ".join(sorted({cache.compiler_of(kernel.source()).version for kernel in kernels}))


def record_static(choice: KernelChoice, kernels: Sequence[Kernel], progress: Progress) -> Baseline:
    footprints = {}
    for name, found in _inspect(kernels, progress).items():
        if isinstance(found, CompileError):
            raise CompileError(f"{name} does not compile, so nothing was recorded: {found}")
        footprints[name] = found
    return Baseline(choice, compilers(kernels), now(), footprints)


def check_static(baseline: Baseline, choice: KernelChoice, progress: Progress) -> Outcome:
    """Rebuilds each recorded kernel from today's source."""
    _ = choice.selector  # A set that cannot be read is bad input, not a lost kernel.
    kernels, findings = [], []
    for name in baseline.footprints:
        try:
            kernels.append(choice.named(name))
        except InputError as error:
            findings.append(Finding(name, Verdict.WORSE, reason=f"it no longer exists. {error}"))
    for name, found in _inspect(kernels, progress).items():
        verdict, reason = _judge(baseline.footprints[name], found)
        findings.append(Finding(name, verdict, reason=reason, kernel=name, baseline_kernel=name))
    notes = []
    if kernels and (today := compilers(kernels)) != baseline.compiler:
        notes.append(f"The compiler was {baseline.compiler}, and is now {today}.")
    return Outcome(
        f"Static gate for {choice.arch}", choice.arch, tuple(findings), notes=tuple(notes)
    )


def _inspect(
    kernels: Sequence[Kernel], progress: Progress
) -> dict[str, Footprint | CompileError | None]:
    compiled = compile_all([kernel.source() for kernel in kernels], progress.compiling)
    return {
        kernel.id: code if isinstance(code, CompileError) else footprint(kernel, code)
        for kernel in kernels
        for code in [compiled[kernel.source()]]
    }


def _judge(
    old: Footprint | None, new: Footprint | CompileError | None
) -> tuple[Verdict, str | None]:
    """Registers and shared memory count only through what they cost."""
    if isinstance(new, CompileError):
        return Verdict.BROKEN, f"it no longer compiles: {new}"
    if old is None or new is None:
        return Verdict.SAME, None
    slowness = [*MATRIX_INSTRUCTIONS, None].index
    before, after = old.matrix_instruction, new.matrix_instruction
    losses = {
        f"spilled registers went from {old.spills} to {new.spills}": new.spills - old.spills,
        f"occupancy went from {old.waves_per_simd:g} to {new.waves_per_simd:g} waves a SIMD "
        f"(registers {old.registers} to {new.registers}, shared bytes {old.shared_bytes:,} to "
        f"{new.shared_bytes:,})": old.waves_per_simd - new.waves_per_simd,
        f"the matrix instruction went from {before or 'none'} to {after or 'none'}": (
            slowness(after) - slowness(before)
        ),
    }
    if not (changes := "; ".join(change for change, loss in losses.items() if loss)):
        return Verdict.SAME, None
    return Verdict.WORSE if max(losses.values()) > 0 else Verdict.BETTER, changes
