"""Programs that follow the manual of cktune 0.1.0 keep working."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

from tests.support import RELEASED, ROOT, python

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("dispatching", ["pandas"]),
        ("writing_kernels", []),
        ("patching_a_model", ["torch"]),
        ("running_commands", ["sklearn"]),
    ],
)
def test_a_python_program_runs(monkeypatch, tmp_path, name, needs):
    if missing := [module for module in needs if not importlib.util.find_spec(module)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    monkeypatch.chdir(tmp_path)
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
    done = python(PROGRAMS / f"{name}.py", RELEASED, **no_gpu)
    assert done.code == 0, done.out + done.err


def test_a_cpp_program_compiles_against_a_bundles_header():
    flags = "-std=c++17", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"
    include = f"-I{ROOT}/native/export/bundle/include"
    done = subprocess.run(
        ["c++", *flags, include, PROGRAMS / "using_a_bundle.cpp"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
