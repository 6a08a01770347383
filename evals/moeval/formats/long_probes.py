"""Long probes, built from a seed. A passage of random tokens comes early, and its first few are given again at the end.

A document holds one probe for each length, each the start of the next, so that the reference reads it once.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

from moeval.formats.requests import Tokens

SHORTEST = 256
CUE, COPIED = 8, 48
_SECOND_DOCUMENT = 2048  # the longest of its probes


class Document(NamedTuple):
    tokens: Tokens
    lengths: list[int]

    def copied(self, length: int) -> range:
        """It ends one short of the length, since a server generates a token even when it is asked to score."""
        return range(length - 1 - COPIED, length - 1)


def lengths_up_to(limit: int) -> list[int]:
    return [limit >> halvings for halvings in reversed(range((limit // SHORTEST).bit_length()))]


def documents(seed: int, limit: int, start: Tokens, filler: Sequence[Tokens], words: Sequence[int]) -> list[Document]:
    """`start` is what the tokenizer puts before any text, and passages are drawn from `words`."""
    lengths, draw = lengths_up_to(limit), random.Random(seed).random  # the one method that Python keeps stable
    built = []
    for own in filter(None, (lengths, [length for length in lengths if length <= _SECOND_DOCUMENT])):
        tokens = list(start)
        while len(tokens) < own[-1]:
            tokens += [token for text in sorted(filler, key=lambda _: draw()) for token in text]
        for length in own:
            passage = (sorted(words, key=lambda _: draw()) * (CUE + COPIED))[: CUE + COPIED]
            tokens[length // 4 : length // 4 + len(passage)] = tokens[length - 1 - len(passage) : length - 1] = passage
        built.append(Document(tuple(tokens[: own[-1] - 1]), own))
    return built
