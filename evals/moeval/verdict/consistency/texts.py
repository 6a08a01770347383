"""What is scored, and the traffic around it. All of it is cut from the task's prompts."""

import itertools
import statistics
import sys
from typing import NamedTuple

from moeval.formats import top_k
from moeval.formats.evidence import Probe
from moeval.formats.requests import Generate, Request, Score, Tokens
from moeval.verdict.check import AskContext

FILLER = "a filler request"
TOKENS = 64
DECODED = 32  # of a probe's tokens, since each takes a step
OWN_PROBES = 16  # without a row
_OWN_LENGTHS = (385, 322, 515, 427)  # three end 1 to 3 tokens past a block's edge
_SAFE_LENGTH = 2048  # that any server is taken to hold, if its model does
_CHEAP_LENGTH = 512
_USUAL_BLOCK = 16


class Text(NamedTuple):
    id: str
    prompt: Tokens
    tokens: Tokens
    stored: Probe | None = None
    skipped: int = 0  # of the stored probe's tokens, which went into the prompt
    long: bool = False  # too long for a server to compute anew each time that it is made to resume

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)


class Texts:
    def __init__(self, context: AskContext) -> None:
        self.context, self.serving = context, context.serving
        self.decodes = "decode" in context.capabilities.phases
        self.block = self.serving.block_tokens or _USUAL_BLOCK
        self._prompts = list(context.prompts.values())
        stored = context.reference.probes if context.reference else []
        self._float32_logits = not stored or any(probe.float32_floor for probe in stored)
        rows = [Text(p.id, context.prompts[p.id], tuple(p.tokens), p) for p in stored if p.id in context.prompts]
        self.longest = min(context.max_length, self.serving.cache_tokens or sys.maxsize)
        if self.longest == sys.maxsize:
            of_model = getattr(context.checkpoint.config.get_text_config(), "max_position_embeddings", None)
            self.longest = min(_SAFE_LENGTH, of_model or _SAFE_LENGTH) - 1
        self.of_row = self._best_first([self._past_a_block(text) for text in rows if text.length <= self.longest])

    def own(self, index: int) -> Text:
        """A probe whose tokens are the prompt's last, until the engine has generated others."""
        length = _OWN_LENGTHS[index % len(_OWN_LENGTHS)] + _USUAL_BLOCK * (index // len(_OWN_LENGTHS))
        tokens = min(TOKENS, self.longest // 4)
        length += self.block * (length <= self.block)
        length = min(length, self.longest - tokens - index % 4)
        if self.decodes:
            prompt = self.passage(length, index)
            return Text(f"own probe {index}", prompt, prompt[-tokens:])
        whole = self.passage(length + tokens, index)
        return Text(f"own probe {index}", whole[:length], whole[length:])

    def at_length(self, probe: Text, length: int, index: int) -> Text:
        """The probe with a prompt of that length, which ends as its own does."""
        if length == len(probe.prompt):
            return probe
        prompt = (self.passage(length, index) + probe.prompt[1:])[-length:]
        return Text(f"{probe.id} at {length} tokens", prompt, probe.tokens)

    def passage(self, length: int, index: int) -> Tokens:
        """It starts and ends as prompts do. Passages of another length or index seldom share a prefix."""
        body: Tokens = ()
        for back in itertools.count():
            if len(body) >= length - 1:
                break
            prompt = self._prompts[(index - back) % len(self._prompts)]
            body = (prompt[1:] or prompt) + body
        return self._prompts[0][:1] + body[len(body) - length + 1 :]

    def fillers(self, total: int) -> list[Request]:
        """Requests whose prompts hold `total` tokens together."""
        most = self.filler_length
        lengths = [min(most, total - start) for start in range(0, total, most)]
        return [self.read_only(self.passage(length, -1 - index)) for index, length in enumerate(lengths)]

    @property
    def filler_length(self) -> int:
        sharers = (self.serving.most_at_once or 1) if self.serving.shares_context else 1
        return max(min(1024, self.longest // sharers - DECODED), min(DECODED, self.longest // 2))

    @property
    def most_at_once(self) -> int:
        return self.serving.most_at_once or sys.maxsize

    def read_only(self, prompt: Tokens) -> Request:
        """A request that is there for its prompt. vLLM uses its cache only as it generates."""
        return Generate(prompt, 1) if self.decodes else Score(prompt, prompt[-1:])

    def score(self, text: Text, *, decode: bool, start: int = 0) -> Score:
        prompt, tokens = text.prompt + text.tokens[:start], text.tokens[start : DECODED if decode else None]
        return Score(prompt, tokens, decode, probe=True, unrounded=self._float32_logits, top=top_k.ASKED_FOR)

    def _past_a_block(self, text: Text) -> Text:
        """A prompt that fills no block is never cached, so it takes in some of its tokens if it can spare them."""
        short = self.block + 3 - len(text.prompt)
        if len(text.prompt) > self.block or len(text.tokens) - short < DECODED // 2:
            return text
        return text._replace(prompt=text.prompt + text.tokens[:short], tokens=text.tokens[short:], skipped=short)

    def _best_first(self, texts: list[Text]) -> list[Text]:
        """Those that fill a block and are not dear, in an order that parts neighbours."""
        dear = max(_CHEAP_LENGTH, statistics.median([text.length for text in texts] or [0]))
        return sorted(
            texts,
            key=lambda t: (len(t.prompt) <= self.block, t.skipped, max(t.length, dear), t.stored and t.stored.digest),
        )
