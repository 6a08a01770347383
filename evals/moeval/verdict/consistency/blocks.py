"""Finds how long a prefix must be for the engine to reuse it. In a hybrid model that can be several stated blocks."""

from collections.abc import Generator
from dataclasses import replace

from moeval.formats.requests import Reply, length
from moeval.formats.serving import Conditions, Serving
from moeval.verdict.check import AskContext, Round
from moeval.verdict.consistency.texts import FILLER, TOKENS, Texts

_LARGEST = 2048


def with_true_block(context: AskContext) -> Generator[Round, list[Reply], tuple[Serving, int]]:
    """With the tokens that it took. A block doubles until a prompt that is sent twice shows in the count of hits."""
    texts, serving, spent = Texts(context), context.serving, 0
    before = context.counters().get("cached_tokens")
    if before is None or serving.takes_caps or serving.prefix_caching is False:
        return serving, spent
    block = texts.block
    while block <= min(_LARGEST, texts.longest - 2 * TOKENS):
        request = texts.read_only(texts.passage(block + 5, block))
        yield Round([(FILLER, request)] * 2, conditions=Conditions(at_once=1, cache="new"))
        spent += 2 * length(request)
        if context.counters().get("cached_tokens", 0) - before >= block:
            return replace(serving, block_tokens=block), spent
        block *= 2
    return serving, spent
