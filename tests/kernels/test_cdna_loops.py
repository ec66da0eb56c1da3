"""CDNA's main loops: their schedules in real machine code, and their results on the emulator."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product

import pytest

from benchmarks import cdna_schedules
from cktune import Kernel, KernelKeyBuilder, Problem
from cktune.compile.amd_schedule import MainLoop, llvm_tool, main_loop
from cktune.kernels.reflection import describe
from cktune.kernels.tile import banks
from cktune.kernels.tile.geometry import STREAM_K_BLOCKS_PER_UNIT, Geometry
from cktune.model.source import Source
from tests.amd import INSTALL_ROCM, amd_compilers, unavailable
from tests.support import assert_computes, cli

ARCHS = cdna_schedules.ARCHS
PADDED = "fp16_rcr_compv3_cshuffle_intrawave_True_True_True_False"


@pytest.fixture
def llvm_mca():
    amd_compilers("gfx942")
    if not llvm_tool("llvm-mca", "gfx950"):
        unavailable(f"needs a recent llvm-mca: {INSTALL_ROCM}")


compute_bound = cache(cdna_schedules.compute_bound)


def one_of_each_algorithm(arch):
    """The algorithms take types and layouts in turn. benchmarks/cdna_schedules.py checks all."""
    alike = {}
    for key in compute_bound(arch):
        algorithm = key.algorithm
        shape = algorithm.tile, algorithm.warp.m, algorithm.warp.k * key.signature.dtype.size
        kind = algorithm.pipeline, algorithm.scheduler, algorithm.stream_k
        alike.setdefault((shape, kind), []).append(key)
    return [keys[7 * turn % len(keys)] for turn, keys in enumerate(alike.values())]


@pytest.mark.parametrize("arch", ARCHS)
def test_compute_bound_kernels_interleave_and_do_not_spill(arch, llvm_mca):
    jobs = product(amd_compilers(arch), one_of_each_algorithm(arch))
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda job: cdna_schedules.described(*job), jobs))
    assert len(found) >= 12
    for one in found:
        key = one.kernel.key
        assert cdna_schedules.fault_of(one) is None, key.id
        if key.algorithm.stream_k and key.signature.dtype != "fp32":
            assert one.occupancy.blocks_per_unit >= STREAM_K_BLOCKS_PER_UNIT, key.id


@pytest.mark.parametrize("arch", ARCHS)
def test_every_compute_bound_kernel_reads_lds_without_conflicts(arch):
    assert {Geometry(key).read_conflicts() for key in compute_bound(arch)} == {1}


def test_llvm_mca_estimates_meet_their_targets(llvm_mca):
    """Composable Kernel's own 128x128x64 takes 284 cycles."""
    usual, large = (
        describe(Kernel(key)).main_loop.estimate
        for tile in ("128x128x64", "256x128x64")
        for key in compute_bound("gfx942")
        if key.id == f"{PADDED}_{tile}_2x2x1_32x32x16"
    )
    assert 256 <= usual.cycles <= 284
    assert 0.94 <= large.matrix_busy <= 1


@pytest.mark.parametrize("scheduler", ["intrawave", "interwave"])
def test_gfx950_loads_straight_into_lds(scheduler, llvm_mca):
    builder = KernelKeyBuilder().pipeline("compv4").scheduler(scheduler).tile(256, 256, 64)
    described = describe(Kernel(builder.wave(2, 4, 1).build("gfx950")))
    loop = described.main_loop
    assert (loop.letters.count("G"), loop.letters.count("w")) == (8, 0)
    assert (described.resources.spills, 4 * loop.longest_run <= loop.mfmas) == (0, True)


def test_describe_shows_the_schedule_and_calls_the_busy_share_an_estimate(capsys, llvm_mca):
    arguments = "describe", f"{PADDED}_128x128x64_2x2x1_32x32x16", "--arch", "gfx942"
    document = cli(capsys, *arguments, "--json").json
    letters = document["main_loop"]["pattern"].split()
    assert [letters.count(letter) for letter in "MrwGB"] == [32, 16, 8, 8, 2]
    assert document["resources"]["lds_read_conflicts"] == 1
    shown = cli(capsys, *arguments).out
    assert re.search(r"busy \(estimate\): 9\d%", shown)
    assert "none, by a model of 32 banks" in shown


