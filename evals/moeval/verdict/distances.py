"""How far an engine's log-probabilities lie from a probe's, token by token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moeval.formats import top_k
from moeval.formats.evidence import Probe
from moeval.formats.run import UNKNOWN
from moeval.formats.top_k import TopLists

LEAST_DOUBT = 1e-3  # added to 1 − p, below which a float32 sum over a large vocabulary cannot be trusted


class TopChanges(NamedTuple):
    """[positions, ranks]."""

    changes: np.ndarray
    compared: np.ndarray


def log_odds(logprobs: Any) -> np.ndarray:
    """A near-certain token's log-probability stays at 0 while its lead over the others shrinks. Its odds move."""
    return np.asarray(logprobs) - np.log(LEAST_DOUBT - np.expm1(np.minimum(logprobs, 0)))


def top_changes(reference: TopLists, measured: TopLists) -> TopChanges:
    """A token that only one side lists has moved at least as far as the other side's edge."""
    ranks = min(reference.tokens.shape[1], measured.tokens.shape[1], top_k.COMPARED)
    same = (reference.tokens[:, :, None] == measured.tokens[:, None, :]) & (reference.tokens >= 0)[:, :, None]
    found = (same * measured.logprobs[:, None, :]).sum(2)
    fallen = np.maximum(reference.logprobs - edge(measured), 0)
    changes = np.where(same.any(2), np.abs(found - reference.logprobs), fallen)[:, :ranks]
    intruders = (measured.tokens >= 0) & ~same.any(1)
    changes += (intruders * np.maximum(measured.logprobs - edge(reference), 0))[:, :ranks]
    # A token that may be listed under an unidentified name would count as unchanged, and dilute the rest.
    hidden = ~same.any(2) & (fallen == 0) & (measured.tokens == top_k.UNIDENTIFIED).any(1, keepdims=True)
    compared = ((reference.tokens >= 0) & ~hidden)[:, :ranks] & measured.listed[:, :ranks]
    return TopChanges(changes * compared, compared)


def edge(lists: TopLists) -> np.ndarray:
    """The most that a token which is not named can have, [positions, 1]."""
    lowest = np.where(lists.listed, lists.logprobs, 0).min(1, keepdims=True)
    return np.where(lists.tokens == top_k.UNIDENTIFIED, lists.logprobs, lowest).max(1, keepdims=True)


def rejections(probe: Probe, chosen: Sequence[int]) -> np.ndarray:
    """How far below its likeliest token the reference puts each chosen token, at least."""
    ids, forced = np.array(chosen), np.array(probe.logprobs)
    # Whatever else is known, another token has at most the probability that the probe's own leaves.
    gaps = np.where(ids == probe.tokens, 0, np.maximum(log_odds(forced), 0))
    if probe.top:
        top = top_k.unpack(probe.top)
        named = top.tokens == ids[:, None]
        at_most = np.where(named.any(1), (named * top.logprobs).sum(1), edge(top)[:, 0])
        at_most = np.where(ids == probe.tokens, forced, at_most)  # another engine may have chosen the probe's token
        below_best = np.where(top.listed[:, 0], top.logprobs[:, 0] - at_most, 0)
        gaps = np.where(named.any(1), below_best, np.maximum(below_best, gaps))
    for position, (alternatives, below) in enumerate(zip(probe.alternatives, probe.alternative_gaps, strict=True)):
        if alternatives and chosen[position] != probe.tokens[position]:
            listed = chosen[position] in alternatives
            gaps[position] = below[alternatives.index(chosen[position])] if listed else max(below[-1], gaps[position])
    return np.where(ids == UNKNOWN, 0, gaps)
