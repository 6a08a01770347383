"""When a condition fails, and when it is worth more probes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moeval.verdict import bound
from moeval.verdict.consistency.differences import Series, Trial

OUTLIERS = 2
LONE_MULTIPLE = 5  # of the limit for a token
MARGIN, DECODE_MARGIN = 1.1, 1.5  # decode and prefill are different kernels, as in drift
LEAST_PAIRS = 16
# The paired rule's 1 in 10,000 is shared by at most 16 series, each judged at three sizes at most.
CONFIDENCE = 1 - 1e-4 / (16 * 3)
_SUSPECT_EXCESS = 0.3  # of a limit, which is three times the noise floor
_PLAIN_AT_FAULT = 1.5


class Verdict(NamedTuple):
    failed: bool
    suspicion: float  # above 1, more probes may fail it
    outliers: int
    unequal: int
    ratio: float | None  # of its distance from the reference to the plain run's
    lower_bound: float | None
    margin: float
    size: float  # the largest mean change of a probe from its plain run, in nats


def verdicts(every: Sequence[Series], batch_invariant: bool) -> list[Verdict]:
    decoded = [trial.equal for series in every if series.condition == "decode" for trial in series.trials]
    return [verdict(series, batch_invariant, len(decoded) >= OUTLIERS and all(decoded)) for series in every]


def verdict(series: Series, batch_invariant: bool, phases_agree: bool = False) -> Verdict:
    """`phases_agree` says that decode gives prefill's bits, so that a change of phase excuses no difference."""
    trials = series.trials
    excesses = [max(trial.mean_excess, trial.token_excess) for trial in trials]
    outliers, unequal = sum(excess > 1 for excess in excesses), sum(not trial.equal for trial in trials)
    failed = outliers >= OUTLIERS or any(trial.token_excess > LONE_MULTIPLE for trial in trials)
    across_phases = series.condition in ("decode", "long_prompt", "cached_answer")
    failed |= batch_invariant and unequal > 0 and (phases_agree or not across_phases)

    margin, ratio, lower_bound = DECODE_MARGIN if across_phases else MARGIN, None, None
    suspicion = max(excesses) / _SUSPECT_EXCESS
    if paired := [trial for trial in trials if trial.floor]:
        ratios = _log_ratios(paired)
        ratio = math.exp(ratios.mean())
        # An engine that is more exact than healthy ones may lose some of that lead.
        over_floor = math.exp(np.log([(trial.distance or 0) / (trial.floor or 1) for trial in paired]).mean())
        suspicion = max(suspicion, min(ratio, over_floor) / margin)
        if len(paired) >= LEAST_PAIRS:
            lower_bound = math.exp(bound.lower_bound(ratios, CONFIDENCE))
            failed |= min(lower_bound, over_floor) > margin
    return Verdict(failed, suspicion, outliers, unequal, ratio, lower_bound, margin, max(t.change for t in trials))


def plain_at_fault(series: Series) -> bool:
    """Whether it is the plain run that lies further from a third opinion."""
    witnessed = [trial for trial in series.trials if trial.distance]
    return bool(witnessed) and math.exp(-_log_ratios(witnessed).mean()) > _PLAIN_AT_FAULT


def _log_ratios(trials: list[Trial]) -> np.ndarray:
    return np.log([(trial.distance or 1) / (trial.plain_distance or 1) for trial in trials])
