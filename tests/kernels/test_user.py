"""Kernels from the user's own source."""

import numpy as np
import pytest

from cktune import (
    CompileError,
    Dispatcher,
    InputError,
    Kernel,
    KernelSet,
    Priority,
    Problem,
    Registry,
)
from cktune.compile import cache
from cktune.kernels.reflection import describe
from tests.own_kernels import host_source, need_toolchain, write_set
from tests.support import CPU, ROOT, assert_computes, cli

PROBLEM = Problem(12, 10, 8, "fp32")
EXAMPLE = ROOT / "examples/tiled_gemm.toml"


def kernels(path, arch=CPU):
    return [Kernel(key) for key in KernelSet.load(path).expand(arch)]


def test_constants_make_the_ids_and_constraints_thin_them(tmp_path, capsys):
    path = write_set(
        tmp_path,
        constants={"UNROLL": [2, 4, 16], "FAST": [False, True]},
        constraints=["UNROLL < 16 or FAST", "k % UNROLL == 0"],
    )
    rows = cli(capsys, "list", "--set", path, "--problem", "8x8x6,dtype=fp32", "--json").json
    assert {
        row["id"].removeprefix("user_multiply_fp32_rcr_"): row["reason"] for row in rows["kernels"]
    } == {
        "FAST=false_UNROLL=2": None,
        "FAST=false_UNROLL=4": "it needs k % UNROLL == 0",
        "FAST=true_UNROLL=2": None,
        "FAST=true_UNROLL=4": "it needs k % UNROLL == 0",
        "FAST=true_UNROLL=16": "it needs k % UNROLL == 0",
    }


@pytest.mark.parametrize("field", [{"alpha": 2}, {"beta": 1}, {"batch": 2}, {"lda": 16}])
def test_a_kernel_declines_what_it_is_never_told(tmp_path, field):
    (kernel,) = kernels(write_set(tmp_path, constraints=["lda % 8 == 0"]))
    assert f"not given {next(iter(field))}" in kernel.why_not(Problem(8, 8, 8, "fp32", **field))


def test_it_outranks_the_shipped_kernels_and_survives_the_export(tmp_path):
    registry = Registry()
    registry.register_set("default", CPU)
    registry.register_set(write_set(tmp_path, constants={"UNUSED": [1, 2]}), CPU)
    copy = Registry.from_json(registry.export_json())
    assert [(k.id, p) for k, p in copy.entries()] == [(k.id, p) for k, p in registry.entries()]
    assert copy.entries()[0][1] is Priority.HIGH
    dispatcher = Dispatcher(copy)
    assert dispatcher.explain(PROBLEM).source == "priority"
    assert_computes(dispatcher.run, PROBLEM)
    assert dispatcher.explain(Problem(8, 8, 8, "fp32", beta=1)).source == "first_fit"


def test_it_is_ranked_and_then_dispatched_once_its_set_is_loaded(tmp_path, capsys):
    path, ranking = write_set(tmp_path), tmp_path / "ranking.json"
    options = "12x10x8,dtype=fp32", "--device=cpu", "--no-vendor"
    done = cli(capsys, "bench", *options, "--set", path, "-o", ranking)
    assert (done.code, "user_multiply_fp32_rcr" in done.out) == (0, True)
    with pytest.warns(UserWarning, match="not loaded|own choice") as warned:
        Dispatcher.from_ranking(ranking).select_kernel(PROBLEM)
    assert "kernel set is not loaded" in str(warned[0].message)
    Registry.default().register_set(path, CPU)
    assert Dispatcher.from_ranking(ranking).explain(PROBLEM).source == "exact"
    picked = cli(capsys, "select", options[0], "--ranking", ranking, "--set", path, "--json")
    assert picked.json["selections"][0]["kernel"] == "user_multiply_fp32_rcr"


