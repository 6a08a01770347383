"""The drift check's mean and tail rules: how far log-probabilities moved, against the noise floor."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from moeval.formats import top_k
from moeval.formats.evidence import NoiseFloor, Probe, Probes
from moeval.formats.result import DriftFinding, MovedToken, Scale
from moeval.formats.run import UNKNOWN, Phase, TokenLogprobs
from moeval.verdict import bound
from moeval.verdict.distances import log_odds, rejections, top_changes

# In nats. Below these, a distance is the rounding of float32, or of a packed list.
RESOLUTION: dict[Scale, float] = {"log-probability": 1e-4, "log-odds": 0.01, "top-k": 0.002}
CONFIDENCE = 0.9999
TAIL_MULTIPLE = 30  # of the healthy 99th percentile
TAIL_FLOOR = 1.0  # nats
TAIL_PROBES = 2
LONE_TOKEN_MULTIPLE = 5  # of the tail limit
PROBE_MULTIPLE = 10  # of the noise floor
PROBE_FLOOR = 0.02  # nats a token
LEAST_COMPARED = 0.75  # of the probes' tokens
_TOKENS_SHOWN, _CONTEXT_SHOWN = 3, 8
_Pairs = list[tuple[Probe, TokenLogprobs]]


class _OnScale(NamedTuple):
    """Mean absolute changes, for each probe that has them."""

    scale: Scale
    probes: list[str]
    distances: np.ndarray
    floors: np.ndarray

    @property
    def log_ratios(self) -> np.ndarray:
        return np.log(
            np.maximum(self.distances, RESOLUTION[self.scale]) / np.maximum(self.floors, RESOLUTION[self.scale])
        )

    @property
    def unresolved(self) -> bool:
        return bool(max(self.distances.mean(), self.floors.mean()) < RESOLUTION[self.scale])

    @property
    def outliers(self) -> set[str]:
        limits = np.maximum(PROBE_MULTIPLE * np.maximum(self.floors, self.floors.mean()), PROBE_FLOOR)
        return {probe for probe, beyond in zip(self.probes, self.distances > limits, strict=True) if beyond}


def too_few_scored(stored: Probes, token_logprobs: Sequence[TokenLogprobs], phase: Phase) -> str | None:
    """Why these log-probabilities are too few to judge, if they are."""
    by_id = {scored.id: scored for scored in token_logprobs if scored.phase == phase}
    compared = total = 0
    for probe in stored.probes:
        scored, count = by_id.get(probe.id), len(probe.tokens)
        if scored is None or not len(scored.logprobs) == len(scored.chosen) == count > len(scored.missing):
            return f"the run lacks the {phase} log-probabilities of probe {probe.id}"
        compared, total = compared + count - len(scored.missing), total + count
    if compared < LEAST_COMPARED * total:
        return f"only {compared} of {total} probe tokens could be compared in {phase}; {LEAST_COMPARED:.0%} are needed"
    return None


def check_drift(
    stored: Probes, token_logprobs: Sequence[TokenLogprobs], phase: Phase, multiple: float, quantiser: str | None = None
) -> DriftFinding:
    """`quantiser` is the engine's, if it states one."""
    by_id = {scored.id: scored for scored in token_logprobs if scored.phase == phase}
    pairs = [(probe, by_id[probe.id]) for probe in stored.probes]
    p99, usual = stored.floor_p99, [probe.noise_floor for probe in stored.probes]
    # Rounding the logits is most of a healthy engine's noise, so one that did not round them is held to less.
    allowed = [
        probe.float32_floor if probe.float32_floor and r.float32_logits else probe.noise_floor for probe, r in pairs
    ]
    if stored.quantised and stored.quantised.recipe != quantiser:
        p99 = stored.quantised.other_recipe_p99
        allowed = usual = [probe.other_recipe or probe.noise_floor for probe in stored.probes]

    top = _on_top_k(stored, pairs, allowed)
    scales = [_on_tokens("log-probability", pairs, [floor.floor_logprob for floor in allowed], np.asarray), *top]
    if None not in (odds := [floor.floor_log_odds for floor in allowed]):
        scales.append(_on_tokens("log-odds", pairs, odds, log_odds))
    bounds = [(math.exp(bound.lower_bound(scale.log_ratios, CONFIDENCE)), scale) for scale in scales]
    # With both sides under its resolution a scale reads 1× and very sure, which says nothing.
    telling = [(low, scale) for low, scale in bounds if not scale.unresolved or low > multiple]
    lower_bound, surest = max(telling or bounds, key=lambda pair: pair[0])

    # The mean alone misses a fault that spoils one token in hundreds, or that chooses wrongly from right values.
    limit = max(TAIL_MULTIPLE * p99, TAIL_FLOOR)
    severities = [np.maximum(_changes(p, r, np.asarray), rejections(p, r.chosen)) for p, r in pairs]
    plain = _on_tokens("log-probability", pairs, [floor.floor_logprob for floor in usual], np.asarray)
    outliers = plain.outliers.union(*(scale.outliers for scale in top))
    tail = [p.id for p, worst in zip(stored.probes, severities, strict=True) if worst.max() > limit or p.id in outliers]
    tail_failed = len(tail) >= TAIL_PROBES or max(map(np.max, severities)) > LONE_TOKEN_MULTIPLE * limit

    worst = sorted(range(len(pairs)), key=lambda index: -severities[index].max())[:_TOKENS_SHOWN]
    return DriftFinding(
        failed=lower_bound > multiple or tail_failed,
        phase=phase,
        among_items=any(scored.among_items for _, scored in pairs),
        probes=len(pairs),
        missing=sum(len(scored.missing) for _, scored in pairs),
        top_k=bool(top),
        scale=surest.scale,
        distance=surest.distances.mean(),
        noise_floor=surest.floors.mean(),
        ratio=math.exp(surest.log_ratios.mean()),
        lower_bound=lower_bound,
        multiple=multiple,
        smallest_ratio=multiple * math.exp(bound.margin(surest.log_ratios, CONFIDENCE)),
        tail_limit=limit,
        tail_probes=tail,
        tail_failed=tail_failed,
        worst=[_moved_token(*pairs[index], int(severities[index].argmax())) for index in worst],
    )


