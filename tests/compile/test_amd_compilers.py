"""Compiling for AMD GPUs with none present, and reading what comes out."""

import pytest

from cktune.compile import amd_compilers as compilers
from cktune.compile.amd_metadata import kernel_metadata, read_resources
from cktune.errors import CompileError, DeviceError
from cktune.model.arch import Architecture, Backend, architecture
from tests.amd import INSTALL_ROCM, amd_compilers, disassemble, unavailable
from tests.support import python

# The machine numbers in an ELF header's flags, from LLVM's AMDGPU guide.
_MACHINES = {"gfx90a": 0x3F, "gfx942": 0x4C, "gfx950": 0x4F, "gfx1100": 0x41, "gfx1201": 0x4E}

_PRELUDE = """
#define KERNEL(threads) \\
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void
#define THREAD __builtin_amdgcn_workitem_id_x()
"""

_TWO_KERNELS = f"""{_PRELUDE}
KERNEL(64) store(int value, int* out) {{ out[THREAD] = value; }}
KERNEL(256) reverse(float* out) {{
  __attribute__((shared)) float staged[256];
  staged[THREAD] = out[THREAD];
  __builtin_amdgcn_s_barrier();
  out[THREAD] = staged[255 - THREAD];
}}
"""

_INDEXED_ARRAY = f"""{_PRELUDE}
KERNEL(64) pick(int* out, int index) {{
  volatile int values[100];
  values[index] = index;
  out[THREAD] = values[THREAD];
}}
"""

# A block of 1024 threads leaves each 128 registers, and volatile accesses keep their order.
_TOO_MANY_VALUES = f"""{_PRELUDE}
KERNEL(1024) reverse(volatile float* out) {{
  float values[200];
  _Pragma("unroll") for (int i = 0; i < 200; ++i) values[i] = out[THREAD + i];
  _Pragma("unroll") for (int i = 0; i < 200; ++i) out[THREAD + i] = values[199 - i];
}}
"""


@pytest.fixture
def hiprtc():
    try:
        return compilers.Hiprtc(architecture("gfx942"))
    except DeviceError as error:
        unavailable(f"{error} To test it, {INSTALL_ROCM}.")


@pytest.mark.parametrize("arch", _MACHINES)
def test_each_compiler_makes_a_version_5_code_object_for_the_target(arch):
    for compiler in amd_compilers(arch):
        code = compiler.compile(_TWO_KERNELS)
        abi_version, machine = code.binary[8], code.binary[48]
        assert (abi_version + 2, machine) == (5, _MACHINES[arch]), compiler.version
        assert (code.resources.spills, code.resources.shared_bytes) == (0, 1024)
        kernels = {kernel[".name"]: kernel for kernel in kernel_metadata(code.binary)}
        assert code.resources.registers == max(k[".vgpr_count"] for k in kernels.values()) > 0
        assert [argument[".offset"] for argument in kernels["store"][".args"]] == [0, 8]
        assert kernels["store"][".wavefront_size"] == architecture(arch).wave_size
        assert "s_barrier" in disassemble(code.binary, arch)


def test_the_same_text_gives_the_same_bytes():
    for compiler in amd_compilers("gfx942"):
        assert compiler.compile(_TWO_KERNELS) == compiler.compile(_TWO_KERNELS), compiler.version


def test_spills_and_scratch_are_both_reported_as_spills():
    for compiler in amd_compilers("gfx942"):
        spilling = compiler.compile(_TOO_MANY_VALUES)
        (kernel,) = kernel_metadata(spilling.binary)
        assert spilling.resources.spills == kernel[".vgpr_spill_count"] >= 200 - 128
        indexing = compiler.compile(_INDEXED_ARRAY)
        (kernel,) = kernel_metadata(indexing.binary)
        assert (kernel[".vgpr_spill_count"], indexing.resources.spills >= 100) == (0, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('#line 7 "tile/gemm.hip"\nint x = missing;', "^tile/gemm.hip:7:.*undeclared identifier"),
        (_TWO_KERNELS.replace("staged[256]", "staged[20000]"), "local memory .* exceeds limit"),
        (_PRELUDE, "no kernel"),
    ],
    ids=["syntax", "too much LDS", "no kernel"],
)
def test_a_failure_says_why(text, message):
    for compiler in amd_compilers("gfx942"):
        with pytest.raises(CompileError, match=message):
            compiler.compile(text)


def test_what_is_not_a_code_object_is_refused():
    pytest.importorskip("elftools", reason="needs the amd-compiler extra")
    with pytest.raises(CompileError, match="cannot be read"):
        read_resources(b"not an ELF file")


def test_hiprtc_is_preferred_and_names_its_release(hiprtc):
    assert compilers.amd_compiler(architecture("gfx942")).version == hiprtc.version
    assert hiprtc.version.startswith("hiprtc ")
    assert ", clang " in hiprtc.version


def test_hiprtc_is_never_given_a_target_that_would_crash_it(hiprtc, monkeypatch):
    with pytest.raises(DeviceError, match="does not know gfx999"):
        compilers.Hiprtc(Architecture("gfx999", "", Backend.HIP))
    monkeypatch.setattr(compilers, "_hiprtc_version", lambda: ((6, 3), "hiprtc 6.3"))
    with pytest.raises(DeviceError, match="does not know gfx950"):
        compilers.Hiprtc(architecture("gfx950"))


def test_with_no_compiler_the_error_names_the_extra():
    done = python(
        "-c",
        "import sys; sys.modules.update(hip=None, ziglang=None)\n"
        "from cktune.compile.compilers import compiler_for; compiler_for('gfx942')",
    )
    last_line = done.err.splitlines()[-1]
    assert "DeviceError: No compiler for gfx942" in last_line
    assert 'pip install ".[amd-compiler]"' in last_line
