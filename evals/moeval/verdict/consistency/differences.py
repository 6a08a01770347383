"""How far a probe under a condition lies from its plain run, and each of the two from the reference."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeFloat

from moeval.formats import top_k
from moeval.formats.evidence import Probes
from moeval.formats.precision import Precision
from moeval.formats.requests import Reply
from moeval.formats.run import UNKNOWN, Phase
from moeval.util.schema import Frozen, Versioned
from moeval.verdict.consistency.texts import Text
from moeval.verdict.distances import top_changes

OUTLIER_MULTIPLE, LEAST_MEAN_LIMIT = 10, 0.02  # of the noise floor; in nats
TOKEN_MULTIPLE, LEAST_TOKEN_LIMIT = 30, 1.0  # of its 99th percentile; in nats
_RESOLUTION = 0.002  # nats, of a packed list
_AT_THEIR_WORST = ("change", "worst", "mean_excess", "token_excess")


class Floors(NamedTuple):
    """What rounding does, in nats."""

    logprob: float
    top_k: float
    p99: float


# Without a row: Granite 3.1 1B-A400M's in bfloat16, the noisiest of the shipped rows, and multiples of it.
_ASSUMED = Floors(0.0156, 0.115, 0.133)
_IN_FLOAT32, _QUANTISED = 0.1, 3.0
_OTHER_TEXT = 2.0  # times a row's floors, for a probe that is not the row's


class Trial(Frozen):
    """One probe under one condition."""

    probe: str
    equal: bool  # to the plain run, bit for bit
    change: NonNegativeFloat  # the mean from the plain run, in nats
    worst: NonNegativeFloat  # one token's
    mean_excess: NonNegativeFloat  # the means, over what rounding can explain
    token_excess: NonNegativeFloat
    # From the reference if there is a `floor`; otherwise, for decode, from the plain run in prefill.
    distance: NonNegativeFloat | None = None
    plain_distance: NonNegativeFloat | None = None
    floor: NonNegativeFloat | None = None


class Series(Frozen):
    condition: str
    phase: Phase
    confirmed: bool  # by the engine's counters, or by the requests alone
    trials: list[Trial]


class Observed(Versioned):
    """What a run keeps."""

    format: Literal[1] = 1
    probes: str | None = None  # the digest of the row's
    batch_invariant: bool
    cold: bool  # the counters show that the plain run took nothing from the cache
    series: list[Series]
    left_out: dict[str, str]  # by condition, why


class _Values(NamedTuple):
    logprobs: np.ndarray  # NaN where missing
    chosen: Sequence[int]
    top: Sequence[Mapping[int, float]]
    lists: top_k.TopLists | None  # `top` as arrays


def assumed_floors(precision: Precision) -> Floors:
    quantised = precision.quant_algo or precision.kv_cache_quant_algo
    scale = _QUANTISED if quantised else _IN_FLOAT32 if precision.dtype == "float32" else 1
    return Floors(*(scale * floor for floor in _ASSUMED))


def row_floors(text: Text, row: Probes, assumed: Floors) -> Floors:
    tops = [probe.floor_top_k for probe in row.probes if probe.floor_top_k is not None]
    logprob, top = fmean(probe.floor_logprob for probe in row.probes), fmean(tops or [assumed.top_k])
    if own := text.stored:
        return Floors(max(own.floor_logprob, logprob), max(own.floor_top_k or 0, top), row.floor_p99)
    return Floors(*(_OTHER_TEXT * floor for floor in (logprob, top, row.floor_p99)))


def compare(
    text: Text,
    reply: Reply,
    plain: Reply,
    floors: Floors,
    start: int = 0,
    witness: Reply | None = None,
    *,
    same_request: bool = True,
) -> Trial | None:
    """None if they share no position. `reply` covers some of the tokens that `plain` does, from `start` on."""
    ours, theirs = _values(reply), _values(plain, slice(start, start + len(reply.tokens)))
    moved = np.abs(ours.logprobs - theirs.logprobs)
    if np.isnan(moved).all():
        return None
    # A wrong choice from right values shows only in the chosen tokens.
    each = np.fmax(moved, np.maximum(_rejections(ours, theirs), _rejections(theirs, ours)))
    mean, in_lists = float(np.nanmean(moved)), _top_distance(theirs, ours) or 0
    limits = [max(OUTLIER_MULTIPLE * floor, LEAST_MEAN_LIMIT) for floor in floors[:2]]
    read = np.flatnonzero(~np.isnan(moved)).tolist()
    # Another request may leave other positions unread, as when it starts within a character.
    read_alike = not same_request or np.array_equal(np.isnan(ours.logprobs), np.isnan(theirs.logprobs))
    return Trial(
        probe=text.id,
        equal=read_alike and _bits(ours, read) == _bits(theirs, read),
        change=max(mean, float(each.mean())),
        worst=each.max(),
        mean_excess=max(mean / limits[0], in_lists / limits[1]),
        token_excess=each.max() / max(TOKEN_MULTIPLE * floors.p99, LEAST_TOKEN_LIMIT),
        **({} if start else _from_a_third(text, ours, theirs, reply.unrounded, witness)),
    )


def one_a_probe(trials: Iterable[Trial]) -> list[Trial]:
    """Copies of a probe share its plain run, so the rules must count them once: by the worst, and the mean distance."""
    copies = defaultdict[str, list[Trial]](list)
    for trial in trials:
        copies[trial.probe].append(trial)
    merged = []
    for alike in copies.values():
        fields = {name: max(getattr(trial, name) for trial in alike) for name in _AT_THEIR_WORST}
        fields["equal"] = all(trial.equal for trial in alike)
        if alike[0].distance:
            fields["distance"] = fmean(trial.distance for trial in alike if trial.distance)
        merged.append(alike[0].model_copy(update=fields))
    return merged


def _bits(values: _Values, read: Sequence[int]) -> list[object]:
    """Only the values of a list, since of tokens that tie at its end, either may be listed."""
    lists = [sorted(top.values()) for top in values.top]
    return [(values.logprobs[at], values.chosen[at], lists[at : at + 1]) for at in read]


def _from_a_third(text: Text, ours: _Values, plain: _Values, float32: bool, witness: Reply | None) -> dict[str, float]:
    read = slice(text.skipped, text.skipped + len(ours.logprobs))
    if stored := text.stored:
        lists = top_k.TopLists(*(array[read] for array in top_k.unpack(stored.top))) if stored.top else None
        third = _Values(np.array(stored.logprobs[read]), (), (), lists)
    elif witness:
        third = _values(witness, read)
    else:
        return {}
    floors = stored and ((float32 and stored.float32_floor) or stored.noise_floor)
    distance, plain_distance = _top_distance(third, ours), _top_distance(third, plain)
    floor, least = floors.floor_top_k if floors else None, _RESOLUTION
    if distance is None or plain_distance is None or (floors and floor is None):
        changes = np.abs(np.stack([ours.logprobs, plain.logprobs]) - third.logprobs)
        if not (both := ~np.isnan(changes).any(0)).any():
            return {}
        (distance, plain_distance), least = changes[:, both].mean(1), _RESOLUTION / 20
        floor = floors.floor_logprob if floors else None
    found = {"distance": distance, "plain_distance": plain_distance, "floor": floor}
    return {name: max(float(value), least) for name, value in found.items() if value is not None}


def _values(reply: Reply, read: slice = slice(None)) -> _Values:
    logprobs = np.array(reply.logprobs, float)
    logprobs[list(reply.unread)] = np.nan
    top = tuple(getattr(reply, "top", ()))[read]
    packed = top_k.pack(top, top_k.ASKED_FOR)
    return _Values(logprobs[read], tuple(reply.tokens)[read], top, top_k.unpack(packed) if packed else None)


def _top_distance(first: _Values, second: _Values) -> float | None:
    if first.lists is None or second.lists is None:
        return None
    changes, compared = top_changes(first.lists, second.lists)
    return float(changes.sum() / compared.sum()) if compared[:, 1:].any() else None


def _rejections(chooser: _Values, other: _Values) -> np.ndarray:
    """How far below its own choice `other` puts the token that `chooser` chose, at least."""
    gaps = np.zeros(len(chooser.chosen))
    for at, (token, own, listed) in enumerate(zip(chooser.chosen, other.chosen, other.top, strict=False)):
        if token != own and token != UNKNOWN and own != UNKNOWN and own in listed:
            gaps[at] = listed[own] - listed.get(token, listed.get(top_k.UNIDENTIFIED, min(listed.values())))
    return np.clip(gaps, 0, 64)
