"""The static gate, on real compilations."""

import pytest

from tests.amd import amd_compilers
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
