import pytest
from scipy import stats

from moeval.formats.row import Row
from moeval.verdict.score import check_score, wilson_interval


def check(measured, count=1319, chance=0, **row):
    row = Row(**{"accuracy": 90} | row)
    return check_score(measured, count, row.accuracy, row, chance)


def test_gsm8k_has_tensorrt_llms_margin_and_theta():
    finding = check(90)
    assert (round(90 - finding.threshold, 6), round(finding.smallest_drop, 6)) == (3.202505, 4.841129)


@pytest.mark.parametrize(("alpha", "beta", "sigma", "count"), [(0.002, 0.2, 11.06, 512), (0.01, 0.1, 50, 4096)])
@pytest.mark.parametrize("sign", [1, -1])
def test_overrides_follow_the_normal_quantiles(alpha, beta, sigma, count, sign):
    finding = check(50, count, accuracy=50, alpha=alpha, beta=beta, sigma=sigma, higher_is_better=sign > 0)
    difference = stats.norm(scale=sigma * (2 / count) ** 0.5)
    assert finding.threshold == pytest.approx(50 + sign * difference.ppf(alpha))
    assert finding.smallest_drop == pytest.approx(difference.isf(alpha) + difference.isf(beta))


def test_it_fails_just_past_the_threshold_and_only_on_the_worse_side():
    assert [check(score).failed for score in (86.79, 86.80, 100)] == [True, False, False]
    assert [check(score, higher_is_better=False).failed for score in (93.21, 93.20, 0)] == [True, False, False]
    assert [check(score, threshold=89.5).failed for score in (89.49, 89.5)] == [True, False]
    assert [check(score, sigma=0).failed for score in (89.99, 90)] == [True, False]


@pytest.mark.parametrize("row", [{"accuracy": 0}, {"threshold": 0}, {"sigma": 5000}, {"accuracy": 27, "chance": 25}])
def test_a_threshold_that_a_guesser_clears_has_no_power(row):
    assert not check(50, **row).could_fail


@pytest.mark.parametrize(("right", "count"), [(0, 10), (7, 10), (1187, 1319), (32, 32)])
def test_the_interval_is_scipys(right, count):
    low, high = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(100 * right / count, count) == pytest.approx((100 * low, 100 * high), abs=1e-9)


@pytest.mark.parametrize(("right", "count"), [(0.25, 1), (0.5, 10), (7.5, 10), (31.5, 32), (1186.5, 1319)])
def test_a_fractional_count_is_not_rounded(right, count):
    for end in wilson_interval(100 * right / count, count):
        error = (end * (100 - end) / count) ** 0.5
        assert abs(100 * right / count - end) / error == pytest.approx(stats.norm.ppf(0.975), abs=1e-9)
