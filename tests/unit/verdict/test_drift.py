import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from moeval.formats.evidence import NoiseFloor
from moeval.formats.run import UNKNOWN
from moeval.verdict.drift_rules import CONFIDENCE, check_drift
from unit.verdict.builders import ALTERNATIVE, CHOSEN, FAR_ALTERNATIVE, HEALTHY, LOGPROB, moved, probes, token_logprobs

STORED, SHORT = probes(), probes(length=1)


def check(changes, stored=STORED, multiple=1.5, **how):
    return check_drift(stored, token_logprobs(changes, ["decode"], **how), "decode", multiple)


def test_the_bound_is_close_to_scipys_t_bound_on_normal_log_ratios():
    ratios = np.exp(0.5 + 0.4 * stats.norm.ppf(np.arange(0.5, 32) / 32))[:, None]
    bound = stats.ttest_1samp(np.log(ratios[:, 0]), 0, alternative="greater").confidence_interval(CONFIDENCE).low
    assert check(moved() * ratios).lower_bound == pytest.approx(np.exp(bound), rel=0.01)


@pytest.mark.parametrize(("usual", "worsened"), [(1.7, 0), (1.7, 3), (1.7, 16), (1, 16)])
def test_probes_that_are_worse_than_the_rest_do_not_rescue_them(usual, worsened):
    changes = moved(usual)
    changes[:worsened] = 9 * HEALTHY
    assert check(changes).lower_bound > 1.5


LOG_RATIOS = arrays(float, 32, elements=st.floats(-1, 2.2), fill=st.floats(0, 1))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(LOG_RATIOS, arrays(float, 32, elements=st.floats(0, 3), fill=st.just(0.0)))
def test_enlarging_any_probes_error_never_turns_a_failure_into_a_pass(log_ratios, rises):
    before, after = (check(moved(length=1) * np.exp(x)[:, None], SHORT) for x in (log_ratios, log_ratios + rises))
    assert after.lower_bound >= before.lower_bound * (1 - 1e-6)
    assert after.failed >= before.failed


def test_it_fails_past_the_multiple_whichever_way_values_move():
    assert [check(moved(ratio)).failed for ratio in (0, 1, 1.49, 1.51, -1.51)] == [False, False, False, True, True]
    assert check(moved(2) * np.resize([1, -1], 64)).failed
    assert not check(moved(2), multiple=3).failed


def test_float32_rounding_is_not_drift():
    exact = probes(floor=1e-7, p99=1e-6)
    assert [check(np.full((32, 64), change), exact).failed for change in (5e-5, 2e-4)] == [False, True]


@pytest.mark.parametrize(("p99", "limit"), [(0.1, 3.0), (0.001, 1.0)])
def test_two_probes_with_a_outlying_token_fail_though_the_mean_does_not(p99, limit):
    def with_outliers(rows, size):
        changes = moved()
        changes[rows, [5, 9]] = size
        return check(changes, probes(p99=p99))

    finding = with_outliers([3, 20], 1.01 * limit)
    assert (finding.failed, finding.tail_probes, finding.lower_bound < 1.5) == (True, ["task/3", "task/20"], True)
    assert {(token.probe, token.position) for token in finding.worst[:2]} == {("task/3", 5), ("task/20", 9)}
    assert not with_outliers([3, 20], 0.99 * limit).failed
    assert not with_outliers([3, 3], 1.01 * limit).failed


@pytest.mark.parametrize("count", [2, 5, 12])
def test_a_few_probes_that_are_wrong_throughout_fail_by_the_tail_rule(count):
    changes = moved()
    changes[:count] *= 30
    finding = check(changes)
    assert (finding.failed, finding.tail_failed, len(finding.tail_probes)) == (True, True, count)
    assert changes.max() < finding.tail_limit


