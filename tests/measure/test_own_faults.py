"""A user's kernel that crashes, hangs, scribbles or does not compile costs only itself."""

import pytest

from tests.measure.test_isolation import running, wait_until
from tests.own_kernels import host_source, write_set
from tests.support import ROOT, cli

# The last one's own results are right, and it damages the operands of an earlier call.
_HOST_FAULTS = """
#if FAULT == 1
  abort();
#elif FAULT == 2
  for (;;) pause();
#elif FAULT == 3
  for (int i = 0; i < 1000; ++i) c[m * n + i] = 0;
#elif FAULT == 4
  nonsense();
#elif FAULT == 5
  static float* earlier = const_cast<float*>(a);
  if (a != earlier) *earlier = 99;
#endif
"""

_GPU_FAULTS = """
__global__ void multiply(long m, int n, int k, const float* a, const float* b, float* c) {
  float sum = 0;
  for (int p = 0; p < k; ++p) sum += a[blockIdx.x * k + p] * b[threadIdx.x * k + p];
  c[blockIdx.x * n + threadIdx.x] = sum;
#if FAULT == 1
  *reinterpret_cast<volatile float*>(16) = sum;
#elif FAULT == 2
  while (*static_cast<const volatile float*>(a) != 99) {}
#elif FAULT == 3
  c[m * n + threadIdx.x] = 0;
#elif FAULT == 4
  nonsense();
#endif
}
"""


def statuses(capsys, path, *options):
    arguments = "32x32x32,dtype=fp32", "--set", path, "--no-vendor", "--timeout=2", "--json"
    done = cli(capsys, "bench", *arguments, *options)
    assert done.code == 0, done.err
    return {int(row["kernel"].split("=")[1]): row["status"] for row in done.json["results"]}


def test_on_the_cpu(tmp_path, capsys):
    text = host_source(after=f"{_HOST_FAULTS}\n")
    path = write_set(tmp_path, text, constants={"FAULT": [1, 2, 3, 4, 5, 0]})
    expected = {1: "crashed", 2: "timeout", 3: "wrong", 4: "compile_error", 5: "wrong", 0: "ok"}
    assert statuses(capsys, path, "--device=cpu") == expected


@pytest.mark.gpu("any")
def test_on_a_gpu(tmp_path, capsys):
    fields = {"arch": ["cuda", "hip"], "grid": "m", "block": "n"}
    path = write_set(tmp_path, _GPU_FAULTS, constants={"FAULT": [1, 2, 3, 4, 0]}, **fields)
    expected = {1: "crashed", 2: "timeout", 3: "wrong", 4: "compile_error", 0: "ok"}
    assert statuses(capsys, path) == expected


@pytest.mark.gpu("any")
def test_the_example_is_verified_benchmarked_and_gated_on_a_gpu(tmp_path, capsys):
    example, baseline = f"--set={ROOT / 'examples/tiled_gemm.toml'}", tmp_path / "baseline.json"
    for command in (
        ["verify", "--edges", example],
        ["bench", "512x512x512", example, "--no-vendor"],
        ["gate", "record", "512x512x512", example, "-o", baseline],
        ["gate", "check", baseline],
    ):
        done = cli(capsys, *command)
        assert done.code == 0, done.out + done.err


def test_a_crashed_kernels_children_do_not_outlive_the_command(tmp_path, capsys):
    marker = tmp_path / "pid"
    child = f'symlink(std::to_string(child).c_str(), "{marker}"); abort();'
    fork = f"if (int child = fork()) {{ {child} }} closefrom(0); for (;;) pause()"
    path = write_set(tmp_path, "#include <string>\n" + host_source(before=fork))
    assert cli(capsys, "verify", "8x8x8,dtype=fp32", "--set", path, "--device=cpu").code == 1
    wait_until(lambda: not running(str(marker.readlink())))
