"""Applies the rules to one phase, after taking out the causes that the user accepts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from moeval.formats.causes import Accepted
from moeval.formats.checkpoint_probes import CheckpointProbes
from moeval.verdict import bound
from moeval.verdict.below_noise import directions, experts, length
from moeval.verdict.below_noise.directions import Estimate
from moeval.verdict.below_noise.moves import Moves
from moeval.verdict.drift_rules import CONFIDENCE, TAIL_PROBES

_FEWEST_PROBES, _OUTLIER = 16, 10
_TIPPED = 1.5  # the routers that a mistake tips add up to this many times its signature's energy


class Measured(NamedTuple):
    level: float  # of the short probes
    too_large: bool  # whether that fails, in any direction
    estimates: list[Estimate]
    scan: experts.Scan | None
    tested: float  # the share of (layer, expert) pairs
    lengths: length.Lengths | None
    taken_out: list[Estimate]
    allowance: float  # how many times the noise floor those explain

    @property
    def moved(self) -> bool:
        return self.too_large or any(estimate.failed for estimate in self.estimates)

    @property
    def nearest(self) -> float:
        """The largest estimate of a mistake, over what would fail."""
        possible = (e for e in self.estimates if e.amount > 0 or directions.has_either_sign(e.mistake))
        return max((abs(e.amount) / (e.limit + e.margin) for e in possible), default=0)


def measure(moves: Moves, probes: CheckpointProbes, multiple: float, accepted: Sequence[Accepted] = ()) -> Measured:
    short = np.arange(len(probes.routes))
    level, taken_out = moves.level(short), []
    allowance = left = 1.0  # how many times the noise floor the accepted causes explain: whole, and once taken out
    estimates = directions.estimates(moves, probes.signatures, len(short))
    for each in accepted:
        found = [e for e in estimates if e.mistake.kind == each.cause and e.failed and e.fits]
        best = max(found, key=lambda estimate: estimate.agreement(estimate.rows), default=None)
        if best and _least_size(best) <= each.up_to:
            added = left**2 * best.explained / best.noise
            moves = _without(moves, best, len(short))
            allowance = max(1, min(math.sqrt(allowance**2 + (1 + _TIPPED) * added), level))
            left = max(1, min(math.sqrt(left**2 + _TIPPED * added), moves.level(short)))
            estimates = directions.estimates(moves, probes.signatures, len(short), left)
            estimates = [estimate for estimate in estimates if estimate.mistake.kind != each.cause]
            taken_out.append(best)
    scan = experts.scan(moves, probes, left)
    tested = experts.usable_share(probes, moves.read[short]) if scan else 0.0
    lengths = length.lengths(moves, probes.header.texts.probes, multiple * allowance)
    too_large = _too_large(moves, probes, multiple * left)
    return Measured(level, too_large, estimates, scan, tested, lengths, taken_out, allowance)


def _too_large(moves: Moves, probes: CheckpointProbes, multiple: float) -> bool:
    """The rules for a task's probes, since a fault may touch only short texts, or only these subjects."""
    short = (np.arange(p.rows.start, p.rows.stop) for p in probes.header.texts.probes if not p.length)
    levels = np.array([moves.level(rows) for rows in short if moves.read[rows].mean() > 0.25])
    if len(levels) < _FEWEST_PROBES:
        return False
    outliers = (levels > _OUTLIER * multiple).sum()
    return bool(outliers >= TAIL_PROBES or bound.lower_bound(np.log(levels), CONFIDENCE) > math.log(multiple))


def _least_size(estimate: Estimate) -> float:
    mistake, amount = estimate.mistake, estimate.amount - math.copysign(estimate.margin, estimate.amount)
    # A whole mistake is there or not, so an estimate a little over 1 is 1.
    return min(amount, 1) if mistake.factor is None else abs(directions.factor_of(mistake, amount) - 1)


def _without(moves: Moves, estimate: Estimate, short_rows: int) -> Moves:
    """Short probes on which the signature was not computed are set aside."""
    signature, changes, kept = estimate.signature, moves.changes.copy(), np.ones((len(moves.changes), 1), bool)
    changes[signature.rows] -= estimate.amount * signature.changes
    if signature.rows[0] < short_rows:
        kept[signature.rows[-1] + 1 : short_rows] = False
    return replace(moves, changes=changes, listed=moves.listed & kept, compared=moves.compared & kept)
