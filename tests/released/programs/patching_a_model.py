"""Uses each name of pytorch.md, and the capture of workloads.md.

Usage: python patching_a_model.py, in an empty folder on a machine that shows no GPU.
"""

import subprocess
import sys

import torch

import cktune
import cktune.torch

torch.manual_seed(0)
model, x = torch.nn.Linear(16, 32, bias=False), torch.randn(24, 16)
expected = model(x)

with cktune.capture() as workload:
    model(x)
workload.save("shapes.csv")
problem = cktune.Problem(24, 32, 16, "fp32")
assert workload.problems == {problem: 1}

kernel = cktune.KernelKeyBuilder().dtype("fp32").layout("rcr").tile(48, 64, 32).build("cpu")
bench = "bench", "shapes.csv", "--kernel", kernel.id, "--no-vendor", "-o", "ranking.json"
subprocess.run([sys.executable, "-m", "cktune", *bench], check=True)

assert cktune.torch.patch(model, "ranking.json", problems=(), device=None) is model
torch.testing.assert_close(model(x), expected)
(row,) = cktune.torch.calls(model)
assert isinstance(row, cktune.torch.Calls)
assert (row.problem, row.kernel, row.count, bool(row.reason)) == (problem, kernel.id, 1, True)
assert cktune.torch.unpatch(model) is model

cktune.torch.prepare(cktune.Ranking.load("ranking.json"), problems=workload.problems, device="cpu")
torch.testing.assert_close(cktune.torch.linear(x, model.weight, bias=None), expected)
torch.testing.assert_close(cktune.torch.matmul(x, model.weight.T), expected)
assert kernel.id in {row.kernel for row in cktune.torch.calls()}
assert torch.ops.cktune.linear
assert torch.ops.cktune.matmul
