"""The schedule of a CDNA kernel's main loop, read from its machine code with LLVM's tools."""

import re
import shutil
import subprocess
from functools import cache
from itertools import groupby
from typing import NamedTuple

from cktune import rocm
from cktune.compile.amd_loops import loops

_LETTERS = {
    "M": ("v_mfma",),
    "r": ("ds_read",),
    "w": ("ds_write",),
    "G": ("buffer_load", "global_load", "flat_load"),
    "B": ("s_barrier",),
}
LEGEND = "M is an MFMA, r and w an LDS read and write, G a global load, B a barrier"

_ITERATIONS = 20


class Estimate(NamedTuple):
    """llvm-mca's model of one wave alone, with fixed latencies and no bank conflicts."""

    cycles: int
    """For one iteration, in llvm-mca's cycles, which are four clocks each."""
    matrix_busy: float
    """The share of them in which the matrix unit works."""


class MainLoop(NamedTuple):
    letters: str
    """One for each matrix, memory or barrier instruction, in order. See LEGEND."""
    estimate: Estimate | None

    @property
    def pattern(self) -> str:
        runs = ((letter, len(list(run))) for letter, run in groupby(self.letters))
        return " ".join(letter if count == 1 else f"{letter}*{count}" for letter, count in runs)

    @property
    def mfmas(self) -> int:
        return self.letters.count("M")

    @property
    def longest_run(self) -> int:
        """The most MFMAs with no other letter between them, across the loop's end too."""
        return min(self.mfmas, max(map(len, re.findall("M+", 2 * self.letters))))


def main_loop(binary: bytes, arch: str) -> MainLoop | None:
    """None if no llvm-objdump here knows the architecture, or no loop both loads and multiplies."""
    if not (objdump := llvm_tool("llvm-objdump", arch)):
        return None
    listing = _output([objdump, "--disassemble", f"--mcpu={arch}", "-"], binary)
    if not (body := loop_body(listing)):
        return None
    return MainLoop("".join(map(_letter, body)), _estimate(body, arch))


def loop_body(listing: str) -> list[str]:
    """Of the loops that both load and multiply, the innermost, with most MFMAs and least traffic.

    That passes over the loop over tiles, and those for misaligned operands.
    """
    ranked = []
    for loop in loops(listing):
        letters = "".join(map(_letter, loop.body))
        if "M" in letters and "G" in letters:
            ranked.append((loop.inner_loops, -letters.count("M"), len(letters), loop.body))
    return min(ranked)[-1] if ranked else []


def _letter(instruction: str) -> str:
    return next((letter for letter, names in _LETTERS.items() if instruction.startswith(names)), "")


def _estimate(body: list[str], arch: str) -> Estimate | None:
    if not (mca := llvm_tool("llvm-mca", arch)):
        return None
    command = [mca, "-mtriple=amdgcn-amd-amdhsa", f"-mcpu={arch}", f"-iterations={_ITERATIONS}"]
    report = _output([*command, "-instruction-info=false"], "\n".join(body).encode())
    total = re.search(r"Total Cycles: +(\d+)", report)
    unit = re.search(r"\[(\d+)\] +- HWXDL", report)
    pressures = re.search(r"Resource pressure per iteration:\n.*\n(.*)", report)
    if not (total and unit and pressures):
        return None
    cycles = int(total[1]) / _ITERATIONS
    busy = pressures[1].split()[int(unit[1])]
    return Estimate(round(cycles), 0.0 if busy == "-" else round(float(busy) / cycles, 3))


@cache
def llvm_tool(name: str, arch: str) -> str | None:
    """ROCm's copy, or else the one on the PATH, if it knows the architecture."""
    folder = rocm.system_folder() / "llvm" / "bin"
    triple = "--triple" if name == "llvm-objdump" else "-mtriple"
    for tool in filter(None, (shutil.which(name, path=folder), shutil.which(name))):
        command = [tool, f"{triple}=amdgcn-amd-amdhsa", "--mcpu=help"]
        answer = subprocess.run(command, input="", capture_output=True, text=True)
        if re.search(rf"^ +{arch} ", answer.stdout + answer.stderr, re.MULTILINE):
            return tool
    return None


def _output(command: list[str], given: bytes) -> str:
    """Empty if the tool fails, as it does on an instruction that is newer than it is."""
    answer = subprocess.run(command, input=given, capture_output=True)
    return "" if answer.returncode else answer.stdout.decode()