def test_a_run_of_mfmas_continues_across_the_end_of_the_loop():
    loop = MainLoop("MMrrMGBMMM", None)
    assert (loop.pattern, loop.longest_run, loop.mfmas) == ("M*2 r*2 M G B M*3", 5, 6)


def test_code_that_is_not_amds_has_no_main_loop(llvm_mca):
    assert main_loop(b"not a code object", "gfx942") is None


@pytest.mark.parametrize(
    ("access", "swizzle", "ways"),
    [
        (banks.TileAccess(32, 128, 32, 16, 0), (), 8),
        (banks.TileAccess(32, 128, 32, 16, 0), (1, 2, 4), 1),
        (banks.TileAccess(64, 128, 32, 16, 0), (1, 2, 4), 2),  # A swizzle for 32 banks, on 64.
        (banks.TileAccess(32, 128, 32, 8, 0), (1, 2, 4), 2),
    ],
)
def test_the_bank_model_counts_known_conflicts(access, swizzle, ways):
    assert banks.read_conflicts(access, swizzle) == ways


def test_the_kernels_swizzle_is_the_one_that_the_bank_model_judges(tmp_path):
    access = banks.TileAccess(64, 128, 16, 16, 8)
    swizzle = banks.best_swizzle(access)
    printing = f"""
    int main() {{
      for (u32 line = 0; line < 256; ++line) {{
        const auto tile = tile::SwizzledTile<{banks.packed(swizzle)}>{{0}}.below(line / 16 * 16);
        __builtin_printf("%u ", tile.offset(line % 16, 48));
      }}
    }}"""
    source = Source.assemble(
        "tile/shared_tile.h",
        "cpu",
        {"kDepth": 32, "kSharedBytes": 16},
        "using Element = float;\n#define __shared__\n#define __align__(bytes)\n",
        printing,
    )
    text = source.text.replace("__syncwarp();", "")
    command = ["g++", "-std=c++17", "-x", "c++", "-", "-o", tmp_path / "offsets"]
    subprocess.run(command, input=text, text=True, check=True)
    printed = subprocess.run(tmp_path / "offsets", capture_output=True, check=True).stdout.split()
    assert list(map(int, printed)) == [banks.offset(access, swizzle, n, 48) for n in range(256)]


class Pipelined(Kernel):
    """It computes nothing where it would take the loop that has no overlap."""

    def source(self, problem=None):
        text, call = super().source(problem).text, "run_checked(wave, operands, begin, end - 1, k);"
        assert call in text
        return Source(text.replace(call, ""), self.arch)


@pytest.mark.parametrize(
    ("arch", "layout", "pipeline", "scheduler", "wave", "depth"),
    [
        ("gfx942", "rcr", "compv3", "intrawave", (2, 2, 1), 64),
        ("gfx942", "crr", "compv4", "intrawave", (2, 2, 1), 16),
        ("gfx942", "rrr", "compv4", "interwave", (2, 4, 1), 32),
        ("gfx950", "rcr", "compv4", "intrawave", (2, 2, 1), 64),
        ("gfx950", "rcr", "compv4", "interwave", (2, 4, 1), 64),
    ],
)
def test_misaligned_operands_and_the_tail_of_k_stay_in_the_pipeline(
    arch, layout, pipeline, scheduler, wave, depth
):
    builder = KernelKeyBuilder().layout(layout).pipeline(pipeline).scheduler(scheduler)
    kernel = Pipelined(builder.tile(128, 128, depth).wave(*wave).build(arch))
    for m, n, k, offset in [
        (131, 67, 3 * depth + 5, 1),
        (9, 13, 2 * depth, 0),
        (16, 24, depth - 3, 3),
        (136, 8, 3 * depth, 0),
        (130, 70, 2 * depth + 8, 0),
        (8, 9, 8, 0),
    ]:
        problem = Problem(m, n, k, "fp16", layout)
        assert_computes(partial(kernel.run, device=f"emu:{arch}"), problem, offset=offset)
