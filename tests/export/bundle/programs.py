"""Exporting small bundles, and building and running C++ programs."""

import os
import subprocess
import warnings
from pathlib import Path

from rich.console import Console

from cktune import Problem, Registry
from cktune.dispatch.heuristic import Library, Model
from cktune.dispatch.ranking import Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.dispatch.terms import Machine, Traits
from cktune.export.bundle.builder import export_bundle
from cktune.model.records import METHOD
from cktune.report.progress import ProgressDisplay
from tests.support import ROOT, cpu_kernel

HERE = Path(__file__).parent
FLAGS = "-std=c++17", "-Wall", "-Wextra", "-Werror"

PLAIN, SPLIT = cpu_kernel(), cpu_kernel(tile=(96, 64, 32), split_k=2)
TRANSPOSED = cpu_kernel("bf16", "crr")
SQUARE, DEEP = Problem(20, 70, 45, "fp32"), Problem(8, 33, 200, "fp32", ldc=40)
BATCHED = Problem(9, 17, 24, "bf16", "crr", batch=3, broadcast="b")


def ranking_of(device, winners, kernels):
    """Its heuristic knows only these kernels, which keeps a bundle quick to compile."""
    libraries = {}
    for variant in {kernel.variant for kernel in kernels}:
        traits = {k.id: Traits.of_key(k.key) for k in kernels if k.variant == variant}
        libraries[variant] = Library.of(Machine.of(device.arch, variant.dtype), traits)
    entries = [
        RankingEntry(str(problem), problem, METHOD, {name: 1.0 + i for i, name in enumerate(names)})
        for problem, names in winners.items()
    ]
    return Ranking(device, entries, Model(libraries))


def export(ranking, folder, every_m=300, registry=None):
    registry = Registry() if registry is None else registry
    folder.with_suffix(".json").write_text(ranking.text())
    with warnings.catch_warnings(action="ignore"):
        export_bundle(ranking, folder, registry, every_m, ProgressDisplay(Console(quiet=True)))
    return folder


def run(*command, text="", **environment):
    return subprocess.run(
        list(map(str, command)),
        input=text,
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=600,
    )


def build(*command):
    done = run(*command)
    assert done.returncode == 0, done.stdout + done.stderr


def stand_in(folder, source, name):
    (folder := folder / source).mkdir()
    path = ROOT / f"tests/runtime/{source}.cpp"
    build("c++", "-std=c++17", "-shared", "-fPIC", path, "-o", folder / name)
    return folder
