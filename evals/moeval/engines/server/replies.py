"""What /v1/completions returns, with the servers' ways of listing log-probabilities brought to one."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

Name = int | str  # a token as a server names it: by id, or by its text
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class _Wire(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Listed(_Wire):
    id: int | None = None
    token: str
    logprob: float
    top_logprobs: list["_Listed"] = []

    @property
    def name(self) -> Name:
        return self.token if self.id is None else self.id


class _Logprobs(_Wire):
    content: list[_Listed] | None = None  # llama-server's list; the others give OpenAI's columns
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] | None = None

    @model_validator(mode="after")
    def _columns_match(self) -> "_Logprobs":
        if not len(self.tokens) == len(self.token_logprobs) == len(self.top_logprobs or self.tokens):
            raise ValueError("its columns differ in length")
        return self


class _Choice(_Wire):
    text: str
    finish_reason: Literal["stop", "length"]
    logprobs: _Logprobs | None = None


class _Usage(_Wire):
    prompt_tokens: NonNegativeInt
    completion_tokens: NonNegativeInt


class Completion(_Wire):
    choices: Annotated[list[_Choice], Field(min_length=1, max_length=1)]
    usage: _Usage

    @property
    def choice(self) -> _Choice:
        return self.choices[0]


class _Served(_Wire):
    id: str


class Models(_Wire):
    data: list[_Served]


@dataclass(frozen=True)
class Step:
    """One position. Tokens that share a text cannot be told apart, so a name may stand for several."""

    tokens: tuple[int, ...]
    logprob: float | None  # None for the first token of an echoed prompt
    listed: dict[int, float]
    best: tuple[int, ...]
    lowest: float | None


class Names:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.by_text = False  # until a reply names a token by its text

    def steps(self, completion: Completion) -> list[Step]:
        listed = completion.choice.logprobs or _Logprobs()
        if listed.content is not None:
            return [self._step(e.name, e.logprob, {t.name: t.logprob for t in e.top_logprobs}) for e in listed.content]
        tops = listed.top_logprobs or [None] * len(listed.tokens)
        return [self._step(*entry) for entry in zip(listed.tokens, listed.token_logprobs, tops, strict=True)]

    def namesakes(self, token: int) -> tuple[int, ...]:
        """The tokens that the server names as it names `token`: none, for a part of a character."""
        return self._ids(self.tokenizer.decode([token])) if self.by_text else (token,)

    def starts_a_character(self, namesakes: tuple[int, ...]) -> bool:
        return bool(namesakes) and not self.tokenizer.decode([namesakes[0]]).startswith(_BROKEN)

    def ends_inside_a_character(self, tokens: tuple[int, ...]) -> bool:
        return self.tokenizer.decode(list(tokens[-4:])).endswith(_BROKEN)  # a character has four bytes at most

    def _step(self, name: Name, logprob: float | None, top: dict[Any, float] | None) -> Step:
        values = ({} if logprob is None else {name: logprob}) | (top or {})
        return Step(
            tokens=self._ids(name),
            logprob=logprob,
            listed={token: value for listed, value in values.items() for token in self._ids(listed)},
            best=self._ids(max(values, key=values.__getitem__)) if top else (),
            lowest=min(values.values(), default=None),
        )

    def _ids(self, name: Name) -> tuple[int, ...]:
        if isinstance(name, int):
            return (name,)
        if numbered := re.fullmatch(r"token_id:(\d+)", name):
            return (int(numbered[1]),)
        self.by_text = True
        return self._ids_by_text.get(name, ())

    @cached_property
    def _ids_by_text(self) -> dict[str, tuple[int, ...]]:
        found: dict[str, tuple[int, ...]] = defaultdict(tuple)
        for token, text in enumerate(self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])):
            if _BROKEN not in text:
                found[text] += (token,)
        return dict(found)
