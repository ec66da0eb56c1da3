import pytest

from cktune import InputError, Kernel, KernelSet, fp16_rcr
from cktune.compile import cache
from cktune.kernels.families import served_archs, space_for
from cktune.kernels.reflection import instance_of, parse_instance, read_instance
from cktune.kernels.sampling import covering_sample
from cktune.model.arch import architecture
from tests.amd import amd_compilers
from tests.support import CPU, cli, cpu_kernel

CK_ID = "fp16_rcr_compv3_cshuffle_intrawave_True_True_True_False_128x128x64_2x2x1_32x32x16"


def test_no_two_kernels_share_an_instance_string_and_each_parses_back():
    keys = [key for arch in served_archs() for key in KernelSet.load("default").expand(arch)]
    assert [parse_instance(instance_of(key)) for key in keys] == keys


@pytest.mark.parametrize("arch", [CPU, "sse2" if CPU != "neon" else "neon"])
def test_cpu_kernels_spell_their_keys(arch):
    for key in covering_sample(space_for(arch, "packed"), 4):
        assert read_instance(cache.compiled(Kernel(key).source())) == instance_of(key)


@pytest.mark.parametrize(
    "damage",
    [
        lambda s: s[:-1],
        lambda s: s.replace(",split_k=1", ""),
        lambda s: s.replace("warp=", "wrap="),
        lambda s: s.replace("gfx942", "gfx9"),
    ],
)
def test_a_damaged_instance_string_is_refused(damage):
    with pytest.raises(InputError, match="not an instance string"):
        parse_instance(damage(instance_of(fp16_rcr(128, 128, 64, "gfx942"))))


@pytest.mark.parametrize(
    ("arch", "waves", "registers", "shared", "expected"),
    [
        ("gfx942", 4, 129, 16384, {"wave slots": 8, "registers": 3, "shared memory": 4}),
        ("gfx1100", 8, 97, 32768, {"wave slots": 8, "registers": 6, "shared memory": 4}),
        ("sm90", 12, 168, 232448, {"wave slots": 5, "registers": 1, "shared memory": 1}),
    ],
)
def test_occupancy_follows_the_allocation_rules(arch, waves, registers, shared, expected):
    assert architecture(arch).unit.resident_blocks(waves, registers, shared) == expected


def test_describe_needs_no_gpu(capsys):
    amd_compilers("gfx942")
    described = cli(capsys, "describe", CK_ID, "--arch", "gfx942", "--json").json
    resources = described["resources"]
    assert (described["id"], parse_instance(described["instance"]).id) == (CK_ID, CK_ID)
    assert (resources["shared_bytes"], resources["spills"], resources["registers"] > 64) == (
        32768,
        0,
        True,
    )
    assert "shared memory" in resources["occupancy"]["limited_by"]
    tree = cli(capsys, "describe", described["instance"]).out
    assert all(text in tree for text in (CK_ID, "2 x MFMA 32x32x8", "Limited by", "└──"))
    assert (
        cli(capsys, "describe", described["instance"], "--brief").out == described["brief"] + "\n"
    )


def test_diff_shows_only_what_differs(capsys):
    amd_compilers("gfx942")
    arguments = "describe", CK_ID, "--arch", "gfx942", "--diff", CK_ID.replace("compv3", "compv4")
    differences = cli(capsys, *arguments, "--json").json["differences"]
    assert differences["Shared memory (LDS)"] == ["32,768 bytes", "65,536 bytes"]
    assert ("Pipeline" in cli(capsys, *arguments).out, "Block tile" in differences) == (True, False)


def test_source_is_what_gets_compiled_and_a_cpu_kernel_has_no_register_count(capsys):
    kernel = cpu_kernel()
    assert (
        cli(capsys, "describe", kernel.id, "--arch", "cpu", "--source").out == kernel.source().text
    )
    assert (
        cli(capsys, "describe", kernel.id, "--arch", "cpu", "--json").json["resources"]["registers"]
        is None
    )
