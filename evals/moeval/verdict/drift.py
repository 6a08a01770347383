"""The drift check: how far log-probabilities moved, against how far healthy implementations move them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from moeval import toplists
from moeval.references.evidence import Distances, Probe, Probes
from moeval.runs import UNKNOWN, Path, Reading
from moeval.verdict import bound
from moeval.verdict.distances import log_odds, rejections, top_changes
from moeval.verdict.results import DriftFinding, MovedToken, Scale

# In nats. Below these, a distance is the rounding of float32, or of a packed list.
FLOORS: dict[Scale, float] = {"log-probability": 1e-4, "log-odds": 0.01, "top-k": 0.002}
CONFIDENCE = 0.9999
TAIL_MULTIPLE = 30  # of the healthy 99th percentile
TAIL_FLOOR = 1.0  # nats
TAIL_PROBES = 2
LONE_TOKEN_MULTIPLE = 5  # of the tail limit
PROBE_MULTIPLE = 10  # of the healthy distance
PROBE_FLOOR = 0.02  # nats a token
LEAST_COMPARED = 0.75  # of the probes' tokens
_TOKENS_SHOWN, _CONTEXT_SHOWN = 3, 8
_Pairs = list[tuple[Probe, Reading]]


class _OnScale(NamedTuple):
    """Mean absolute changes, for each probe that has them."""

    scale: Scale
    probes: list[str]
    distances: np.ndarray
    healthy: np.ndarray

    @property
    def log_ratios(self) -> np.ndarray:
        return np.log(np.maximum(self.distances, FLOORS[self.scale]) / np.maximum(self.healthy, FLOORS[self.scale]))

    @property
    def floored(self) -> bool:
        return bool(max(self.distances.mean(), self.healthy.mean()) < FLOORS[self.scale])

    @property
    def ruined(self) -> set[str]:
        limits = np.maximum(PROBE_MULTIPLE * np.maximum(self.healthy, self.healthy.mean()), PROBE_FLOOR)
        return {probe for probe, beyond in zip(self.probes, self.distances > limits, strict=True) if beyond}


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


def check_drift(
    stored: Probes, readings: Sequence[Reading], path: Path, multiple: float, quantiser: str | None = None
) -> DriftFinding:
    """`quantiser` is the engine's, if it states one."""
    by_id = {reading.id: reading for reading in readings if reading.path == path}
    pairs = [(probe, by_id[probe.id]) for probe in stored.probes]
    p99, usual = stored.healthy_p99, [probe.distances for probe in stored.probes]
    # Rounding the logits is most of a healthy engine's noise, so one that did not round them is held to less.
    allowed = [probe.unrounded if probe.unrounded and r.unrounded else probe.distances for probe, r in pairs]
    if stored.quantised and stored.quantised.recipe != quantiser:
        p99 = stored.quantised.other_recipe_p99
        allowed = usual = [probe.other_recipe or probe.distances for probe in stored.probes]

    top = _on_top_k(stored, pairs, allowed)
    scales = [_on_tokens("log-probability", pairs, [floor.healthy for floor in allowed], np.asarray), *top]
    if None not in (odds := [floor.healthy_odds for floor in allowed]):
        scales.append(_on_tokens("log-odds", pairs, odds, log_odds))
    bounds = [(math.exp(bound.lower_bound(scale.log_ratios, CONFIDENCE)), scale) for scale in scales]
    # With both sides under its floor a scale reads 1× and very sure, which says nothing.
    telling = [(low, scale) for low, scale in bounds if not scale.floored or low > multiple]
    lower_bound, surest = max(telling or bounds, key=lambda pair: pair[0])

    # The mean alone misses a fault that ruins one token in hundreds, or that picks wrongly from right values.
    limit = max(TAIL_MULTIPLE * p99, TAIL_FLOOR)
    severities = [np.maximum(_changes(p, r, np.asarray), rejections(p, r.picks)) for p, r in pairs]
    plain = _on_tokens("log-probability", pairs, [floor.healthy for floor in usual], np.asarray)
    ruined = plain.ruined.union(*(scale.ruined for scale in top))
    tail = [p.id for p, worst in zip(stored.probes, severities, strict=True) if worst.max() > limit or p.id in ruined]
    tail_failed = len(tail) >= TAIL_PROBES or max(map(np.max, severities)) > LONE_TOKEN_MULTIPLE * limit

    worst = sorted(range(len(pairs)), key=lambda index: -severities[index].max())[:_TOKENS_SHOWN]
    return DriftFinding(
        failed=lower_bound > multiple or tail_failed,
        path=path,
        among_items=any(reading.among_items for _, reading in pairs),
        probes=len(pairs),
        unread=sum(len(reading.unread) for _, reading in pairs),
        top_k=bool(top),
        scale=surest.scale,
        distance=surest.distances.mean(),
        healthy=surest.healthy.mean(),
        ratio=math.exp(surest.log_ratios.mean()),
        lower_bound=lower_bound,
        multiple=multiple,
        smallest_ratio=multiple * math.exp(bound.margin(surest.log_ratios, CONFIDENCE)),
        tail_limit=limit,
        tail_probes=tail,
        tail_failed=tail_failed,
        worst=[_moved_token(*pairs[index], int(severities[index].argmax())) for index in worst],
    )


def _changes(probe: Probe, reading: Reading, scale: Callable[[Any], np.ndarray]) -> np.ndarray:
    changes = np.abs(scale(reading.logprobs) - scale(probe.logprobs))
    changes[reading.unread] = 0
    return changes


def _on_tokens(scale: Scale, pairs: _Pairs, healthy: Sequence[Any], convert: Callable[[Any], np.ndarray]) -> _OnScale:
    distances = [_changes(p, r, convert).sum() / (len(r.logprobs) - len(r.unread)) for p, r in pairs]
    return _OnScale(scale, [probe.id for probe, _ in pairs], np.array(distances), np.array(healthy))


def _on_top_k(stored: Probes, pairs: _Pairs, allowed: Sequence[Distances]) -> list[_OnScale]:
    """Empty unless both sides list alternatives, for most of the probes."""
    ids, distances, healthy = [], [], []
    for (probe, reading), floor in zip(pairs, allowed, strict=True):
        if probe.top and reading.top and floor.healthy_top is not None:
            changes, compared = top_changes(toplists.unpack(probe.top), toplists.unpack(reading.top))
            if compared[:, 1:].any():
                ids.append(probe.id)
                distances.append(changes.sum() / compared.sum())
                by_rank = stored.top_by_rank[: compared.shape[1]]
                healthy.append(floor.healthy_top * np.average(by_rank, weights=compared.sum(0)))
    enough = len(ids) >= max(2, LEAST_COMPARED * len(pairs))
    return [_OnScale("top-k", ids, np.array(distances), np.array(healthy))] if enough else []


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
