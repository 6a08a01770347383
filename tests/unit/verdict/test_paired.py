import numpy as np
import pytest
from scipy import stats

from moeval.verdict.paired import ALPHA, check_paired, sign_flip_p_value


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


def test_the_interval_is_the_paired_t_interval():
    old, new = np.random.default_rng(0).choice([0, 0.5, 1], (2, 200))
    assert check(old, new).interval == pytest.approx(tuple(stats.ttest_rel(100 * new, 100 * old).confidence_interval()))


def test_it_is_blind_on_too_few_items_or_at_chance():
    assert not check([1] * 10, [1] * 10).could_fail
    assert check([1] * 10, [1] * 10).smallest_drop is None
    at_chance = [1, 0, 0, 0] * 250
    assert [check(at_chance, at_chance, chance).could_fail for chance in (0.25, 0)] == [False, True]
