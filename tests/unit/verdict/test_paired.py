import numpy as np
import pytest
from scipy import stats

from moeval.verdict.paired import ALPHA, check_paired, difference_interval, sign_flip_p_value


def check(old, new, chance=0):
    return check_paired(*({f"t/{row}": s for row, s in enumerate(side)} for side in (old, new)), ALPHA, chance)


@pytest.mark.parametrize(("lost", "gained"), [(1, 0), (0, 5), (11, 0), (30, 12), (86, 86), (1200, 1050), (7000, 6900)])
def test_whole_scores_give_mcnemars_exact_test(lost, gained):
    expected = stats.binomtest(gained, lost + gained, alternative="less").pvalue
    assert sign_flip_p_value([-1] * lost + [0] * 9 + [1] * gained) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_fractional_scores_give_scipys_exact_sign_flip_test(seed):
    changes = np.random.default_rng(seed).choice([-1, -0.5, -1 / 3, -0.2, 0.25, 0.5, 1], 12)
    sixtieths = (np.round(changes * 60),)  # whole numbers, so that scipy's sums tie exactly
    expected = stats.permutation_test(sixtieths, np.sum, permutation_type="samples", alternative="less").pvalue
    assert sign_flip_p_value(changes) == pytest.approx(expected)


def test_eleven_losses_and_no_gain_are_the_fewest_that_fail():
    assert [check([1] * 99, [0] * lost + [1] * (99 - lost)).failed for lost in (0, 10, 11)] == [False, False, True]


def test_gains_never_fail():
    assert not check([0] * 99, [1] * 99).failed


def test_with_many_changes_the_interval_nears_the_paired_t_interval():
    old, new = np.random.default_rng(0).choice([0, 0.5, 1], (2, 2000))
    expected = tuple(stats.ttest_rel(100 * new, 100 * old).confidence_interval())
    assert check(old, new).interval == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("count", [10, 100, 1319])
def test_with_no_flips_the_interval_holds_the_flips_that_could_have_been_missed(count):
    missed = 100 * stats.binomtest(0, count).proportion_ci().high
    assert check([1] * count, [1] * count).interval == pytest.approx((-missed, missed), rel=0.02)


@pytest.mark.parametrize("count", [1, 2, 30])
@pytest.mark.parametrize(("old", "new"), [(1, 0), (0, 1), (0.5, 0.5), (0.5, 0.25)])
def test_items_that_all_change_alike_leave_doubt(count, old, new):
    low, high = check([old] * count, [new] * count).interval
    assert -100 <= low <= 100 * (new - old) <= high <= 100
    assert high - low > 100 / count


@pytest.mark.parametrize("count", [8, 64, 1319])
@pytest.mark.parametrize(
    "expected",  # how many items change by each amount
    [{-1: 0.2}, {-1: 3}, {-1: 4}, {-1: 4, 1: 3}, {-0.5: 2, 0.5: 1}, {-1: 1, 0.1: 6}, {-1 / 3: 5, 1: 0.5}],
    ids=str,
)
def test_the_interval_covers_the_true_difference(count, expected):
    sizes, shares = np.array([*expected, 0]), np.array([*expected.values(), count - sum(expected.values())]) / count
    draws, times = np.unique(np.random.default_rng(0).multinomial(count, shares, 4000), axis=0, return_counts=True)
    low, high = np.transpose([difference_interval(np.repeat(sizes, draw)) for draw in draws])
    truth = 100 * sizes @ shares
    assert np.average((low <= truth) & (truth <= high), weights=times) >= 0.95


def test_it_has_no_power_on_too_few_items_or_at_chance():
    assert not check([1] * 10, [1] * 10).could_fail
    assert check([1] * 10, [1] * 10).smallest_drop is None
    at_chance = [1, 0, 0, 0] * 250
    assert [check(at_chance, at_chance, chance).could_fail for chance in (0.25, 0)] == [False, True]
