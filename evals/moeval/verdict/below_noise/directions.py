"""The size of each known mistake, estimated along its signature, and whether it is beyond what is healthy."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moeval.formats.checkpoint_probes import Mistake, Signature
from moeval.verdict.below_noise.moves import RESOLUTION, Moves, centred, size_of

# The smallest effect that fails: a share of the right value, or of the whole mistake where it has no size.
SMALLEST = {
    "routed_scale": 0.005,
    "shared_scale": 0.005,
    "attention_scale": 0.01,
    "rope": 0.03,
    "norm_epsilon": 0.5,
    "logit_scale": 0.01,
    "layer": 0.05,
    "rank": 0.05,
}
SMALLEST_OF_A_WHOLE = 0.5
# And as a share of the noise floor. A healthy vLLM lies about 0.1 along some signatures, though not along RoPE's.
SMALLEST_OF_THE_NOISE, ROPE_OF_THE_NOISE = 0.15, 0.07
HEALTHY_MULTIPLE = 2  # of the healthy implementations' own estimates, since another's bias can have either sign
ERRORS = 7.5  # five standard errors of an engine at 1.5 times the noise floor
PARTS = ("layer", "rank")
_ON_THE_LOGITS = ("logit_scale", "soft_cap")
_FIT_NEAR, _FIT_FAR = 0.15, 0.5  # the least that names a cause, at the noise floor and far above it
_FLATTENING, _FIT_ON_THE_LOGITS = 1.5, 0.8  # past this level, any harm looks somewhat like flatter logits
_FEWEST_ROWS, _CLIPPED_AT, _STEP = 48, 3, 0.002


@dataclass(frozen=True, eq=False)
class Estimate:
    """Amounts are multiples of the signature. Arrays are weighted, so that healthy rows are of like size."""

    signature: Signature
    amount: float
    margin: float
    limit: float
    rows: np.ndarray
    along: np.ndarray  # the signature
    changes: np.ndarray
    noise: float  # the healthy changes' energy
    level: float

    @property
    def mistake(self) -> Mistake:
        return self.signature.mistake

    @property
    def failed(self) -> bool:
        return bool((self.amount > 0 or has_either_sign(self.mistake)) and abs(self.amount) - self.margin > self.limit)

    @cached_property
    def explained(self) -> float:
        return float(self.amount**2 * (self.along**2).sum())

    @property
    def fit(self) -> float:
        """The share that it explains of what is beyond the noise."""
        energy = (self.changes**2).sum()
        beyond = max(energy - self.noise, energy * (1 - self.level**-2))  # the first leaves out rows that were capped
        return self.explained / max(beyond, self.explained, 1e-12)

    @property
    def fits(self) -> bool:
        """Near the noise, half of what a mistake adds is routers that it tips, and engines' own noise varies too."""
        if self.mistake.kind in _ON_THE_LOGITS and self.level > _FLATTENING:
            return self.fit >= _FIT_ON_THE_LOGITS
        return self.fit >= _FIT_FAR - (_FIT_FAR - _FIT_NEAR) / max(self.level, 1)

    def agreement(self, rows: np.ndarray) -> float:
        """The squared cosine, on those rows."""
        own = np.isin(self.rows, rows)
        along, changes = self.along[own], self.changes[own]
        return float((along * changes).sum() ** 2 / max((along**2).sum() * (changes**2).sum(), 1e-12))


def has_either_sign(mistake: Mistake) -> bool:
    return mistake.slope or mistake.kind in PARTS


def factor_of(mistake: Mistake, amount: float) -> float:
    """What `mistake.what` is multiplied by. Frequencies follow the logarithm of RoPE's base."""
    assert mistake.factor is not None
    return mistake.factor ** np.clip(amount, -1e3, 1e3) if mistake.kind == "rope" else 1 + amount * (mistake.factor - 1)


def estimates(moves: Moves, signatures: list[Signature], short_rows: int, allowance: float = 1) -> list[Estimate]:
    """Of those that the engine's lists reach. `allowance` widens the noise."""
    rows = np.arange(short_rows)
    logit_scale = Mistake(kind="logit_scale", what="logit scale", factor=1 + _STEP, slope=True)
    every = [*signatures, Signature(logit_scale, rows, _STEP * moves.expected[rows])]
    return [found for signature in every if (found := _estimate(moves, signature, allowance))]


def _estimate(moves: Moves, signature: Signature, allowance: float) -> Estimate | None:
    usable = moves.listed[signature.rows].sum(1) > 2
    rows, mistake = signature.rows[usable], signature.mistake
    if len(rows) < _FEWEST_ROWS:
        return None
    listed = moves.listed[rows]
    along, changes, healthy = (
        centred(v, listed) for v in (signature.changes[usable], moves.changes[rows], moves.healthy[:, rows])
    )
    if mistake.kind not in _ON_THE_LOGITS:
        # Any harm flattens the distribution, so that direction is no evidence for one mistake.
        flatter = centred(moves.expected[rows], listed)
        flatter /= np.linalg.norm(flatter, axis=1, keepdims=True).clip(1e-9)
        along, changes, healthy = (
            v - flatter * (v * flatter).sum(-1, keepdims=True) for v in (along, changes, healthy)
        )
    usual, reach = size_of(healthy, listed).mean(0), np.linalg.norm(along, axis=1)
    if not reach.any():
        return None
    # Two healthy runs say little of one row, so its noise is drawn towards the median.
    scale = np.sqrt(usual * np.median(usual) * np.maximum(reach / reach.mean(), 1))[:, None]
    along, changes, healthy = along / scale, changes / scale, healthy / scale
    rounding = listed.sum(1) * (RESOLUTION / scale[:, 0]) ** 2

    amount, changes = _robust(changes, along)
    amounts, runs = map(np.array, zip(*(_robust(run, along) for run in healthy), strict=True))
    energy, noise = (along**2).sum(), (runs**2).sum() / len(runs) + rounding.sum()
    by_row = ((runs - amounts[:, None, None] * along) * along).sum(-1)
    by_probe = np.array([np.bincount(moves.probe[rows], run) for run in by_row])
    # The error is the healthy runs' and not the engine's own, so that noise added to a fault cannot widen it.
    variance = max((by_row**2).sum(), (by_probe**2).sum()) / len(runs) + (rounding * (along**2).mean(1)).sum()
    of_the_noise = ROPE_OF_THE_NOISE if mistake.kind == "rope" else SMALLEST_OF_THE_NOISE
    limit = max(
        _smallest(mistake),
        allowance * of_the_noise * math.sqrt(noise / energy),
        HEALTHY_MULTIPLE * np.abs(amounts).max(),
    )
    margin = allowance * ERRORS * math.sqrt(variance) / energy
    return Estimate(
        signature, amount, margin, limit, rows, along, changes, noise * allowance**2, moves.level(rows) / allowance
    )


def _robust(changes: np.ndarray, along: np.ndarray) -> tuple[float, np.ndarray]:
    """Least squares with each row's residual capped, since a router that tips moves one row far, in any direction."""
    amount, capped = 0.0, changes
    for _ in range(4):
        amount = float((capped * along).sum() / (along**2).sum())
        residual = changes - amount * along
        norms = np.linalg.norm(residual, axis=1, keepdims=True).clip(1e-12)
        capped = amount * along + residual * np.minimum(1, _CLIPPED_AT * np.median(norms) / norms)
    return amount, capped


def _smallest(mistake: Mistake) -> float:
    if mistake.factor is None or not has_either_sign(mistake):
        return SMALLEST_OF_A_WHOLE
    return SMALLEST[mistake.kind] / abs(mistake.factor - 1)
