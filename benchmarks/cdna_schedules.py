"""Checks the main loop of every compute-bound kernel in the default set, for gfx942 and gfx950.

CI compiles only one kernel of each algorithm. This compiles them all, by each compiler that knows
the chip, and needs no GPU. A regular expression narrows it to the ids that match.

    python -m benchmarks.cdna_schedules [PATTERN]
"""

import argparse
import re
import sys
from contextlib import suppress

from cktune import DeviceError, Kernel, KernelKey, KernelSet
from cktune.compile.amd_compilers import Hiprtc, ZigClang
from cktune.kernels.reflection import Description, describe_code
from cktune.model.arch import architecture
from cktune.model.source import Compiler

ARCHS = "gfx942", "gfx950"


def compute_bound(arch: str) -> list[KernelKey]:
    return [
        key
        for key in KernelSet.load("default").expand(arch)
        if key.algorithm.pipeline in ("compv3", "compv4") and min(key.algorithm.tile[:2]) >= 128
    ]


def described(compiler: Compiler, key: KernelKey) -> Description:
    kernel = Kernel(key)
    return describe_code(kernel, compiler.compile(kernel.source().text))


def fault_of(kernel: Description) -> str | None:
    loop, resources = kernel.main_loop, kernel.resources
    if loop is None or resources is None:
        return "no main loop was found, which takes an llvm-objdump that knows the chip"
    if resources.spills:
        return f"it spills {resources.spills} registers"
    if 4 * loop.longest_run > loop.mfmas:
        return f"{loop.longest_run} of its {loop.mfmas} MFMAs are in one run"
    if kernel.lds_read_conflicts != 1:
        return f"its LDS reads conflict {kernel.lds_read_conflicts} ways"
    return None


def _compilers(arch: str) -> list[Compiler]:
    found: list[Compiler] = []
    for kind in (Hiprtc, ZigClang):
        with suppress(DeviceError):
            found.append(kind(architecture(arch)))
    return found or sys.exit(f"No compiler here knows {arch}.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    pattern, faults = parser.parse_args().pattern, 0
    for arch in ARCHS:
        keys = [key for key in compute_bound(arch) if re.search(pattern, key.id)]
        for compiler in _compilers(arch):
            print(f"{arch}, {compiler.version}: {len(keys)} kernels", flush=True)
            for key in keys:
                if fault := fault_of(described(compiler, key)):
                    print(f"  {key.id}: {fault}", flush=True)
                    faults += 1
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
