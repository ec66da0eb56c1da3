import json

import pytest

from cktune import (
    Algorithm,
    InputError,
    Kernel,
    KernelKey,
    KernelKeyBuilder,
    KernelSet,
    Signature,
    fp16_rcr,
)
from cktune.files import shipped
from cktune.kernels.families import served_archs

FP16 = Signature().dtype("fp16").layout("rcr")


def expand(algorithm, signature=FP16, arch="sm90"):
    return KernelSet("test").add(signature, algorithm, arch).expand(arch)


def test_a_preset_derives_the_rest_from_the_tile():
    wide, thin = fp16_rcr(128, 256, 64, "sm90").algorithm, fp16_rcr(16, 128, 64, "sm90").algorithm
    assert (wide.wave, wide.warp, wide.swap) == ((2, 1, 1), (64, 256, 16), False)
    assert (thin.wave, thin.warp, thin.swap) == ((1, 2, 1), (16, 64, 16), True)


def test_a_full_declaration_gives_exactly_its_kernel():
    algorithm = Algorithm().tile(128, 128, 64).wave(2, 1, 1).warp(64, 128, 16)
    (key,) = expand(algorithm.pipeline("tma").scheduler("auto").epilogue("cshuffle"))
    assert key == fp16_rcr(128, 128, 64, "sm90")


def test_wildcards_expand_to_the_legal_keys_only():
    keys = expand(Algorithm().tile(256, -1, 64).swap(False).pipeline("*"))
    widest = {
        p: max(k.algorithm.tile.n for k in keys if k.algorithm.pipeline == p)
        for p in ("tma", "pingpong")
    }
    assert widest == {"tma": 208, "pingpong": 96}


@pytest.mark.parametrize(
    ("algorithm", "rule", "nearest"),
    [
        (Algorithm().tile(128, 100, 64), "multiple of 8", "tile 128x96x64"),
        (Algorithm().tile(256, 256, 64), "256 accumulators", "tile (256x208|208x256)x64"),
        (Algorithm().tile(128, 128, 64).warp(32, 32, 16), "wgmma instruction", "warp 64x128x16"),
        (
            Algorithm().pipeline("pingpong").persistent(False),
            "must be persistent",
            "pipeline tma|persistent True",
        ),
        (Algorithm().scheduler("interwave"), "the scheduler is auto", "scheduler auto"),
        (Algorithm().pad(m=False), "only pad_m True", "pad_m True"),
        (Algorithm().cluster(4, 4), "a cluster holds 8", "cluster (4x2|2x4)x1"),
    ],
)
def test_an_illegal_kernel_is_refused_with_its_rule_and_the_nearest_legal_one(
    algorithm, rule, nearest
):
    with pytest.raises(InputError, match=f"{rule}.* nearest legal one has ({nearest})") as refusal:
        expand(algorithm)
    assert Kernel(KernelKey.parse(str(refusal.value).split()[-1], "sm90")).arch == "sm90"


def test_a_listed_value_that_is_never_legal_is_not_dropped_in_silence():
    with pytest.raises(InputError, match="tile k must be"):
        expand(Algorithm().tile(["128x128x64", "128x128x48"]))


def test_a_kernel_cannot_be_made_from_an_illegal_key():
    with pytest.raises(InputError, match="stages must be"):
        Kernel(fp16_rcr(128, 128, 64, "sm90").replace(stages=99))


def test_a_builder_describes_one_key():
    with pytest.raises(InputError, match="describes 4 kernels"):
        KernelKeyBuilder().layout("*").build("sm90")


@pytest.mark.parametrize("arch", served_archs())
def test_shipped_sets_have_unique_ids_that_parse_back(arch, tmp_path):
    """Of `all`, one type: the whole has a hundred thousand keys for sm90."""
    text = shipped("sets")["all"].read_text().replace('dtype = "*"', 'dtype = "bf16"')
    (path := tmp_path / "all.toml").write_text(text)
    default, everything = (KernelSet.load(name).expand(arch) for name in ("default", path))
    assert 0 < len(default) < len(everything) == len({key.id for key in everything})
    assert all(KernelKey.parse(key.id, arch) == key for key in default + everything[::50])


def test_toml_and_python_files_declare_the_same_set(tmp_path):
    (tmp_path / "a.toml").write_text(
        'dtype = "half"\n[[kernels]]\narch = "sm90"\n'
        'tile = [[128, 128, 64], "64x*x128"]\nSplit-K = [1, 2]\n',
        encoding="utf-8-sig",
    )
    (tmp_path / "a.py").write_text(
        "from cktune import *\n"
        "mine = KernelSet('mine').add(Signature().split_k([1, 2]), "
        "Algorithm().tile(['128x128x64', '64x*x128']))"
    )
    from_toml, from_python = (
        KernelSet.load(tmp_path / name).expand("sm90") for name in ("a.toml", "a.py")
    )
    assert from_toml == from_python
    assert len(from_toml) > 20


def test_a_set_file_reads_the_same_however_it_was_typed(tmp_path):
    def keys(name, text, encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return KernelSet.load(tmp_path / name).expand("gfx942")

    clean = '[[kernels]]\narch = "hip"\ntile = "128x128x64"\nsplit_k = [1, 2]\npad_m = true'
    typed = '[[Kernels]]\r\nArch = "HIP "\r\nTile = "128 X 128 X 64"\r\n"Split K" = [1.0, "2"]\r\n'
    assert keys("b.toml", typed + 'pad-m = "True"', "utf-16") == keys("a.toml", clean) != []
    sizes = {"tile": (128, 128, 64), "warp": (2, 2, 1), "warp_tile": (32, 32, 16)}
    tiles = {f"{n}_{axis}": [s] for n in sizes for axis, s in zip("mnk", sizes[n], strict=True)}
    config = json.dumps({"tile_config": tiles, "trait_config": {"pipeline": ["compv3"]}})
    retyped = config.upper().replace("128", "128.0").replace("64", '"64"')
    assert keys("b.json", retyped, "utf-8-sig") == keys("a.json", config) != []


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("s.toml", "[[kernels]]\ntiel = 1", "Did you mean tile"),
        ("s.toml", "[[kernels]]\ntile = '128x0x64'", "three positive sizes"),
        ("s.toml", "[[kernels]]\ntile = []", "empty list"),
        ("s.toml", "[[kernels]]\nswap = 1", "true or false"),
        ("s.toml", "[[kernels]]\narch = 'sm91'", "Unknown architecture"),
        ("s.toml", "version = 2\n[[kernels]]", "Upgrade cktune"),
        ("s.toml", "name = 'empty'", "declares no kernels"),
        ("s.toml", "[[kernels", "not a valid kernel set"),
        ("s.py", "x = 1\n1 / 0", "line 2: ZeroDivisionError"),
        ("s.py", "x = 1", "declares no kernels"),
    ],
)
def test_a_bad_set_file_is_refused_with_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        KernelSet.load(tmp_path / name)
