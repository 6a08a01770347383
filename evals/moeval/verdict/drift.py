"""The drift check: how far log-probabilities moved, against how far healthy implementations move them."""

import functools
import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, stats

from moeval.references.evidence import Probe, Probes
from moeval.runs import UNKNOWN, Path, Reading
from moeval.verdict.results import DriftFinding, MovedToken, Scale

FLOOR = 1e-4  # nats; below it, a distance is float32 rounding
LEAST_DOUBT = 1e-3  # added to 1 − p, below which a float32 sum over a large vocabulary cannot be trusted
ODDS_FLOOR = 0.01  # that rounding, on the scale of odds
CONFIDENCE = 0.9999
POWER = 0.8
TAIL_MULTIPLE = 30  # of the healthy 99th percentile
TAIL_FLOOR = 1.0  # nats
TAIL_PROBES = 2
LONE_TOKEN_MULTIPLE = 5  # of the tail limit
PROBE_MULTIPLE = 10  # of the healthy distance
PROBE_FLOOR = 0.02  # nats a token
LEAST_COMPARED = 0.75  # of the probes' tokens
_TOKENS_SHOWN, _CONTEXT_SHOWN = 3, 8


class _Mean(NamedTuple):
    scale: Scale
    distance: float
    healthy: float
    ratio: float
    lower_bound: float
    margin: float  # the factor past the limit at which a drift is caught four times in five
    floored: bool


def log_odds(logprobs: Any) -> np.ndarray:
    """A near-certain token's log-probability stays at 0 while its lead over the others shrinks. Its odds move."""
    return np.asarray(logprobs) - np.log(LEAST_DOUBT - np.expm1(np.minimum(logprobs, 0)))


def unreadable(stored: Probes, readings: Sequence[Reading], path: Path) -> str | None:
    """Why these readings are too few to judge, if they are."""
    by_id = {reading.id: reading for reading in readings if reading.path == path}
    compared = total = 0
    for probe in stored.probes:
        reading, count = by_id.get(probe.id), len(probe.tokens)
        if reading is None or not len(reading.logprobs) == len(reading.picks) == count > len(reading.unread):
            return f"the run lacks the {path} reading of probe {probe.id}"
        compared, total = compared + count - len(reading.unread), total + count
    if compared < LEAST_COMPARED * total:
        return f"only {compared} of {total} probe tokens could be compared in {path}; {LEAST_COMPARED:.0%} are needed"
    return None


def check_drift(stored: Probes, readings: Sequence[Reading], path: Path, multiple: float) -> DriftFinding:
    by_id = {reading.id: reading for reading in readings if reading.path == path}
    pairs = [(probe, by_id[probe.id]) for probe in stored.probes]
    changes = [_changes(*pair, np.asarray) for pair in pairs]
    # Rounding the logits is most of a healthy engine's noise, so one that did not round them is held to less.
    allowed = [probe.unrounded if probe.unrounded and reading.unrounded else probe for probe, reading in pairs]
    means = [_mean("log-probability", pairs, changes, [distances.healthy for distances in allowed], FLOOR)]
    healthy_odds = [distances.healthy_odds for distances in allowed if distances.healthy_odds is not None]
    if len(healthy_odds) == len(pairs):
        means.append(_mean("log-odds", pairs, [_changes(*pair, log_odds) for pair in pairs], healthy_odds, ODDS_FLOOR))
    # With both sides under its floor a scale reads 1× and very sure, which says nothing.
    telling = [candidate for candidate in means if not candidate.floored or candidate.lower_bound > multiple]
    mean = max(telling or means, key=lambda candidate: candidate.lower_bound)

    # The mean alone misses a fault that ruins one token in hundreds, or that picks wrongly from right values.
    limit = max(TAIL_MULTIPLE * stored.healthy_p99, TAIL_FLOOR)
    severities = [np.maximum(change, _rejections(*pair)) for change, pair in zip(changes, pairs, strict=True)]
    # Probes that move far more than the rest widen the mean's bound, so they are counted here too.
    typical = fmean(probe.healthy for probe in stored.probes)
    tail = [
        probe.id
        for probe, severity, distance in zip(stored.probes, severities, _distances(pairs, changes), strict=True)
        if severity.max() > limit or distance > max(PROBE_MULTIPLE * max(probe.healthy, typical), PROBE_FLOOR)
    ]
    tail_failed = len(tail) >= TAIL_PROBES or max(map(np.max, severities)) > LONE_TOKEN_MULTIPLE * limit

    worst = sorted(range(len(pairs)), key=lambda index: -severities[index].max())[:_TOKENS_SHOWN]
    return DriftFinding(
        failed=mean.lower_bound > multiple or tail_failed,
        path=path,
        probes=len(pairs),
        unread=sum(len(reading.unread) for _, reading in pairs),
        scale=mean.scale,
        distance=mean.distance,
        healthy=mean.healthy,
        ratio=mean.ratio,
        lower_bound=mean.lower_bound,
        multiple=multiple,
        smallest_ratio=multiple * mean.margin,
        tail_limit=limit,
        tail_probes=tail,
        tail_failed=tail_failed,
        worst=[_moved_token(*pairs[index], int(severities[index].argmax())) for index in worst],
    )


