import pytest
from hypothesis import given
from hypothesis import strategies as st

from cktune import InputError, KernelKey
from cktune.model.key import FIELD_TYPES, Shape

CK_ID = "fp16_rcr_compv3_cshuffle_intrawave_False_False_False_False_128x128x64_2x2x1_32x32x16"
_sizes = st.integers(1, 512)
_values = {Shape: st.builds(Shape, _sizes, _sizes, _sizes), int: _sizes}
keys = st.fixed_dictionaries(
    {
        name: _values[kind] if kind in _values else st.from_type(kind)
        for name, kind in FIELD_TYPES.items()
    }
).map(lambda fields: KernelKey.from_fields(fields, "sm90"))


@given(keys)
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
