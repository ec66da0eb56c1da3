"""Two real CK Tile instances, compiled and then launched on the stand-in HIP runtime."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from cktune import Problem, Ranking
from cktune.compile.compilers import compiler_for
from cktune.measure.compiler_pool import compile_all
from cktune.providers.registry import resolve
from cktune.runtime.discovery import resolve_arch
from tests.amd import amd_compilers, disassemble
from tests.providers.ck.installation import forget_installation, link_installation
from tests.runtime import hip_stand_in
from tests.support import python

SPLIT = (
    "ck:fp16_rcr_compv3_cshuffle_intrawave_False_False_False_False_64x64x32_2x2x1_32x32x16_splitk2"
)
PERSISTENT = "ck:fp16_rcr_mem_default_interwave_True_True_True_True_64x64x64_2x2x1_16x16x16"

# Timing rotates through three caches, which is slow on gfx942. So its instance is only verified.
ARCHS = {SPLIT: "gfx942", PERSISTENT: "gfx90a"}

# M is ragged, which CK takes without padding. No two sizes or strides are equal.
PROBLEM = Problem(2, 192, 128, lda=136, ldb=144, ldc=200)
WORKLOAD = PROBLEM.as_argument()

_SPLIT_SET = """
[[kernels]]
pipeline = "compv3"
dtype = "fp16"
tile = "64x64x32"
wave = "2x2"
warp = "32x32x16"
pad_m = false
pad_n = false
pad_k = false
split_k = 2
"""

_TILE_ENGINE_CONFIG = {
    "tile_config": {
        **{f"tile_{axis}": [64] for axis in "mnk"},
        **{f"warp_tile_{axis}": [16] for axis in "mnk"},
        **{"warp_m": [2], "warp_n": [2], "warp_k": [1]},
    },
    "trait_config": {
        "pipeline": ["mem"],
        "scheduler": ["interwave"],
        "epilogue": ["default"],
        "persistent": [True],
    },
}

_DISPATCH = """
import sys
import numpy as np
from cktune import Dispatcher, GpuBuffer, Ranking
from tests.support import operands, product
(problem,) = Ranking.load(sys.argv[1]).problems
dispatcher = Dispatcher.from_ranking(sys.argv[1], device="hip:0")
a, b, c = operands(problem)
stored = [np.ascontiguousarray(x.base) for x in (a, b, c)]
buffers = [GpuBuffer.from_host(x, "hip:0") for x in stored]
expected = product(problem, a, b, c)
dispatcher.run(*buffers, problem)
result = buffers[2].copy_to_host(stored[2]).reshape(problem.m, problem.ldc)
np.testing.assert_array_equal(result[:, : problem.n], expected)
assert np.isnan(result[:, problem.n :]).all()
print(dispatcher.select_kernel(problem).id)
"""


@pytest.fixture(scope="module")
def rocm(tmp_path_factory):
    """A ROCm installation with CK's headers, the stand-in runtime and the instances' twins."""
    amd_compilers("gfx942")
    folder = hip_stand_in.build(link_installation(tmp_path_factory.mktemp("rocm")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCM_PATH", str(folder))
        forget_installation()
        sources = {name: resolve(name, arch).source(PROBLEM) for name, arch in ARCHS.items()}
    compiled = compile_all(sources.values(), lambda done, total: None)
    for name, source in sources.items():
        assert not isinstance(compiled[source], Exception), compiled[source]
        constants = (
            f"constexpr int kTile = 64, kPersistent = {int(name == PERSISTENT)};"
            f'constexpr char kLog[] = "{folder / source.arch}.log";\n'
        )
        text = constants + Path(__file__).with_name("twin.cpp").read_text()
        hip_stand_in.add_twin(folder, source, compiler_for(resolve_arch("cpu")).compile(text))
        hip_stand_in.add_emulated_twins(folder, PROBLEM, source.arch)
    return SimpleNamespace(
        folder=folder,
        code={name: compiled[source] for name, source in sources.items()},
        environment=hip_stand_in.environment(folder) | {"STAND_IN_ARCH": "gfx90a"},
    )


def run(rocm, *arguments, arch="gfx90a"):
    environment = rocm.environment | {"STAND_IN_ARCH": arch}
    done = python("-m", "cktune", *arguments, "--device=hip:0", "--json", **environment)
    assert done.code in (0, 1), done.err
    return done.json


def launches(rocm, arch):
    return set((rocm.folder / f"{arch}.log").read_text().splitlines())


@pytest.fixture(scope="module")
def tuned(rocm):
    """The ranking and the results of tuning a tile_engine configuration."""
    path, config = rocm.folder / "ranking.json", rocm.folder / "config.json"
    config.write_text(json.dumps(_TILE_ENGINE_CONFIG))
    document = run(rocm, "tune", WORKLOAD, "--provider=ck", "--set", config, "-o", path)
    return SimpleNamespace(path=path, results=document["results"])


def test_the_machine_code_has_the_keys_matrix_instruction_and_store(rocm):
    split, persistent = (disassemble(rocm.code[x].binary, ARCHS[x]) for x in (SPLIT, PERSISTENT))
    assert ("v_mfma_f32_32x32x8_f16" in split, "atomic_pk_add_f16" in split) == (True, True)
    assert ("v_mfma_f32_16x16x16f16" in persistent, "atomic" in persistent) == (True, False)
    assert [code.resources.spills for code in rocm.code.values()] == [0, 0]


def test_on_gfx942_it_launches_with_the_right_grid_and_arguments_or_ck_refuses(rocm, tmp_path):
    """The second problem has the same K, so nothing more is compiled. Its N needs padding."""
    (tmp_path / "split.toml").write_text(_SPLIT_SET)
    options = "--provider=ck", "--set", tmp_path / "split.toml"
    document = run(rocm, "verify", WORKLOAD, "2x72x128", *options, arch="gfx942")
    unserved, right, refused = document["results"]
    assert launches(rocm, "gfx942") == {
        "grid 3 1 2, block 256, sizes 2 192 128, strides 136 144 200, slices 2"
    }
    assert (right["kernel"], right["status"]) == (SPLIT, "ok")
    assert right["accuracy"] == ["rounded_partial_sums"]
    assert (refused["status"], "IsSupportedArgument" in refused["reason"]) == ("unsupported", True)
    assert (unserved["kernel"], unserved["reason"]) == (None, refused["reason"])


def test_a_tile_engine_configuration_is_tuned(rocm, tuned):
    (row,) = tuned.results
    assert (row["kernel"], row["provider"], row["status"]) == (PERSISTENT, "ck", "ok")
    assert not row.get("accuracy")
    assert launches(rocm, "gfx90a") == {
        "grid 3 1 1, block 256, sizes 2 192 128, strides 136 144 200, slices 1"
    }


def test_the_winner_is_dispatched_until_the_headers_change(rocm, tuned, tmp_path):
    done = python("-c", _DISPATCH, tuned.path, **rocm.environment)
    assert (done.code, done.out.strip()) == (0, PERSISTENT), done.err

    document = tuned.path.read_text()
    (versions,) = (entry.versions["ck"] for entry in Ranking.load(tuned.path).entries.values())
    (older := tmp_path / "older.json").write_text(document.replace(versions["headers"], "other"))
    script = f"""from cktune import *
(problem,) = Ranking.load({str(older)!r}).problems
print(Dispatcher.from_ranking({str(older)!r}, device="hip:0").explain(problem).skipped)"""
    assert "another version of ck" in python("-c", script, **rocm.environment).out


def test_the_gate_stores_the_winners_machine_code_and_checks_it(rocm, tuned, tmp_path):
    baseline = tmp_path / "baseline.json"
    run(rocm, "gate", "record", WORKLOAD, "--ranking", tuned.path, "-o", baseline)
    assert list(json.loads(baseline.read_text())["code"]) == [rocm.code[PERSISTENT].digest]
    checked = run(rocm, "gate", "check", baseline, "--threshold=200%")
    assert (checked["passed"], checked["results"][0]["kernel"]) == (True, PERSISTENT)


def test_doctor_lists_it(rocm):
    (check,) = (each for each in run(rocm, "doctor")["checks"] if each["name"] == "provider ck")
    assert (check["ok"], "clang version 22" in check["detail"]) == (True, True)