def _changes(probe: Probe, reading: Reading, scale: Callable[[Any], np.ndarray]) -> np.ndarray:
    changes = np.abs(scale(reading.logprobs) - scale(probe.logprobs))
    changes[reading.unread] = 0
    return changes


def _distances(pairs: list[tuple[Probe, Reading]], changes: list[np.ndarray]) -> np.ndarray:
    compared = [len(reading.logprobs) - len(reading.unread) for _, reading in pairs]
    return np.array([change.sum() for change in changes]) / compared


def _mean(
    scale: Scale, pairs: list[tuple[Probe, Reading]], changes: list[np.ndarray], healthy: list[float], floor: float
) -> _Mean:
    distances = _distances(pairs, changes)
    log_ratios = np.log(np.maximum(distances, floor) / np.maximum(healthy, floor))
    error = log_ratios.std(ddof=1) / math.sqrt(len(pairs))
    critical, detectable = _standard_errors(CONFIDENCE, len(pairs) - 1)
    ratio, lower_bound = math.exp(log_ratios.mean()), math.exp(log_ratios.mean() - critical * error)
    distance, typical, margin = distances.mean(), fmean(healthy), math.exp(detectable * error)
    return _Mean(scale, distance, typical, ratio, lower_bound, margin, floored=max(distance, typical) < floor)


@functools.cache
def _standard_errors(confidence: float, freedom: int) -> tuple[float, float]:
    """How many of them the mean must exceed the limit by, and at how many it does so four times in five."""
    critical = stats.t.ppf(confidence, freedom)
    return critical, optimize.brentq(lambda true: stats.nct.sf(critical, freedom, true) - POWER, 0, 2 * critical + 2)


def _rejections(probe: Probe, reading: Reading) -> list[float]:
    """How far below its own token the reference puts each pick. An unlisted pick is at least as far as the last."""
    return [
        0.0 if pick in (token, UNKNOWN) or not rivals else gaps[rivals.index(pick) if pick in rivals else -1]
        for pick, token, rivals, gaps in zip(reading.picks, probe.tokens, probe.rivals, probe.rival_gaps, strict=True)
    ]


def _moved_token(probe: Probe, reading: Reading, position: int) -> MovedToken:
    pick = reading.picks[position]
    return MovedToken(
        probe=probe.id,
        position=position,
        tokens=probe.tokens[max(0, position - _CONTEXT_SHOWN) : position + 1],
        reference=probe.logprobs[position],
        measured=reading.logprobs[position],
        rejected_pick=None if pick in (probe.tokens[position], UNKNOWN) else pick,
    )
