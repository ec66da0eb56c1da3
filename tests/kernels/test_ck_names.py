"""CK's own kernel names, and its dispatcher's registry export."""

import copy
import json
from pathlib import Path

import pytest

from cktune import InputError, KernelSet, Priority, Registry
from tests.support import cli

EXPORT = Path(__file__).with_name("ck_registry.json")
ID = "fp16_rcr_compv3_cshuffle_intrawave_True_True_True_False_128x256x64_1x4x1_16x16x32"
DEEP = "fp8_rcr_compv3_cshuffle_intrawave_True_True_True_False_64x128x128_1x4x1_16x16x128"


@pytest.mark.parametrize(
    ("prefix", "identifier"),
    [
        ("gemm_universal_", ID.replace("128x256x64_1x4x1_16x16x32", "128x128x64_2x2x1_32x32x16")),
        ("gemm_", ID),
        ("", DEEP),
    ],
)
def test_describe_takes_cks_names(capsys, prefix, identifier):
    done = cli(capsys, "describe", "--brief", "--arch=gfx950", "--json", prefix + identifier)
    assert (done.code, done.json["id"]) == (0, identifier), done.err


def test_gfx950s_deep_fp8_warp_tiles_come_from_a_tile_engine_configuration(tmp_path):
    tiles = {"tile_m": 64, "tile_n": 128, "tile_k": 128, "warp_m": 1, "warp_n": 4, "warp_k": 1}
    tiles |= {"warp_tile_m": [16, 32], "warp_tile_n": [16, 32], "warp_tile_k": [128]}
    config = {"tile_config": tiles, "trait_config": {"pipeline": "compv3"}, "datatype": "fp8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert [key.id for key in KernelSet.load(tmp_path / "config.json").expand("gfx950")] == [DEEP]


def changed(identifier=ID, name=None, signature=(), algorithm=()):
    (kernel,) = copy.deepcopy(json.loads(EXPORT.read_text())["kernels"])
    kernel |= {"identifier": identifier, "name": name or f"gemm_universal_{identifier}"}
    kernel["signature"].update(signature)
    kernel["algorithm"].update(algorithm)
    return kernel


def read(*kernels):
    return Registry.from_json(json.dumps(json.loads(EXPORT.read_text()) | {"kernels": kernels}))


def test_cks_own_export_is_read():
    registry = Registry.from_json_file(EXPORT)
    ((kernel, priority),) = registry.entries()
    assert (registry.name, priority) == ("made_up", Priority.NORMAL)
    assert (kernel.id, kernel.name, kernel.arch) == (ID, f"gemm_{ID}", "gfx942")
    assert [each.key for each in Registry.from_json(registry.export_json())] == [kernel.key]


def test_cks_own_export_is_a_kernel_set(capsys):
    done = cli(capsys, "list", "--set", EXPORT, "--arch=gfx942")
    assert (done.out.split(), done.err.strip()) == ([ID], "1 gemm kernel for gfx942.")


def test_pads_come_from_the_identifier_or_the_name_and_types_from_the_signature():
    unpadded = ID.replace("True_True_True", "False_True_False")
    early = changed("128x256x64_1x4x1_16x16x32_nopers", f"gemm_{unpadded}")
    assert [kernel.id for kernel in read(early)] == [unpadded]
    wide = changed(f"{unpadded}_splitk4", signature={"dtype_c": "fp32", "split_k": 4})
    assert [kernel.id for kernel in read(wide)] == [f"{unpadded}_splitk4_out-fp32"]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (changed(ID.replace("compv3", "compv5"), algorithm={"pipeline": "compv5"}), "compv5"),
        (changed(f"{ID}_Relu", signature={"elementwise_op": "Relu"}), "its elementwise_op is Relu"),
        (changed(f"{ID}_preshuffle", algorithm={"preshuffle": True}), "its preshuffle is True"),
    ],
)
def test_a_kernel_that_cktune_lacks_is_left_out_with_its_reason(other, reason):
    with pytest.warns(UserWarning, match=f"Left out 1 of CK's kernels.*{reason}"):
        assert [kernel.id for kernel in read(other, changed())] == [ID]
    with pytest.raises(InputError, match=f"none of its kernels.*{reason}"):
        read(other)


def test_fields_that_contradict_the_identifier_and_a_convolution_registry_are_refused():
    with pytest.raises(InputError, match="contradict"):
        read(changed(algorithm={"pipeline": "mem"}))
    with pytest.raises(InputError, match="only GEMMs'"):
        read({"name": "grouped_conv_fwd_fp16_2d", "signature": {}, "algorithm": {}})
