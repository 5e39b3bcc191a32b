import pytest

from fedley.report.statistics import Estimate, estimate, evenly_spaced, paired_difference


def test_three_seeds_give_a_student_interval():
    result = estimate([0.7, 0.8, 0.9])
    assert (result.count, result.mean, result.sd) == pytest.approx((3, 0.8, 0.1))
    # t(0.975, 2) = 4.302653, and 4.302653 × 0.1 / √3 = 0.248414.
    assert result.interval() == pytest.approx((0.551586, 1.048414), abs=1e-6)
    # t(0.995, 2) = 9.924843.
    assert result.interval(0.01) == pytest.approx((0.226989, 1.373011), abs=1e-6)


def test_one_seed_gives_no_interval_and_none_no_estimate():
    assert estimate([None, 0.5]) == Estimate(1, 0.5, None)
    assert estimate([0.5]).interval() is None
    assert estimate([None]) is None


def test_differences_pair_by_seed_and_skip_seeds_that_either_lacks():
    result = paired_difference({2: 0.35, 0: 0.91, 1: 0.99, 3: 0.5}, {0: 0.9, 1: None, 2: 0.32})
    assert (result.count, result.mean) == pytest.approx((2, 0.02))
    # t(0.975, 1) = 12.706205, and the standard error is 0.01.
    assert result.interval() == pytest.approx((-0.107062, 0.147062), abs=1e-6)
    assert paired_difference({0: 0.5}, {1: 0.5}) is None


def test_a_least_deviation_widens_only_an_interval_below_it():
    assert estimate([0.5, 0.5]).interval(0.05, least_sd=0.01) == pytest.approx((0.410154, 0.589846), abs=1e-6)
    assert estimate([0.4, 0.6]).interval(0.05, least_sd=0.01) == estimate([0.4, 0.6]).interval()


def test_room_for_one_of_several_gives_the_first():
    assert evenly_spaced(4, 1) == [0]
