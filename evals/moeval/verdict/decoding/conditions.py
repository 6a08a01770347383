"""The settings that are sampled under, and the rule that each implies for an engine's own lists."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median, pstdev
from typing import Any

from moeval.formats.requests import Sampling
from moeval.formats.top_k import UNIDENTIFIED
from moeval.verdict.answers import Answer
from moeval.verdict.decoding.draws import Rule
from moeval.verdict.decoding.greedy import TOLERANCE

Firsts = Mapping[str, Mapping[int, float]]  # by prompt, the list for its first token under greedy decoding
_MASKED = -1000.0  # servers give a token that was filtered out a value far below this
_SAME_SLOPE = 0.12
_RENORMALISED = 0.1  # nats
_FILTERED, _MASS_SLACK, _OUTSIDE = 0.02, 0.05, 0.02  # nats; and two shares of a list's probability
_FEWEST_PROMPTS, _FEWEST_TOKENS, _LEAST_SPREAD = 5, 4, 0.2
# These change the logits in ways that log-probabilities cannot follow. With each, the value that is off.
_NOT_MODELLED = {
    **dict.fromkeys(("repetition_penalty", "typical_p", "num_beams"), 1),
    **dict.fromkeys(
        ("presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0
    ),
    **dict.fromkeys(("suppress_tokens", "bad_words_ids", "sequence_bias"), None),
}


@dataclass(eq=False)
class Condition:
    name: str
    sampling: Sampling  # if it is unset, its values are those that the engine should then take
    min_p: float = 0.0
    may_be_greedy: bool = False
    answers: list[Answer] = field(default_factory=list)

    def slope(self, firsts: Firsts) -> float | None:
        """How much steeper its lists are than the greedy ones for the same prompts."""
        slopes = []
        for ours, greedy in self._pairs(firsts):
            shared = [token for token in ours.keys() & greedy.keys() - {UNIDENTIFIED} if ours[token] > _MASKED]
            if len(shared) >= _FEWEST_TOKENS and (spread := pstdev(greedy[token] for token in shared)) > _LEAST_SPREAD:
                slopes.append(pstdev(ours[token] for token in shared) / spread)
        return median(slopes) or None if len(slopes) >= _FEWEST_PROMPTS else None

    def rule(self, firsts: Firsts, after_temperature: bool) -> Rule:
        asked = self.sampling
        expected = 1 / asked.temperature if after_temperature else 1.0
        slope = self.slope(firsts) or expected
        # Lists that were scaled by another temperature than the one asked for must not excuse the tokens.
        slope = expected if abs(math.log(slope / expected)) < _SAME_SLOPE else slope
        top_p = 1.0 if self._after_truncation(firsts, slope) else asked.top_p
        return Rule(round(1 / asked.temperature / slope, 9), top_p, asked.top_k, self.min_p)

    def share_beyond_top_p(self, firsts: Firsts) -> float:
        """Lists that come after the filters look right under any top-p, so they are held to the greedy ones."""
        pairs, limit = self._pairs(firsts), self.sampling.top_p + _MASS_SLACK
        if self.sampling.temperature != 1 or not pairs or median(_rise(*pair) for pair in pairs) < _FILTERED:
            return 0.0
        shares = [
            sum(math.exp(ours.get(token, _MASKED)) for token in beyond)
            for ours, greedy in pairs
            if (beyond := [token for token in greedy if token != UNIDENTIFIED and _ahead(token, greedy) > limit])
        ]
        return median(shares) if len(shares) >= _FEWEST_PROMPTS and median(shares) > _OUTSIDE else 0.0

    def _after_truncation(self, firsts: Firsts, slope: float) -> bool:
        lists = [top for answer in self.answers for top in answer.reply.top if top]
        rises = [_rise(*pair) for pair in self._pairs(firsts)]
        masked = any(min(top.values()) < _MASKED for top in lists)
        return masked or (slope == 1 and bool(rises) and median(rises) > _RENORMALISED)

    def _pairs(self, firsts: Firsts) -> Sequence[tuple[Mapping[int, float], Mapping[int, float]]]:
        """Of replies with no position left out, since otherwise the first list may be a later token's."""
        ours = {label: reply.top[0] for label, _, reply in self.answers if any(reply.top[:1]) and not reply.unread[:-1]}
        return [(top, firsts[label]) for label, top in ours.items()]


def _rise(ours: Mapping[int, float], greedy: Mapping[int, float]) -> float:
    return max(ours.values()) - max(greedy.values())


def _ahead(token: int, top: Mapping[int, float]) -> float:
    """The probability of the tokens that are likelier by more than rounding."""
    return sum(math.exp(value) for value in top.values() if value > top[token] + TOLERANCE)


def stated() -> list[Condition]:
    """One setting at a time, and then the pairs whose result hardly depends on the order that an engine takes."""
    return [
        Condition("temperature 0.7", Sampling(temperature=0.7)),
        Condition("temperature 1", Sampling()),
        Condition("top_p 0.7", Sampling(top_p=0.7)),
        Condition("top_k 3", Sampling(top_k=3)),
        Condition("temperature 1.5 and top_k 5", Sampling(temperature=1.5, top_k=5)),
        Condition("top_p 0.7 and top_k 16", Sampling(top_p=0.7, top_k=16)),
    ]


def unset(config: Mapping[str, Any]) -> Condition | str:
    """What generation_config.json asks for, or why that cannot be checked."""
    if others := [key for key, off in _NOT_MODELLED.items() if config.get(key) and config[key] != off]:
        return f"generation_config.json sets {others[0]}, whose effect log-probabilities do not show"
    neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
    values = neutral | {key: config[key] for key in neutral if config.get(key) is not None}
    if wrong := [
        key for key, value in values.items() if not isinstance(value, int | float) or not math.isfinite(value)
    ]:
        return f"{wrong[0]} in generation_config.json is not a number"
    top_k = max(0, int(values["top_k"])) if values["temperature"] > 0 else 1
    sampling = Sampling(max(0, values["temperature"]) or 1.0, values["top_p"], top_k, unset=True)
    # Without do_sample transformers is greedy, and servers sample.
    return Condition("no sampling fields", sampling, max(0, values["min_p"]), not config.get("do_sample"))
