"""The static gate, on real compilations."""

import json

import pytest

from cktune.compile.amd_schedule import llvm_tool
from tests.amd import INSTALL_ROCM, amd_compilers, unavailable
from tests.own_kernels import need_toolchain, write_set
from tests.support import cli

_KERNEL = """
using Sums = __attribute__((vector_size(16))) float;
__global__ void multiply(long m, int n, int k, const float* a, const float* b, float* c) {{
  __shared__ float staged[{shared}];
  staged[threadIdx.x] = a[k];
  __syncthreads();
  Sums sums = {{b[m]}};
  {work};
  c[0] = sums[0] + staged[n];
}}
"""
_MFMA = "sums = __builtin_amdgcn_mfma_f32_16x16x4f32(a[0], b[0], sums, 0, 0, 0)"
_SPILL = "volatile float kept[64]; kept[n] = 1; sums[0] += kept[k]"


def edit(folder, shared=256, work=_MFMA, **fields):
    text = _KERNEL.format(shared=shared, work=work)
    return write_set(folder, text, "mine.hip", grid=1, block=256, **fields)


def test_each_kind_of_loss_fails_and_a_gain_does_not(tmp_path, capsys):
    need_toolchain("gfx90a")
    baseline, options = tmp_path / "static.json", ("--static", "--arch=gfx90a")
    recorded = cli(
        capsys, "gate", "record", *options, "--set", edit(tmp_path, 4096), "-o", baseline
    )
    assert recorded.code == 0, recorded.err
    for change, code, verdict, reason in [
        ({"shared": 4096}, 0, "same", ""),
        ({}, 0, "better", "occupancy went from 4 to 8"),
        ({"shared": 8192}, 1, "worse", "occupancy went from 4 to 2"),
        ({"work": ""}, 1, "worse", "matrix instruction went from MFMA to none"),
        ({"work": f"{_MFMA}; {_SPILL}"}, 1, "worse", "spilled registers went from 0"),
        ({"work": "nonsense()"}, 1, "broken", "no longer compiles"),
        ({"name": "renamed"}, 1, "worse", "no longer exists"),
    ]:
        edit(tmp_path, **change)
        done = cli(capsys, "gate", "check", baseline, *options, "--json")
        (result,) = done.json["results"]
        assert (done.code, result["verdict"]) == (code, verdict), change
        assert reason in (result["reason"] or "")


@pytest.mark.parametrize(("arch", "instruction"), [("gfx942", "MFMA"), ("gfx1100", "WMMA")])
def test_a_shipped_kernel_needs_no_gpu(tmp_path, capsys, arch, instruction):
    amd_compilers(arch)
    listed = cli(capsys, "list", "--arch", arch, "--dtype=fp16", "--layout=rcr").out.split()
    baseline, options = tmp_path / "static.json", ("--static", "--arch", arch)
    done = cli(capsys, "gate", "record", *options, "--kernel", listed[1], "-o", baseline, "--json")
    assert done.json["kernels"][0]["matrix_instruction"] == instruction
    done = cli(capsys, "gate", "check", baseline)
    assert (done.code, "passed (1 same)" in done.out) == (0, True)
    assert cli(capsys, "gate", "check", baseline, "--static", "--arch=gfx90a").code == 4


def test_a_worse_main_loop_fails_and_a_baseline_without_one_still_checks(tmp_path, capsys):
    amd_compilers("gfx942")
    if not llvm_tool("llvm-mca", "gfx942"):
        unavailable(f"needs a recent llvm-mca: {INSTALL_ROCM}")
    name = "fp16_rcr_compv3_cshuffle_intrawave_True_True_True_False_128x128x16_2x2x1_16x16x16"
    baseline = tmp_path / "static.json"
    cli(capsys, "gate", "record", "--static", "--arch=gfx942", "--kernel", name, "-o", baseline)
    document = json.loads(baseline.read_text())
    today = document["kernels"][name]
    run, busy = today["longest_mfma_run"], today["estimated_matrix_busy"]
    assert (document["version"], today["lds_read_conflicts"], run > 1) == (1, 2, True)
    for recorded, verdict, reason in [
        (today, "same", ""),
        (dict(list(today.items())[:5]), "same", ""),
        (today | {"longest_mfma_run": run - 1}, "worse", "longest run of MFMAs"),
        (today | {"lds_read_conflicts": 1}, "worse", "from 1-way to 2-way"),
        (today | {"estimated_matrix_busy": busy + 0.02}, "worse", "estimated busy share"),
        (today | {"estimated_matrix_busy": busy + 0.005}, "same", ""),
        (today | {"estimated_matrix_busy": busy - 0.02}, "better", "estimated busy share"),
    ]:
        baseline.write_text(json.dumps(document | {"kernels": {name: recorded}}))
        done = cli(capsys, "gate", "check", baseline, "--json")
        (result,) = done.json["results"]
        assert (done.code, result["verdict"]) == (int(verdict == "worse"), verdict), recorded
        assert reason in (result["reason"] or "")
