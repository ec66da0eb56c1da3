"""`--m`, with sizes and ranges."""

import pytest

from cktune import InputError
from cktune.workloads.reader import read_workloads

LADDER = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192]


def sizes(m):
    return [item.problem.m for item in read_workloads(["1x64x64"], m=m)]


@pytest.mark.parametrize(
    ("m", "expected"),
    [
        ("1..8192", LADDER),
        ("20..100", [20, 32, 48, 64, 96, 100]),
        ("7..7", [7]),
        ("1000, 1 .. 4,3,2..8", [1000, 1, 2, 4, 3, 8]),
    ],
)
def test_a_range_is_its_ends_and_the_ladder_between_them(m, expected):
    assert sizes(m) == expected


@pytest.mark.parametrize(
    ("m", "message"),
    [
        ("8..1", "runs downward. Write 1..8"),
        ("0..8", "at least 1"),
        ("-4..8", "at least 1"),
        ("1..", "FIRST..LAST"),
        ("..8", "FIRST..LAST"),
        ("1...8", "FIRST..LAST"),
        ("1..8..64", "FIRST..LAST"),
        ("1..8k", "range in --m is '8k'"),
        ("1..2.5", "range in --m is '2.5'"),
    ],
)
def test_a_bad_range_is_refused_with_its_cause(m, message):
    with pytest.raises(InputError, match=message):
        sizes(m)
