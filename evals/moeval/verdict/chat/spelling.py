"""Whether an answer's text is what its tokens spell, allowing for what healthy servers leave out."""

import re
from collections.abc import Iterable
from typing import Any

from moeval.formats.front_end import AsAUser, Delivered

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_REASONING = re.compile("think|thought|reason|analysis", re.IGNORECASE)  # in the markup that opens it


def can_be_spelt(request: AsAUser, reply: Delivered, tokenizer: Any) -> bool:
    """A chat's answer may be all reasoning, which some servers keep to themselves."""
    if reply.text or not (reply.tokens and request.messages):
        return bool(reply.tokens)
    opening = tokenizer.decode(list(request.prompt)).rpartition("</think>")[2]
    return not (reply.parsed or _REASONING.search(opening + tokenizer.decode(list(reply.tokens))))


def misspelt(request: AsAUser, reply: Delivered, tokenizer: Any) -> str | None:
    """What the tokens spell, if the text is something else."""
    # A server may leave out special tokens, and decoders differ on a leading space and on bytes that spell nothing.
    tokens, added = list(reply.tokens), tokenizer.added_tokens_decoder
    body = tokens[:-1] if tokens[-1] in added else tokens
    right = [
        tokenizer.decode(each, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
        for each in (tokens, body)
        for skip in (False, True)
    ]
    ignored = _BROKEN if _BROKEN in right[0] else ""
    text, *spelt = (each.replace(ignored, "") for each in (reply.text or "", *right))
    if _may_be_held(request, reply):
        same = any(text.strip() in each for each in spelt)
    elif not request.messages:
        same = text.lstrip(" ") in [each.lstrip(" ") for each in spelt]
    elif reply.parsed or any(token in added for token in body):  # a parser takes out markup, and what it marks
        same = any(text.strip() in each for each in spelt)
    else:
        same = text.strip() in [each.strip() for each in spelt]
    return None if same else right[0] or repr(tokens)


def same_answer(streamed: Delivered, whole: Delivered) -> bool:
    """Whether nothing shows that their tokens differ. A stream may list fewer of them."""
    counted = streamed.count is None or streamed.count == whole.count
    return (
        counted and _within(streamed.names, whole.names) and bool(whole.text) and not (streamed.parsed or whole.parsed)
    )


def garbled(request: AsAUser, streamed: Delivered, whole: Delivered) -> bool:
    """Whether one is the other with characters lost or repeated. Answers that merely part are neither."""
    ours, theirs = ((each.text or "").rstrip(_BROKEN).strip() for each in (streamed, whole))
    if _BROKEN in theirs:
        ours, theirs = ours.replace(_BROKEN, ""), theirs.replace(_BROKEN, "")
    if _may_be_held(request, streamed):
        theirs = theirs[: len(ours)]
    return ours != theirs and (_within(ours.replace(_BROKEN, ""), theirs) or _within(theirs, ours))


def _may_be_held(request: AsAUser, reply: Delivered) -> bool:
    """At max_tokens, llama-server drops what it was holding back as the possible start of a stop string."""
    return bool(request.stop) and reply.finish_reason == "length"


def _within(part: Iterable[str], whole: Iterable[str]) -> bool:
    rest = iter(whole)
    return all(each in rest for each in part)