def _changes(probe: Probe, scored: TokenLogprobs, scale: Callable[[Any], np.ndarray]) -> np.ndarray:
    changes = np.abs(scale(scored.logprobs) - scale(probe.logprobs))
    changes[scored.missing] = 0
    return changes


def _on_tokens(scale: Scale, pairs: _Pairs, floors: Sequence[Any], convert: Callable[[Any], np.ndarray]) -> _OnScale:
    distances = [_changes(p, r, convert).sum() / (len(r.logprobs) - len(r.missing)) for p, r in pairs]
    return _OnScale(scale, [probe.id for probe, _ in pairs], np.array(distances), np.array(floors))


def _on_top_k(stored: Probes, pairs: _Pairs, allowed: Sequence[NoiseFloor]) -> list[_OnScale]:
    """Empty unless both sides list alternatives, for most of the probes."""
    ids, distances, floors = [], [], []
    for (probe, scored), floor in zip(pairs, allowed, strict=True):
        if probe.top and scored.top and floor.floor_top_k is not None:
            changes, compared = top_changes(top_k.unpack(probe.top), top_k.unpack(scored.top))
            if compared[:, 1:].any():
                ids.append(probe.id)
                distances.append(changes.sum() / compared.sum())
                by_rank = stored.top_by_rank[: compared.shape[1]]
                floors.append(floor.floor_top_k * np.average(by_rank, weights=compared.sum(0)))
    enough = len(ids) >= max(2, LEAST_COMPARED * len(pairs))
    return [_OnScale("top-k", ids, np.array(distances), np.array(floors))] if enough else []


def _moved_token(probe: Probe, scored: TokenLogprobs, position: int) -> MovedToken:
    chosen_token = scored.chosen[position]
    return MovedToken(
        probe=probe.id,
        position=position,
        tokens=probe.tokens[max(0, position - _CONTEXT_SHOWN) : position + 1],
        reference=probe.logprobs[position],
        measured=scored.logprobs[position],
        rejected_token=None if chosen_token in (probe.tokens[position], UNKNOWN) else chosen_token,
    )