def test_probes_that_are_noisy_when_healthy_are_not_outlying_by_that_noise():
    noisy = [p.model_copy(update={"floor_logprob": p.floor_logprob * 30}) for p in STORED.probes[:2]]
    changes = moved()
    changes[:2] *= 30
    assert not check(changes, STORED.model_copy(update={"probes": noisy + STORED.probes[2:]})).tail_probes


@pytest.mark.parametrize(("size", "failed"), [(4.9, False), (5.1, True)])
def test_one_token_far_past_the_tail_limit_fails_alone(size, failed):
    changes = moved()
    changes[7, 3] = size
    assert check(changes, probes(p99=0.001)).failed is failed


@pytest.mark.parametrize(
    ("chosen_token", "failed"), [(ALTERNATIVE, False), (UNKNOWN, False), (FAR_ALTERNATIVE, True), (12345, True)]
)
def test_a_chosen_token_that_the_reference_rejects_is_drift_even_with_right_values(chosen_token, failed):
    chosen = np.full((32, 64), CHOSEN)
    chosen[:2, 10] = chosen_token
    assert check(moved(), chosen=chosen).failed is failed


@pytest.mark.parametrize(("probability", "failed"), [(0.6, False), (0.99, True)])
def test_without_alternatives_a_chosen_token_is_rejected_by_the_probability_that_the_token_leaves(probability, failed):
    bare = {"alternatives": [], "alternative_gaps": [], "logprobs": [np.log(probability)] * 64}
    stored = STORED.model_copy(update={"probes": [probe.model_copy(update=bare) for probe in STORED.probes]})
    chosen = np.full((32, 64), CHOSEN)
    chosen[:2, 10] = 12345
    assert check(np.full((32, 64), LOGPROB - np.log(probability)), stored, chosen=chosen).failed is failed


def test_missing_tokens_neither_count_as_change_nor_dilute_it():
    changes = moved(1.6)
    changes[:, :16] = -0.5
    partial = [scored.model_copy(update={"missing": list(range(16))}) for scored in token_logprobs(changes, ["decode"])]
    finding = check_drift(STORED, partial, "decode", 1.5)
    assert (finding.ratio, finding.missing) == (pytest.approx(1.6), 32 * 16)


@pytest.mark.parametrize(("doubt", "failed"), [(0.0021, False), (0.004, True)])
def test_a_shrinking_lead_shows_in_log_odds_while_the_log_probability_barely_moves(doubt, failed):
    sure = np.log1p(-0.002)
    stored = STORED.model_copy(
        update={
            "probes": [p.model_copy(update={"logprobs": [sure] * 64, "floor_log_odds": 0.05}) for p in STORED.probes]
        }
    )
    finding = check(np.full((32, 64), LOGPROB - np.log1p(-doubt)), stored)
    assert (finding.failed, finding.scale) == (failed, "log-odds")


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize("claimed", [False, True])
def test_the_floor_for_float32_logits_applies_only_where_the_row_has_it_and_the_engine_kept_them(measured, claimed):
    finer = NoiseFloor(floor_logprob=HEALTHY / 4, floor_log_odds=1) if measured else None
    stored = STORED.model_copy(
        update={"probes": [p.model_copy(update={"float32_floor": finer}) for p in STORED.probes]}
    )
    read = [scored.model_copy(update={"float32_logits": claimed}) for scored in token_logprobs(moved(0.5), ["decode"])]
    finding = check_drift(stored, read, "decode", 1.5)
    assert (finding.failed, finding.ratio) == (
        (True, pytest.approx(2)) if measured and claimed else (False, pytest.approx(0.5))
    )


def test_a_scale_that_lies_under_its_floor_is_not_the_one_reported():
    small = {"floor_logprob": 0.001, "floor_log_odds": 0.002}
    stored = STORED.model_copy(update={"probes": [probe.model_copy(update=small) for probe in STORED.probes]})
    finding = check(np.full((32, 64), 0.0005), stored)
    assert (finding.scale, finding.ratio) == ("log-probability", pytest.approx(0.5))