def test_an_edit_to_an_included_header_is_compiled(tmp_path, monkeypatch):
    (tmp_path / "my headers").mkdir()
    header = tmp_path / "my headers/scale.h"
    text = "#include <scale.h>\n" + host_source(after="c[0] = kValue + EXTRA + STEP")
    (tmp_path / "mine.cpp").write_text(text)
    monkeypatch.chdir(tmp_path)
    declared = KernelSet("mine").add_source(
        "mine.cpp",
        entry="multiply",
        dtype=np.float32,
        layout="rcr",
        arguments=["int64(m)", "n", "k", "a", "b", "c"],
        constants={"STEP": 100},
        include_dirs=["my headers"],
        flags="-DEXTRA=10",
    )
    a, c = np.ones((1, 1), np.float32), np.zeros((1, 1), np.float32)
    for value in (1, 2):
        header.write_text(f"constexpr int kValue = {value};")
        kernel = Kernel(*declared.expand(CPU))
        assert cache.lookup(kernel.source()) is None
        kernel.run(a, a, c, Problem(1, 1, 1, "fp32"))
        assert (c[0, 0], bool(cache.lookup(kernel.source()))) == (110 + value, True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"arguments": ["m", "n", "k", "a", "b", "c"]}, "argument 1 does not fit: it is int32"),
        ({"arguments": ["long(m)", "n", "a", "k", "b", "c"]}, "argument 3 .* the pointer a"),
        ({"arguments": ["long(m)", "n", "k", "a", "b", "c", "k"]}, "does not take 7 arguments"),
        ({"entry": "absent"}, "absent"),
        ({"constants": {"TILE": 16}}, "the source redefines TILE"),
    ],
)
def test_a_recipe_that_contradicts_the_source_does_not_compile(tmp_path, fields, message):
    (kernel,) = kernels(write_set(tmp_path, "#define TILE 8\n" + host_source(), **fields))
    with pytest.raises(CompileError, match=message):
        cache.compiled(kernel.source())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"source": "absent.cpp"}, "does not exist"),
        ({"layout": None}, "needs `layout`"),
        ({"constant": {}}, "Did you mean constants"),
        ({"constants": {"TILE": "1; abort()"}}, "whole numbers, booleans or words"),
        ({"constants": {"k": 1}}, "cannot name a constant"),
        ({"constraints": "K > 1"}, "Did you mean k"),
        ({"constants": {"T": 1}, "constraints": "T > 1"}, "leave no value"),
        ({"arguments": ["a", "b"]}, 'lacks "c"'),
        ({"grid": 4, "block": 4}, "called once"),
        ({"flags": "-O3 -gencode arch=compute_90,code=sm_90"}, "cktune sets the target"),
        ({"alignment": 24}, "power of two"),
        ({"name": "my kernel"}, "letters, digits"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        kernels(write_set(tmp_path, **fields))


def test_two_sources_cannot_share_an_id(tmp_path, capsys):
    sets = [f"--set={write_set(tmp_path, file=name)}" for name in ("one.cpp", "two.cpp")]
    done = cli(capsys, "list", *sets, "--arch", CPU)
    assert (done.code, "Give each a `name`" in done.err) == (2, True)


@pytest.mark.parametrize(("arch", "shared_bytes"), [("sm90", 2176), ("gfx90a", 2176)])
def test_the_example_compiles_with_the_vendors_own_headers(arch, shared_bytes):
    need_toolchain(arch)
    kernel = kernels(EXAMPLE, arch)[1]
    described = describe(kernel)
    assert (described.instance, described.threads) == ("tiled_gemm<16>", 256)
    assert described.shared_bytes == shared_bytes
    assert cache.compiled(kernel.source()).symbol.startswith("_Z10tiled_gemmILi16EE")
    (launch,) = kernel.plan(Problem(100, 40, 8)).launches
    assert (launch.blocks, launch.blocks_yz, launch.threads_yz) == (3, (7, 1), (16, 1))
    assert "its grid would be" in kernel.why_not(Problem(2**21, 8, 8))


_PROGRAM = """
#include <cuda_fp16.h>
#include <mma.h>
#include <iostream>
using namespace nvcuda::wmma;
__device__ __noinline__ void step(fragment<accumulator, 16, 16, 16, float>& z,
                                  const fragment<matrix_a, 16, 16, 16, half, row_major>& x,
                                  const fragment<matrix_b, 16, 16, 16, half, col_major>& y) {
  mma_sync(z, x, y, z);
}
template <bool kMatrix>
static __global__ void multiply(const half* a, const half* b, float* c, half scale) {
  if (!kMatrix) { *c = __half2float(*a * *b * scale); return; }
  fragment<matrix_a, 16, 16, 16, half, row_major> x;
  fragment<matrix_b, 16, 16, 16, half, col_major> y;
  fragment<accumulator, 16, 16, 16, float> z;
  fill_fragment(z, 0), load_matrix_sync(x, a, 16), load_matrix_sync(y, b, 16);
  step(z, x, y), store_matrix_sync(c, z, 16, mem_row_major);
}
int main() {
  multiply<true><<<1, 32>>>(nullptr, nullptr, nullptr, 1);
  std::cout << cudaDeviceSynchronize();
}
"""


def test_a_whole_cuda_program_serves_unedited_and_only_its_entry_counts(tmp_path):
    need_toolchain("sm90")
    path = write_set(
        tmp_path,
        _PROGRAM,
        "program.cu",
        entry="multiply<MATRIX>",
        dtype="fp16",
        out_dtype="fp32",
        constants={"MATRIX": [False, True]},
        arguments=["a", "b", "c", "half(alpha)"],
        grid=1,
        block=32,
    )
    found = [describe(kernel).resources for kernel in kernels(path, "sm90")]
    # The call passes its fragments through local memory.
    assert [(r.matrix_instruction, r.spills > 0) for r in found] == [
        (None, False),
        ("mma.sync", True),
    ]


def test_every_source_of_a_host_kernel_is_watched(tmp_path):
    (helper := tmp_path / "helper.cpp").write_text("int helper() { return 1; }")
    (kernel,) = kernels(write_set(tmp_path, flags=[str(helper)]))
    for edited in (helper, tmp_path / "mine.cpp"):
        cache.compiled(kernel.source())
        assert cache.lookup(kernel.source())
        edited.write_text(edited.read_text() + "\n")
        assert cache.lookup(kernel.source()) is None


def test_the_user_provider_needs_a_set(capsys):
    outcome = cli(capsys, "list", "--provider", "user")
    assert (outcome.code, "Name it with --set" in outcome.err) == (2, True)
