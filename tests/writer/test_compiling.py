"""The GPU languages through the real compilers, and the scalar function for epilogues."""

import importlib.util
import re
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from cktune import DeviceError, GpuBuffer
from cktune.compile import cache
from cktune.compile.compilers import compiler_for
from cktune.model.formula import Formula
from cktune.model.plan import Launch, Pointer
from cktune.model.source import Source, prelude
from cktune.runtime.discovery import open_device
from cktune.writer import elementwise
from cktune.writer.languages import scalar_function
from tests.amd import amd_compilers, disassemble, unavailable
from tests.formula_reference import evaluate
from tests.support import CPU
from tests.writer.places import GPU
from tests.writer.samples import random_problem

EVERYTHING = (
    "gelu(a) + erf(b) * tanh(c) - log(a) / sqrt(b) + floor(a) * round(b) + elu(a, 1) + silu(c)"
    " + select(a < b, hard_swish(c), fast_gelu(c)) + leaky_relu(relu(abs(a)), b)"
)
EPILOGUE = Formula.parse("gelu(acc + bias) * d0")


def nvrtc(arch="sm90"):
    try:
        return compiler_for(arch)
    except DeviceError as error:
        unavailable(f"needs NVRTC: {error}")


def sass(text, folder):
    """How often each instruction occurs in the code for an H100."""
    (folder / "kernel.cubin").write_bytes(nvrtc().compile(text).binary)
    roots = importlib.util.find_spec("nvidia").submodule_search_locations
    if not (found := [path for root in roots for path in Path(root).glob("*/bin/nvdisasm")]):
        unavailable("needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    listing = subprocess.check_output([found[0], "-c", folder / "kernel.cubin"], text=True)
    names = re.findall(r"/\*[0-9a-f]{4}\*/ +(?:@\S+ )?([\w.]+)", listing)
    return Counter(name for name in names if name != "NOP")


def sample_kernels():
    for result in ("fp16", "bf16", "int8"):
        yield elementwise(EVERYTHING, dtypes={"a": "fp16", "b": "bf16", "out": result}, vector=2)
    yield from (random_problem(seed)[1] for seed in range(3))


@pytest.mark.parametrize("arch", ["sm80", "sm90"])
def test_printed_cuda_compiles_alone(arch):
    for kernel in sample_kernels():
        assert nvrtc(arch).compile(kernel.code("cuda")).resources.spills == 0


@pytest.mark.parametrize(("arch", "kernels"), [("gfx942", slice(4)), ("gfx1100", slice(1))])
def test_hip_compiles(arch, kernels):
    for compiler in amd_compilers(arch):
        for kernel in list(sample_kernels())[kernels]:
            is_bare = "zig" in compiler.version
            text = kernel.source(arch).text if is_bare else kernel.code("hip")
            assert compiler.compile(text).resources.spills == 0


def test_printed_cpp_compiles_alone():
    kernel = next(sample_kernels())
    assert kernel.name.encode() in compiler_for(CPU).compile(kernel.code("cpp")).binary


@pytest.mark.parametrize(("dtype", "tile"), [("fp32", 1), ("fp32", 4), ("bf16", 2)])
def test_contiguous_tensors_move_16_bytes_at_a_time(tmp_path, dtype, tile):
    kernel = elementwise("exp(a + b)", (512, 512, 512), dtype, tile=tile)
    counts = sass(kernel.source("sm90").text, tmp_path)
    memory = {name: count for name, count in counts.items() if re.match("LDG|STG|LDL|STL", name)}
    assert memory == {"LDG.E.128.CONSTANT": 2 * tile, "STG.E.128": tile}
    assert not [name for name in counts if name.startswith("ISETP")]
    if dtype == "fp32":
        indexing = sum(n for name, n in counts.items() if re.match("I|LEA|SHF|LOP", name))
        assert indexing <= 8

    code = amd_compilers("gfx942")[0].compile(kernel.source("gfx942").text)
    memory = Counter(
        re.findall(r"\b(?:global|flat|scratch)_\w+", disassemble(code.binary, "gfx942"))
    )
    assert memory == {"global_load_dwordx4": 2 * tile, "global_store_dwordx4": tile}


def epilogue_source(formula, target):
    """As a GEMM family would use it: in the portable dialect, beside another such function."""
    operands = ", ".join(f"in[{64 * index} + i]" for index in range(len(formula.names)))
    text = f"""
{prelude("common/conversions.h")}
{scalar_function(formula, "epilogue")}
{scalar_function(Formula.parse("gelu(x)"), "other")}
CKTUNE_KERNEL_OF(64) probe(const float* in, float* out) {{
#if defined(CKTUNE_HOST)
  for (int i = 0; i < 64; ++i)
#else
  const int i = thread_index();
#endif
  out[i] = epilogue({operands});
}}
CKTUNE_EXPORT(probe)
"""
    return Source(text, target)


@pytest.mark.parametrize("place", ["cpu", "emu:gfx942", "emu:sm89", GPU])
def test_the_scalar_function_agrees_with_the_reference(place):
    device = open_device(place)
    values = np.random.default_rng(0).uniform(-4, 4, (3, 64)).astype(np.float32)
    code = cache.compiled(epilogue_source(EPILOGUE, device.target))
    source, out = GpuBuffer.from_host(values, device), GpuBuffer(256, device)
    launch = device.bind(code, Launch("probe", 1, 64, (Pointer(0), Pointer(1))))
    launch([source.address, out.address], 0)
    expected = evaluate(EPILOGUE, dict(zip(EPILOGUE.names, values, strict=True)))
    np.testing.assert_allclose(out.copy_to_host(np.empty(64, np.float32)), expected, 1e-6, 2e-6)


def test_a_gelu_epilogue_takes_one_special_function_and_no_branch(tmp_path):
    plain, fused = (
        sass(epilogue_source(formula, "sm90").text, tmp_path)
        for formula in (Formula.parse("(acc + bias) * d0"), EPILOGUE)
    )
    added = fused - plain
    assert [name for name in added if re.match("MUFU|BRA|CALL", name)] == ["MUFU.EX2"]
    assert added.total() <= 11
    for compiler in amd_compilers("gfx942"):
        assert compiler.compile(epilogue_source(EPILOGUE, "gfx942").text).resources.spills == 0
