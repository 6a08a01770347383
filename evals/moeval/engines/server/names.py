"""Turns a server's names for tokens into ids, as far as they can be told apart."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from moeval.engines.server.positions import Entry, Position

Name = int | str  # a token as a server names it: by id, or by its text
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Names:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def generated(
        self, name: Name, logprob: float | None, top: Mapping[Any, float], asked: int, token: int | None = None
    ) -> Position:
        """`top` is the list in the server's order, `asked` its full length, and `token` the id if that is given."""
        own = self.ids(name) if token is None else (token,)
        if logprob is None:
            return Position(own, None)
        top = self._without_appended(name, top, asked) if len(top) > 1 else top
        entries = {listed: Entry(self.ids(listed), value, value) for listed, value in top.items()}
        namesake = []
        if name in top and not entries[name].certain:
            if top[name] != logprob:  # a less likely token of the same name overwrote its value
                others = tuple(other for other in entries[name].tokens if (other,) != own)
                namesake = [Entry(others, top[name], top[name] if len(others) == 1 else logprob)]
            entries[name] = Entry(own, logprob, logprob)
        placed = list(entries.values())
        merged = len(top) < asked
        return _position(own, logprob, (_bounded_by_order(placed, logprob) if merged else placed) + namesake, top)

    def echoed(self, name: Name, logprob: float | None, top: Mapping[Any, float], asked: int, sent: int) -> Position:
        own = self.ids(name)
        top = self._without_appended(name, top, asked)
        entries, ceiling = [], 0.0
        for listed, value in top.items():
            tokens = self.ids(listed)
            entries.append(Entry(tokens, value, value if len(tokens) == 1 else max(value, ceiling)))
            if len(tokens) == 1 and listed != name:  # vLLM puts the echoed token first, whatever its rank
                ceiling = value
        return _position((sent,) if sent in own or not own else own, logprob, entries, top)

    def ids(self, name: Name) -> tuple[int, ...]:
        if isinstance(name, int):
            return (name,)
        if (number := name.removeprefix("token_id:")) != name and number.isdecimal():
            return (int(number),)
        return self._ids_by_text.get(name, ())

    def is_fragment(self, token: int) -> bool:
        return _BROKEN in self.tokenizer.decode([token])

    def starts_a_character(self, namesakes: tuple[int, ...]) -> bool:
        return bool(namesakes) and not self.tokenizer.decode([namesakes[0]]).startswith(_BROKEN)

    def ends_inside_a_character(self, tokens: tuple[int, ...]) -> bool:
        return self.tokenizer.decode(list(tokens[-4:])).endswith(_BROKEN)  # a character has four bytes at most

    def spell_the_start(self, tokens: Sequence[int], text: str) -> bool:
        """Decoders differ on the first token's leading space."""
        spelled = self.tokenizer.decode(list(tokens))
        return not spelled.endswith(_BROKEN) and text.lstrip(" ").startswith(spelled.lstrip(" "))

    def _without_appended(self, name: Name, top: Mapping[Any, float], asked: int) -> Mapping[Any, float]:
        """Servers add the position's own token to a list that it did not make. Its value is not the list's edge."""
        if name not in top or top[name] > min(top.values()):
            return top
        if len(top) == asked and (asked == 1 or all(len(self.ids(listed)) == 1 for listed in top)):
            return top
        return {listed: value for listed, value in top.items() if listed != name}

    @cached_property
    def _ids_by_text(self) -> dict[str, tuple[int, ...]]:
        latin1 = {ord(character): byte for byte, character in bytes_to_unicode().items()}
        found: dict[str, tuple[int, ...]] = defaultdict(tuple)
        for token, text in enumerate(self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])):
            # SGLang names a part of a character by its bytes in latin-1, which can be another token's text.
            name = self.tokenizer.convert_ids_to_tokens(token).translate(latin1) if _BROKEN in text else text
            if _BROKEN not in name:
                found[name] += (token,)
            # Alone, a SentencePiece token decodes without its space. A server that decodes in context keeps it.
            if self.tokenizer.convert_ids_to_tokens(token) == f"▁{text}":
                found[f" {text}"] += (token,)
        return dict(found)


def _position(own: tuple[int, ...], logprob: float | None, entries: list[Entry], top: Mapping[Any, float]) -> Position:
    ranked = sorted(entries, key=lambda entry: -entry.logprob)
    return Position(own, logprob, tuple(ranked), min(top.values(), default=None))


def _bounded_by_order(entries: list[Entry], highest: float) -> list[Entry]:
    """A list keyed by text keeps the place of the likeliest namesake, and the value of the least likely."""
    anchors = [entry.logprob for entry in entries if entry.certain]
    in_order = anchors == sorted(anchors, reverse=True)  # a proxy may have sorted the keys
    bounded, ceiling = [], highest
    for entry in entries:
        bounded.append(entry if entry.certain else replace(entry, ceiling=max(entry.logprob, ceiling)))
        if entry.certain and in_order:
            ceiling = entry.logprob
    floor = -math.inf
    for index in reversed(range(len(bounded)) if in_order else ()):
        if not (entry := bounded[index]).certain and entry.logprob < floor:
            bounded[index] = replace(entry, logprob=min(math.nextafter(floor, 0), entry.ceiling))
        floor = max(floor, bounded[index].logprob)
    return bounded
