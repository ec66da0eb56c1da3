import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from cktune import InputError, Kernel, KernelSet, Priority, Registry, fp16_rcr
from tests.support import cpu_kernel

KEY = fp16_rcr(128, 256, 64, "sm90")


def test_only_a_higher_priority_replaces_a_duplicate():
    registry = Registry()
    attempts = [
        ("a", Priority.NORMAL),
        ("b", Priority.NORMAL),
        ("c", Priority.LOW),
        ("d", Priority.HIGH),
    ]
    assert [registry.register_kernel(Kernel(KEY, name), p) for name, p in attempts] == [
        True,
        False,
        False,
        True,
    ]
    assert (registry.count(), registry.lookup(KEY).name, registry.lookup(KEY.id).name) == (
        1,
        "d",
        "d",
    )
    assert registry.lookup("absent") is None


def test_named_registries_are_shared_and_separate():
    assert Registry.default() is Registry.named("default") is not Registry.named("other")


def test_filters_and_clear():
    registry = Registry()
    for arch in ("avx2", "sse2"):
        registry.register_kernel(cpu_kernel(tile=(48, 16, 32), arch=arch))
    registry.register_kernel(Kernel(KEY))
    assert [
        kernel.arch for kernel in registry.filter(lambda k: k.key.signature.dtype == "fp16")
    ] == ["sm90"]
    assert (registry.filter_by_arch("avx2"), [kernel.arch for kernel in registry]) == (2, ["avx2"])
    registry.clear()
    assert len(registry) == 0


def test_threads_that_race_to_register_each_win_exactly_once():
    registry, kernels = (
        Registry(),
        [Kernel(key) for key in KernelSet.load("default").expand("sm90")],
    )

    def register_all(_):
        return sum(registry.register_kernel(k) for k in kernels), len(registry.filter(bool))

    with ThreadPoolExecutor(8) as pool:
        won, seen = zip(*pool.map(register_all, range(8)), strict=True)
    assert (sum(won), set(seen)) == (len(kernels), {len(kernels)})


def test_the_export_follows_ck_and_reads_back_whole(tmp_path):
    registry = Registry("mine")
    registry.register_kernel(Kernel(KEY, 'a "name"'), Priority.HIGH)
    registry.register_set("default", "sm90")
    registry.export_json_to_file(tmp_path / "r.json")
    document = json.loads((tmp_path / "r.json").read_text())
    first = document["kernels"][0]
    assert document["metadata"].keys() == {
        "timestamp",
        "registry_name",
        "total_kernels",
        "export_version",
    }
    assert {sum(counts.values()) for counts in document["statistics"].values()} == {len(registry)}
    assert "row_major_col_major_row_major" in document["statistics"]["by_layout"]
    assert (first["identifier"], first["gfx_arch"], first["signature"]["layout_b"]) == (
        KEY.id,
        "sm90",
        "col_major",
    )
    assert (first["algorithm"]["tile_shape"], first["algorithm"]["block_size"]) == (
        {"m": 128, "n": 256, "k": 64},
        384,
    )
    again = Registry.from_json_file(tmp_path / "r.json")
    assert again.name == "mine"
    assert [(k.key, k.name, p) for k, p in again.entries()] == [
        (k.key, k.name, p) for k, p in registry.entries()
    ]


def test_statistics_appear_only_when_wanted_and_not_empty():
    registry = Registry()
    assert "statistics" not in json.loads(registry.export_json())
    registry.register_kernel(Kernel(KEY))
    assert "statistics" not in json.loads(registry.export_json(statistics=False))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"m": 128', '"m": 64', "contradicts the id"),
        ('"version": 1', '"version": 9', "Upgrade"),
        ('"kernels"', '"k"', "lacks"),
    ],
)
def test_a_damaged_export_is_refused(old, new, message):
    registry = Registry()
    registry.register_kernel(Kernel(KEY))
    with pytest.raises(InputError, match=message):
        Registry.from_json(registry.export_json().replace(old, new))
