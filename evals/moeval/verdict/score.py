"""The score check: TensorRT-LLM's threshold on a benchmark's mean."""

import math
from statistics import NormalDist

from scipy import stats

from moeval.references.rows import Row
from moeval.verdict.results import Interval, ScoreFinding

_z = NormalDist().inv_cdf


def check_score(measured: float, count: int, reference: float, row: Row, chance: float) -> ScoreFinding:
    error = math.sqrt(2 * row.sigma**2 / count)
    direction = 1 if row.higher_is_better else -1
    threshold = reference + direction * _z(row.alpha) * error
    if row.threshold is not None:
        threshold = row.threshold + (reference - row.accuracy)  # on a subset, it moves as the reference does
    margin = direction * (reference - threshold)
    return ScoreFinding(
        # The slack only absorbs summation order, for rows whose threshold equals their reference.
        failed=direction * (measured - threshold) < -1e-9,
        could_fail=threshold > chance if row.higher_is_better else threshold < 100,
        reference=reference,
        threshold=threshold,
        smallest_drop=margin - _z(row.beta) * error,
    )


def wilson_interval(score: float, count: int) -> Interval:
    """95%, in points."""
    right = score / 100 * count
    tally = stats.binomtest(round(right), count)
    tally.k = right  # scipy's test takes a whole count, but its Wilson interval holds for a fractional one too
    low, high = tally.proportion_ci(method="wilson")
    return max(0.0, 100 * float(low)), min(100.0, 100 * float(high))
