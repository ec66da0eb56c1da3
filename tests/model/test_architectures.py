"""Architectures' profiles, and the names that find them."""

import pytest

from cktune import InputError, Kernel, fp16_rcr
from cktune.compile import cache
from cktune.compile.amd_dies import with_dies
from cktune.model.arch import architecture, architectures
from tests.amd import amd_compilers, disassemble
from tests.support import cli


def test_a_product_names_one_architecture_however_it_is_spelled():
    for arch in architectures().values():
        assert all(architecture(product) is arch for product in arch.products)
    spellings = "mi300x", "AMD Instinct MI300X", "NVIDIA H100", "rx-7800-xt", "GeForce RTX 4090"
    found = [architecture(name).name for name in spellings]
    assert found == ["gfx942", "gfx942", "sm90", "gfx1101", "sm89"]
    for unknown in ("", "AMD", "MI100"):
        with pytest.raises(InputError, match="Unknown architecture"):
            architecture(unknown)


def test_arch_takes_a_product(capsys):
    assert cli(capsys, "select", "64x64x64", "--arch=MI300X", "--json").json["arch"] == "gfx942"


def test_a_profile_inherits_what_it_does_not_state():
    small, base = architecture("gfx1102"), architecture("gfx1100")
    assert (small.unit.registers_per_lane, base.unit.registers_per_lane) == (1024, 1536)
    assert (small.unit.shared_bytes, small.instructions) == (131072, base.instructions)


@pytest.mark.parametrize("arch", ["gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200"])
def test_an_inheriting_architecture_compiles_to_wmma_with_no_spills(arch):
    amd_compilers(arch)
    code = cache.compiled(Kernel(fp16_rcr(64, 64, 32, arch)).source())
    assert "v_wmma_f32_16x16x16_f16" in disassemble(code.binary, arch)
    assert not code.resources.spills


def test_dies_follow_the_product_and_its_partition():
    units = {"MI300X": 304, "MI300A": 228, "MI308X": 80, "DPX": 152, "CPX": 38}
    assert [architecture("gfx942").dies_with(count) for count in units.values()] == [8, 6, 4, 4, 1]


def test_a_tile_kernel_reads_its_dies_from_a_variable_that_can_be_overwritten():
    source = Kernel(fp16_rcr(64, 64, 32, "gfx942")).source()
    for compiler in amd_compilers("gfx942"):
        code = compiler.compile(source.text)
        pairs = zip(code.binary, with_dies(code, 6).binary, strict=True)
        assert [(old, new) for old, new in pairs if old != new] == [(8, 6)]
        # Had the compiler folded the value, nothing would take the variable's address.
        assert "s_getpc_b64" in disassemble(code.binary, "gfx942")
