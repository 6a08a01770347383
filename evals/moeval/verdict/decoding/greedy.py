"""A greedy token is the top of the engine's own list, whatever its neighbours ask for."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moeval.formats.causes import Cause
from moeval.formats.requests import Generate, Sampling, Tokens
from moeval.formats.run import UNKNOWN
from moeval.formats.top_k import UNIDENTIFIED
from moeval.verdict.answers import LISTED, SHOWN, Answer, Position, Report

TOLERANCE = 0.25  # nats: one step of bfloat16 for a logit below 64
_CONTEXT_SHOWN = 8
_UNVERIFIED = "drafts seem to be accepted unverified: tokens other than the likeliest follow the first of an answer"
_LETTERS = "QXZJ"


class _Miss(NamedTuple):
    label: str
    position: Position
    best: int
    gap: float


def gap_to_best(position: Position) -> float:
    named = {token: value for token, value in position.top.items() if token != UNIDENTIFIED}
    value = position.logprob
    if position.token != UNKNOWN and UNIDENTIFIED not in position.top:  # the value given may be another token's
        value = min(value, named.get(position.token, min(named.values())))
    return max(named.values(), default=value) - value


def crowd(prompts: Mapping[str, Tokens], tokenizer: Any, *, restrict: bool, sample: bool) -> list[tuple[str, Generate]]:
    """Greedy requests among others that have settings of their own, and that end first and so give up their places."""
    letters = [tokenizer.encode(letter, add_special_tokens=False)[-1] for letter in _LETTERS]
    requests = []
    for at, (label, prompt) in enumerate(prompts.items()):
        allowed = (letters[at % len(letters)],)
        requests += [(label, Generate(prompt, 2 + at % 7, allowed=allowed))] * restrict
        requests += [(label, Generate(prompt, 3 + at % 5, sampling=Sampling(seed=at), top=1))] * sample
        requests.append((label, Generate(prompt, 4 + at % 5, stop=("e",) * (at % 3 == 0))))  # a server adds penalties
        requests.append((label, Generate(prompt, 12 + at % 5, top=LISTED)))
    return requests if restrict or sample else []


def judge_greedy(alone: Sequence[Answer], crowded: Sequence[Answer], tokenizer: Any, *, drafts: bool = False) -> Report:
    greedy = [answer for answer in crowded if not (answer.request.sampling or answer.request.allowed)]
    first, second = _misses(alone), _misses(greedy)
    count = sum(len(list(answer.positions())) for answer in [*alone, *greedy])
    text = f"{count - len(first) - len(second):,} of {count:,} tokens are the top of the engine's own list"
    misses = sorted(first or second, key=lambda miss: -miss.gap)
    masks = {token for answer in crowded for token in answer.request.allowed}
    causes = [_cause(misses, masks, only_crowded=not first)] if misses else []
    if drafts and first and _only_where_drafted(misses, {answer.request.prompt for answer in alone}):
        causes = [Cause(kind="unverified_draft", text=_UNVERIFIED, size=misses[0].gap)]
    details = [
        f"{miss.label}: after {_spelt(tokenizer, miss.position.context[-_CONTEXT_SHOWN:])!r} it chose "
        f"{_spelt(tokenizer, [miss.position.token])!r}, "
        f"at least {miss.gap:.2f} nats below {_spelt(tokenizer, [miss.best])!r}"
        for miss in misses[:SHOWN]
    ]
    return Report.of("greedy", text, causes, details, could_fail=count > 0)


def judge_allowed(crowded: Sequence[Answer], tokenizer: Any) -> Report:
    restricted = [answer for answer in crowded if answer.request.allowed]
    if not (served := [answer for answer in restricted if not answer.reply.declined]):
        why = restricted[0].reply.declined if restricted else "the engine takes no such setting"
        return Report(notes=[f"allowed tokens were not checked: {why}"])
    details = []
    for label, request, reply in served:
        text = tokenizer.decode(list(reply.tokens)) if reply.text is None else reply.text
        if set(text) - {" ", *(allowed := tokenizer.decode(list(request.allowed)))}:
            details.append(f"{label}: only {allowed!r} was allowed, and the answer is {text!r}")
    share = len(details) / len(served)
    cause = Cause(kind="allowed_tokens", text="a request's own allowed tokens are not always in force", size=share)
    text = f"{len(served) - len(details)} of {len(served)} answers keep to their allowed tokens"
    return Report.of("allowed", text, [cause] * bool(details), details[:SHOWN], could_fail=True)


def _misses(answers: Sequence[Answer]) -> list[_Miss]:
    return [
        _Miss(answer.label, position, max(position.top.keys() - {UNIDENTIFIED}, key=position.top.__getitem__), gap)
        for answer in answers
        for position in answer.positions()
        if (gap := gap_to_best(position)) > TOLERANCE
    ]


def _only_where_drafted(misses: Sequence[_Miss], prompts: set[Tokens]) -> bool:
    """An answer's first token is never a draft. A repetition penalty turns from old tokens to new ones."""
    to_new = sum(
        miss.best in miss.position.context and miss.position.token not in miss.position.context for miss in misses
    )
    return 2 * to_new < len(misses) and not any(tuple(miss.position.context) in prompts for miss in misses)


def _cause(misses: Sequence[_Miss], masks: set[int], *, only_crowded: bool) -> Cause:
    """`misses` has the largest first."""
    if only_crowded and 2 * sum(miss.position.token in masks for miss in misses) > len(misses):
        kind, text = "allowed_tokens", "a request is held to the tokens that were allowed to a neighbour"
    elif only_crowded:
        kind, text = "neighbour", "greedy tokens go wrong only beside requests with other settings"
    elif len(misses) > 2 and all(miss.best in miss.position.context for miss in misses) and not _late(misses):
        kind, text = "repetition_penalty", "a repetition penalty is on: every token passed over had occurred before"
    else:
        kind, text = "greedy", "greedy decoding does not take the likeliest token"
    return Cause(kind=kind, text=text, size=misses[0].gap)


def _late(misses: Sequence[_Miss]) -> bool:
    """A list that belongs to the position before is led by the token that was just chosen."""
    return all(miss.best == miss.position.context[-1] for miss in misses)


def _spelt(tokenizer: Any, tokens: Sequence[int]) -> str:
    return tokenizer.decode([token for token in tokens if token != UNKNOWN])
