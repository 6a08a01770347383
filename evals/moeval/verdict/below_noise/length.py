"""Whether the long probes moved more than healthy implementations move them, and from which length."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moeval.formats.checkpoint_probes import ProbeText
from moeval.verdict.below_noise.moves import Moves
from moeval.verdict.distances import log_odds

SPREAD, SPREAD_WITHOUT_LISTS = 0.3, 0.6  # of a healthy probe's log level, at most
ERRORS = 4.0
_FEWEST_ROWS = 4
_LEAST_FLOOR = 0.004  # nats; even in float32, a router tips now and then
_ODDS_RESOLUTION = 0.02
_RAISED = 2.0  # a length at this level is where a failure begins, though it could not fail by itself


class Lengths(NamedTuple):
    levels: dict[int, float]  # by length, over the noise floor
    limit: float  # on the level of the longest alone
    failing_from: int | None


def lengths(moves: Moves, probes: Sequence[ProbeText], multiple: float) -> Lengths | None:
    """Each length is tested alone, and together with all the longer ones. The limits are fixed, so it is monotone."""
    long = [probe for probe in probes if probe.length]
    sizes, known, spread = np.vstack([moves.sizes, moves.healthy_sizes]), moves.read, SPREAD
    if not any(known[probe.rows].sum() >= _FEWEST_ROWS for probe in long):
        known, spread = np.isfinite(moves.own[0]), SPREAD_WITHOUT_LISTS
        sizes = np.abs(log_odds(np.nan_to_num(moves.own)) - log_odds(moves.own_expected)) + _ODDS_RESOLUTION
    if not (long := [probe for probe in long if known[probe.rows].sum() >= _FEWEST_ROWS]):
        return None
    means = np.array([np.log(sizes[:, probe.rows][:, known[probe.rows]]).mean(1) for probe in long])
    # A probe on which the healthy runs were lucky is given the floor of the others.
    floors = means[:, 1:].mean(1)
    ratios, own = (
        means[:, 0] - np.maximum(floors, max(floors.mean(), math.log(_LEAST_FLOOR))),
        np.array([probe.length for probe in long]),
    )

    def limit(chosen: np.ndarray) -> float:
        return math.log(multiple) + ERRORS * spread / math.sqrt(chosen.sum())

    def fails(chosen: np.ndarray) -> bool:
        return bool(ratios[chosen].mean() > limit(chosen))

    levels = {length: math.exp(ratios[own == length].mean()) for length in sorted(set(own.tolist()))}
    failing = [length for length in levels if fails(own == length) or fails(own >= length)]
    first = next((length for length in failing if levels[length] > _RAISED), min(failing, default=None))
    return Lengths(levels, math.exp(limit(own == own.max())), first)
