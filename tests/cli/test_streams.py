"""A standard stream that cannot be written is never a traceback, nor a gate's verdict."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import RELEASED, ROOT

RANKING = str(RELEASED / "cpu.json")
PASSING_GATE = "compare", RANKING, RANKING, "--threshold=900%"
FULL = Path("/dev/full")
needs_full_device = pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")


def run(arguments, stdout, stderr=subprocess.PIPE):
    command = [sys.executable, "-m", "cktune", *arguments]
    return subprocess.run(command, stdout=stdout, stderr=stderr, text=True, cwd=ROOT, timeout=120)


@needs_full_device
@pytest.mark.parametrize(
    "arguments", [PASSING_GATE, (*PASSING_GATE, "--json"), ("write", "a + b"), ("--help",)]
)
def test_a_full_standard_output_exits_2_with_one_message(arguments):
    with FULL.open("w") as full:
        done = run(arguments, full)
    message = "Error: Cannot write to standard output: No space left on device.\n"
    assert (done.returncode, done.stderr) == (2, message)


def test_a_closed_pipe_ends_quietly_with_the_shells_code_for_it():
    reader, writer = os.pipe()
    os.close(reader)
    done = run(PASSING_GATE, writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


@needs_full_device
def test_a_full_standard_error_costs_only_the_messages():
    with FULL.open("w") as full:
        done = run([*PASSING_GATE, "--accept=nothing"], subprocess.PIPE, full)
    assert (done.returncode, "passed" in done.stdout) == (0, True)
