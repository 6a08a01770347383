"""Each check raises false alarms no more often than it claims, and has the power that it claims."""

import numpy as np
import pytest
from scipy import stats

from moeval.verdict import bound, paired
from moeval.verdict import drift_rules as drift
from unit.verdict import simulations as simulate

COUNT, TRIALS, THETA = 1319, 200_000, 4.841129


def at_most(claimed, trials):
    """The most that a seeded sample may show if the true rate is `claimed`."""
    return stats.binom.ppf(0.999, trials, claimed) / trials


@pytest.mark.parametrize("accuracy", [30, 50, 90])
def test_score_against_a_number_from_other_items(accuracy):
    assert simulate.score_on_other_items(COUNT, accuracy, 0, TRIALS) <= at_most(0.05, TRIALS)
    assert simulate.score_on_other_items(COUNT, accuracy, THETA, TRIALS) >= 0.795


def test_scores_claims_are_tight_at_fifty():
    assert simulate.score_on_other_items(COUNT, 50, 0, TRIALS) == pytest.approx(0.05, abs=0.003)
    assert simulate.score_on_other_items(COUNT, 50, THETA, TRIALS) == pytest.approx(0.8, abs=0.01)


def test_score_on_the_same_items_when_13_percent_flip():
    assert simulate.score_on_same_items(COUNT, 0.13, 0, TRIALS) == pytest.approx(0.0006, abs=0.0002)


@pytest.mark.parametrize(("count", "churn"), [(128, 0.13), (COUNT, 0.01), (COUNT, 0.05), (COUNT, 0.13)])
def test_paired(count, churn):
    trials = 50_000
    assert simulate.paired_alarms(count, churn, 0, trials) <= at_most(paired.ALPHA, trials)
    stated = paired.smallest_drop(count, churn, paired.ALPHA)
    assert simulate.paired_alarms(count, churn, stated, 2000) == pytest.approx(paired.POWER, abs=0.03)


def test_paired_with_fractional_scores():
    assert simulate.paired_alarms_with_halves(128, 0.13, 20_000) <= at_most(paired.ALPHA, 20_000)


@pytest.mark.parametrize(("count", "repeats"), [(198, 4), (30, 16)])
def test_means_over_repeats_keep_both_checks_rates(count, repeats):
    # The paired check's own rate is too rare to count here, so it is counted at 5%, like the score check's.
    assert max(simulate.sampled_alarms(count, repeats, 0, 600, alpha=0.05)) <= at_most(0.05, 600)
    assert 0.75 < simulate.sampled_alarms(count, repeats, simulate.stated_sampled_drop(count, repeats), 300)[1] < 0.97


def test_paired_is_twice_as_sharp_as_the_score_at_1_percent_and_no_sharper_at_13():
    quiet, noisy = (paired.smallest_drop(COUNT, churn, paired.ALPHA) for churn in (0.01, 0.13))
    assert simulate.score_on_same_items(COUNT, 0.01, 1.8 * quiet, TRIALS) < 0.8
    assert simulate.score_on_same_items(COUNT, 0.13, noisy, TRIALS) >= 0.8


def test_drift_false_alarms_at_the_limit(monkeypatch):
    assert simulate.drift_alarms(1.5, 0.3, 1000) <= at_most(1 - drift.CONFIDENCE, 1000)
    # 1 in 10,000 is too rare to count here, so the same bound is also counted where it should fail 1 in 10.
    monkeypatch.setattr(drift, "CONFIDENCE", 0.9)
    assert simulate.drift_alarms(1.5, 0.3, 1000) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("probes", [32, 65])
def test_capping_leaves_the_bounds_false_alarm_rate_as_stated(probes):
    samples, confidence = np.random.default_rng(0).standard_normal((40_000, probes)), 0.995
    alarms = bound._best_capped(samples, bound._critical(confidence, probes)) > 0
    assert alarms.mean() == pytest.approx(1 - confidence, abs=0.001)


def test_drift_power_at_the_stated_ratio():
    assert simulate.drift_alarms(simulate.stated_ratio(0.3), 0.3, 2000) == pytest.approx(bound.POWER, abs=0.02)
