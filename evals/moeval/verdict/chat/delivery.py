"""Answers as users get them: through chat and completions, whole and streamed, with stops and sampling."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from moeval.formats.causes import Cause
from moeval.formats.front_end import AsAUser, Delivered, FromText
from moeval.formats.requests import Reply, Sampling
from moeval.verdict.answers import SHOWN, Answer, Report, answered
from moeval.verdict.chat import spelling
from moeval.verdict.chat.conversations import NOT_ASCII, renderings
from moeval.verdict.check import AskContext, Round
from moeval.verdict.decoding.endings import Endings, miscut, piece_of
from moeval.verdict.decoding.greedy import TOLERANCE

CAUSES = {
    "stream": "streamed text is not the decoding of its tokens",
    "detokenizer": "an answer's text is not the decoding of its tokens",
    "chat_sampling": "a chat does not follow its temperature or top_p",
}
_TEXTS = (f"{NOT_ASCII} " * 3, "naïve, naïve, naïve, naïve,", "Yesterday at the market I bought")
_MESSAGES = (
    f"Repeat this exactly: {NOT_ASCII}",
    "Make up a short story.",
    "Describe an imaginary animal.",
    "Ann keeps the kuza. What does Ann keep?",
)
_TOKENS, _FORCED_TOKENS = 32, 6
_NEVER, _HELD = "@@@@", 5  # no answer holds this, so the characters before it in a stop string are only held back
_FREE, _NARROW = Sampling(top_k=20), Sampling(top_p=0.01, top_k=20)
_SURELY_ALONE = math.log(0.05)  # a likeliest token above this is all that the narrow top-p keeps
_BY_CHANCE = math.log(1e-6)
_DOUBTS = 2  # one may be two answers that rounding parted


def rounds(context: AskContext, thinking: bool | None) -> Generator[Round, list[Reply], Report]:
    tokenizer, template = context.checkpoint.tokenizer, context.capabilities.chat_template
    plain = {f"text {at}": AsAUser(tuple(tokenizer.encode(text)), _TOKENS) for at, text in enumerate(_TEXTS)}
    chats = {}
    for at, text in enumerate(_MESSAGES):
        messages = [{"role": "user", "content": text}]
        for prompt in renderings(FromText((), 1, messages=messages, thinking=thinking), tokenizer, template)[:1]:
            chats[f"chat {at}"] = AsAUser(prompt, _TOKENS, messages=messages, thinking=thinking)
    asked = [(label, replace(each, stream=way)) for label, each in (plain | chats).items() for way in (False, True)]
    first = yield from answered(asked)
    wholes = {answer.label: answer for answer in _served(first) if not _request(answer).stream}
    stopped = _served((yield from answered(_with_stops(wholes.values(), tokenizer))))
    ends = sorted(end for end in context.checkpoint.end_tokens if end < len(tokenizer))
    forced = [
        (f"a chat led to end token {end}", replace(chat, max_tokens=_FORCED_TOKENS, favoured=(end,)))
        for chat in list(chats.values())[:1]
        for end in ends
    ]
    drawn = [(label, replace(chat, sampling=how)) for label, chat in chats.items() for how in (_NARROW, _FREE, _FREE)]
    last = _served((yield from answered([*drawn, *forced])))

    cut = [answer for answer in stopped if _NEVER not in answer.request.stop[0]]
    held = [answer for answer in stopped if answer not in cut]
    endings = Endings(context.checkpoint, whole_tokens=False)
    ended = [answer for answer in (*wholes.values(), *cut, *last) if not _reply(answer).parsed]
    untried = not any(_request(answer).messages for answer in cut)
    return Report.joined(
        [
            Report(
                notes=["a chat's stop strings were not checked: the server gave no answer outside its reasoning"]
                * untried
            ),
            _streams([answer for answer in first if _request(answer).stream], held, cut, wholes, tokenizer),
            _wholes(list(wholes.values()), tokenizer),
            endings.judge(ended, name_unmet=False) if ended else Report(),
            _sampling([answer for answer in (*wholes.values(), *last) if answer.label in chats]),
        ]
    )


def _request(answer: Answer) -> AsAUser:
    return cast(AsAUser, answer.request)


def _reply(answer: Answer) -> Delivered:
    return cast(Delivered, answer.reply)


def _served(answers: Iterable[Answer]) -> list[Answer]:
    return [answer for answer in answers if isinstance(answer.reply, Delivered)]


def _with_stops(wholes: Iterable[Answer], tokenizer: Any) -> Iterator[tuple[str, AsAUser]]:
    """To stop at two tokens of its own text, and to have a stream hold back text that then proves no stop string."""
    for answer in wholes:
        request, text = _request(answer), answer.reply.text or ""
        if _reply(answer).parsed or not (found := piece_of(text, tokenizer, 4)):
            continue
        yield answer.label, replace(request, stop=(found[0],), stream=True)
        if request.messages:
            yield answer.label, replace(request, stop=(found[0],))
        begun = (found[0], text[-_HELD:])
        yield answer.label, replace(request, stop=tuple(each + _NEVER for each in begun), stream=True)


def _streams(
    plain: Sequence[Answer], held: Sequence[Answer], cut: Sequence[Answer], wholes: dict[str, Answer], tokenizer: Any
) -> Report:
    """By its own tokens where the server names them all, and otherwise against the same answer sent whole."""
    wrong, doubts, count = [], [], 0
    for answer in (*_served(plain), *held):
        reply, whole = _reply(answer), wholes.get(answer.label)
        if spelling.can_be_spelt(_request(answer), reply, tokenizer):
            count += 1
            if right := spelling.misspelt(_request(answer), reply, tokenizer):
                wrong.append(f"{answer.label}: the text is {reply.text!r}, and its tokens spell {right!r}")
        elif whole and spelling.same_answer(reply, _reply(whole)):
            count += 1
            if spelling.garbled(_request(answer), reply, _reply(whole)):
                doubts.append(f"{answer.label}: the text is {reply.text!r}, and sent whole it is {whole.reply.text!r}")
    for label, request, streamed in (answer for answer in cut if _request(answer).stream):
        count += 1
        [stop] = request.stop
        if miscut(streamed, before := (wholes[label].reply.text or "").partition(stop)[0], stop):
            doubts.append(f"{label}: the text is {streamed.text!r}, and {stop!r} should cut it after {before!r}")
    if not count:
        why = plain[0].reply.declined or "the server does not name the tokens that it streams"
        return Report(notes=[f"streaming was not checked: {why}"])
    details = wrong + doubts * (bool(wrong) or len(doubts) >= _DOUBTS)
    notes = [f"streaming {a.label} was not checked: {a.reply.declined}" for a in plain if a.reply.declined][:1]
    text = f"{count - len(details)} of {count} streamed answers are the decoding of their tokens"
    return Report.joined([_line("stream", "stream", text, details, count), Report(notes=notes)])


def _wholes(wholes: Sequence[Answer], tokenizer: Any) -> Report:
    if not (named := [each for each in wholes if spelling.can_be_spelt(_request(each), _reply(each), tokenizer)]):
        return Report(notes=["the text of whole answers was not checked: the server does not name their tokens"])
    details = [
        f"{answer.label}: the text is {answer.reply.text!r}, and its tokens spell {right!r}"
        for answer in named
        if (right := spelling.misspelt(_request(answer), _reply(answer), tokenizer))
    ]
    text = f"{len(named) - len(details)} of {len(named)} whole answers are the decoding of their tokens"
    return _line("text", "detokenizer", text, details, len(named))


def _sampling(chats: Sequence[Answer]) -> Report:
    """Chat has its own code to read these fields. The sampler behind it is for the decoding check."""
    if not (listed := [answer for answer in chats if any(row[2:] for row in _reply(answer).values)]):
        return Report(notes=["a chat's sampling was not checked: the server lists no alternatives there"])
    details, free = [], list[tuple[float, ...]]()
    for answer in listed:
        sampling, rows = answer.request.sampling, [row for row in _reply(answer).values if row[2:]]
        if sampling == _FREE:
            free += rows
        elif any(max(row) - row[0] > TOLERANCE and (not sampling or max(row) > _SURELY_ALONE) for row in rows):
            how = f"top_p {sampling.top_p}" if sampling else "temperature 0"
            details.append(f"{answer.label}: with {how}, it does not keep to the likeliest token")
    if all(row[0] == max(row) for row in free) and sum(map(_chance_of_the_best, free)) < _BY_CHANCE:
        details.append(f"with temperature 1, all {len(free)} tokens are the likeliest")
    text = f"{len(listed) - len(details)} of {len(listed)} chats are greedy or not, as their temperature and top_p ask"
    return _line("fields", "chat_sampling", text, details, len(listed))


def _chance_of_the_best(row: tuple[float, ...]) -> float:
    """Its log, at most, from a sampler that keeps the listed tokens."""
    weights = [math.exp(value - max(row[1:])) for value in row[1:]]
    return math.log(weights.count(1) / sum(weights))


def _line(label: str, kind: str, text: str, details: Sequence[str], count: int) -> Report:
    causes = [Cause(kind=kind, text=CAUSES[kind], size=len(details) / count)] * bool(details)
    return Report.of(label, text, causes, details[:SHOWN], could_fail=True)
