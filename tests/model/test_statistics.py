import random
from statistics import median

import pytest

from cktune.model.statistics import median_interval, paired_times


def test_the_interval_uses_the_tabulated_order_statistics():
    assert median_interval(range(1, 6)) is None
    assert median_interval(range(1, 7)) == (1, 6)
    assert median_interval(range(1, 32)) == (10, 22)


def test_the_interval_covers_the_true_median():
    generator = random.Random(1)
    intervals = [
        median_interval([generator.expovariate(1) for _ in range(15)]) for _ in range(1000)
    ]
    assert sum(low <= 0.6931 <= high for low, high in intervals) >= 940


def test_a_clock_step_in_the_middle_round_does_not_decide_the_winner():
    faster, slower = [100] * 15 + [120] * 16, [102] * 16 + [122.4] * 15
    assert median(faster) > median(slower)
    first, second = paired_times([faster, slower])
    assert second / first == pytest.approx(1.02)


def test_a_lone_contender_gets_its_median():
    assert paired_times([[1, 9, 2]]) == [pytest.approx(2)]
