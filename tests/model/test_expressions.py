import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cktune import InputError
from cktune.model.expressions import Expression

VALUES = {"m": 130, "TILE": 32, "T": "half"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("ceil_div(m, TILE) * 2 - -1", 11),
        ("round_up(m, TILE) // 3 % 7", 4),
        ("16 <= TILE < m and not m & 1", True),
        ("16 <= TILE < 32 or m == 0", False),
        ("2 if T == 'half' else 4", 2),
        ("min(m, TILE, 64) + max(1, 2)", 34),
        ("m // 64 or 1", 2),
        (256, 256),
    ],
)
def test_arithmetic(text, value):
    assert Expression.parse(text, VALUES)(VALUES) == value


@pytest.mark.parametrize(
    "text",
    [
        "m / 2",
        "9 ** 9 ** 9",
        "m.real",
        "[m]",
        "abs(m, 1)",
        "min(m, key=1)",
        "tile",
        "m +",
        "-" * 999,
    ],
)
def test_anything_more_is_refused(text):
    with pytest.raises(InputError):
        Expression.parse(text, VALUES)


@pytest.mark.parametrize("text", ["m // 0", "T * 99999999999", "T < 1", "ceil_div(1, 2, 3)"])
def test_what_cannot_be_computed_is_an_input_error(text):
    with pytest.raises(InputError, match="cannot be computed"):
        Expression.parse(text, VALUES)(VALUES)


@given(st.lists(st.sampled_from([*"mT03+*%(),<-", "//", "not", "or", "and", "if", "else", "min"])))
def test_whatever_parses_means_what_it_does_in_python(words):
    text = " ".join(words)
    with contextlib.suppress(InputError):
        assert Expression.parse(text, VALUES)(VALUES) == eval(text, dict(VALUES))
