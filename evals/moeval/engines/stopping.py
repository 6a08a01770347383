"""Decides when a generation has ended."""

from collections.abc import Sequence
from typing import Any


class Stop:
    """True once the generated tokens end in an end token or complete a stop string."""

    def __init__(self, tokenizer: Any, end_tokens: frozenset[int], strings: tuple[str, ...]) -> None:
        self.tokenizer = tokenizer
        self.end_tokens = end_tokens
        self.strings = strings
        self.lookback = max((len(string.encode()) for string in strings), default=0) + 1
        self._can_complete: dict[int, bool] = {}

    def __call__(self, generated: Sequence[int]) -> bool:
        token = generated[-1]
        if token in self.end_tokens:
            return True
        # Decoding a tail for every sequence at every step would cost more than the step. Few tokens need it.
        if token not in self._can_complete:
            piece = self.tokenizer.decode([token])
            self._can_complete[token] = any(
                string[-1] in piece or string[-1] == " " or not string.isascii() for string in self.strings
            )
        if not self._can_complete[token]:
            return False
        tail = self.tokenizer.decode(list(generated[-self.lookback :]))
        return any(string in tail for string in self.strings)
