"""A lower confidence bound on a mean that never falls when one of the values rises.

Student's bound does fall, since a value far above the rest widens the spread by more than it lifts the mean.
"""

import functools
import math

import numpy as np
import scipy

POWER = 0.8
WIDEST_SPREAD = 0.7  # of log ratios; a wider one is the sign of a fault in some probes, and does not excuse it
_SAMPLES = 500


def lower_bound(values: np.ndarray, confidence: float) -> float:
    """The best t bound of any sample that lies nowhere above `values`, with the spread limited."""
    critical = _critical(confidence, len(values))
    at_widest = values.mean() - critical * WIDEST_SPREAD / math.sqrt(len(values))
    return float(max(_best_capped(values, critical), at_widest))


def margin(values: np.ndarray, confidence: float) -> float:
    """How far above a limit the true mean must lie for the bound to exceed that limit four times in five."""
    error = min(values.std(ddof=1), WIDEST_SPREAD) / math.sqrt(len(values))
    return float(_detectable(confidence, len(values) - 1) * error)


def _best_capped(values: np.ndarray, critical: float) -> np.ndarray:
    """The best such sample caps the highest values at one level, which has a closed form for each count capped."""
    ordered = np.sort(values)
    size, least = ordered.shape[-1], ordered[..., :1]
    ordered = ordered - least
    kept = np.arange(1, size + 1)
    capped = size - kept
    means = ordered.cumsum(-1) / kept
    squares = np.maximum((ordered**2).cumsum(-1) - kept * means**2, 0)
    weight, mixing = critical / math.sqrt(size * (size - 1)), kept * capped / size
    curvature = (weight * kept) ** 2 - mixing
    rise = np.where(curvature > 0, np.sqrt(squares / np.maximum(curvature, 1e-300)), np.inf)
    rise = np.clip(rise, ordered - means, ordered[..., np.minimum(kept, size - 1)] - means)
    return (least + means + capped * rise / size - weight * np.sqrt(squares + mixing * rise**2)).max(-1)


@functools.cache
def _critical(confidence: float, size: int) -> float:
    """Student's critical value, raised so that capping leaves the false-alarm rate as stated.

    A normal sample's t statistic is independent of its shape, and what capping gains depends on the shape alone.
    """
    shapes = scipy.stats.zscore(np.random.RandomState(0).standard_normal((_SAMPLES, size)), axis=1, ddof=1)

    def excess(critical: float) -> float:
        needed = -math.sqrt(size) * _best_capped(shapes, critical)
        return float(scipy.stats.t.sf(needed, size - 1).mean()) - (1 - confidence)

    student = scipy.stats.t.ppf(confidence, size - 1)
    # Under 14 values, even all of them lying above a limit happens by chance more often than 1 time in 10,000.
    return scipy.optimize.brentq(excess, student / 2, 10 * student, xtol=1e-4) if excess(10 * student) < 0 else student


@functools.cache
def _detectable(confidence: float, freedom: int) -> float:
    critical = scipy.stats.t.ppf(confidence, freedom)
    return scipy.optimize.brentq(lambda true: scipy.stats.nct.sf(critical, freedom, true) - POWER, 0, 2 * critical + 2)
