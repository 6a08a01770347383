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
    long, revealed = [probe for probe in probes if probe.length], np.isfinite(moves.own[0])
    listed = [p for p in long if moves.read[p.rows].sum() >= max(_FEWEST_ROWS, revealed[p.rows].sum() / 2)]
    # Where the lists are absent, or name too few tokens, there is still the probe's own token.
    unlisted = [p for p in long if p not in listed and revealed[p.rows].sum() >= _FEWEST_ROWS]
    if not (listed or unlisted):
        return None
    in_odds = np.abs(log_odds(np.nan_to_num(moves.own)) - log_odds(moves.own_expected)) + _ODDS_RESOLUTION
    sizes = np.vstack([moves.sizes, moves.healthy_sizes])
    ratios = np.array([*_log_levels(listed, sizes, moves.read), *_log_levels(unlisted, in_odds, revealed)])
    spreads = np.repeat([SPREAD, SPREAD_WITHOUT_LISTS], [len(listed), len(unlisted)])
    own = np.array([probe.length for probe in listed + unlisted])

    def limit(chosen: np.ndarray) -> float:
        return math.log(multiple) + ERRORS * float(np.linalg.norm(spreads[chosen])) / chosen.sum()

    def fails(chosen: np.ndarray) -> bool:
        return bool(ratios[chosen].mean() > limit(chosen))

    levels = {length: math.exp(ratios[own == length].mean()) for length in sorted(set(own.tolist()))}
    failing = [length for length in levels if fails(own == length) or fails(own >= length)]
    first = next((length for length in failing if levels[length] > _RAISED), min(failing, default=None))
    return Lengths(levels, math.exp(limit(own == own.max())), first)


def _log_levels(probes: Sequence[ProbeText], sizes: np.ndarray, known: np.ndarray) -> list[float]:
    """`sizes` has the engine's first, and then each healthy implementation's."""
    if not probes:
        return []
    means = np.array([np.log(sizes[:, probe.rows][:, known[probe.rows]]).mean(1) for probe in probes])
    # A probe on which the healthy runs were lucky is given the floor of the others.
    floors = means[:, 1:].mean(1)
    return (means[:, 0] - np.maximum(floors, max(floors.mean(), math.log(_LEAST_FLOOR)))).tolist()
