from typing import get_type_hints

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cktune import InputError, KernelKey
from cktune.kernels.families import families
from cktune.kernels.key import KernelSignature, Shape
from cktune.model.operation_registry import operation_names

CK_ID = "fp16_rcr_compv3_cshuffle_intrawave_False_False_False_False_128x128x64_2x2x1_32x32x16"
_sizes = st.integers(1, 512)
_values = {Shape: st.builds(Shape, _sizes, _sizes, _sizes), int: _sizes}


@st.composite
def keys(draw):
    """Legal or not, of any family and operation."""
    family = draw(st.sampled_from(families()))
    kinds = get_type_hints(KernelSignature) | get_type_hints(family.algorithm)
    values = {name: _values[k] if k in _values else st.from_type(k) for name, k in kinds.items()}
    values |= {
        "pipeline": st.sampled_from(family.pipelines),
        "op": st.sampled_from(operation_names()),
    }
    return KernelKey.from_fields(draw(st.fixed_dictionaries(values)), "sm90")


@given(keys())
def test_an_id_holds_every_field(key):
    assert KernelKey.parse(key.id, "sm90") == key


def test_ck_identifiers_parse():
    key = KernelKey.parse(f"{CK_ID}_splitk4", "gfx942")
    assert (key.algorithm.tile, key.algorithm.pad_m, key.signature.split_k) == (
        (128, 128, 64),
        False,
        4,
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "fp16",
        f"{CK_ID}_",
        f"{CK_ID}_splitk1",
        f"{CK_ID}_swap_splitk2",
        f"{CK_ID}_turbo",
        CK_ID.replace("128x128x64", "128x128"),
        CK_ID.replace("False", "no", 1),
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="not a kernel id"):
        KernelKey.parse(text, "sm90")


def test_a_key_holds_only_the_fields_that_its_family_reads():
    algorithm = KernelKey.parse(CK_ID, "gfx942").algorithm
    assert (hasattr(algorithm, "pad_m"), hasattr(algorithm, "cluster")) == (True, False)
    with pytest.raises(InputError, match="tile kernels have only cluster 1x1x1"):
        KernelKey.parse(f"{CK_ID}_cluster2x1x1", "gfx942")


def test_an_id_names_its_operation_unless_that_is_its_layouts_default():
    key = KernelKey.parse(CK_ID, "gfx942")
    assert key.signature.op == "gemm"
    assert key.replace(op="conv").id == f"{CK_ID}_op-conv"
    with pytest.raises(InputError, match="it is spelled"):
        KernelKey.parse(f"{CK_ID}_op-gemm", "gfx942")
