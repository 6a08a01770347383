"""How a probe is put to an engine, and what is kept of the reply."""

from collections.abc import Sequence

from moeval.formats import top_k
from moeval.formats.requests import Reply, Score, Tokens
from moeval.formats.run import Phase, TokenLogprobs


def probe_request(prompt: Tokens, tokens: Sequence[int], phase: Phase, float32_logits: bool, listing: bool) -> Score:
    top = top_k.ASKED_FOR if listing else 0
    return Score(prompt, tuple(tokens), phase == "decode", probe=True, unrounded=float32_logits, top=top)


def logprobs_of(probe_id: str, phase: Phase, reply: Reply, among_items: bool = False) -> TokenLogprobs:
    return TokenLogprobs(
        id=probe_id,
        phase=phase,
        logprobs=list(reply.logprobs),
        chosen=list(reply.tokens),
        missing=list(reply.unread),
        float32_logits=reply.unrounded,
        top=top_k.pack(getattr(reply, "top", ()), top_k.ASKED_FOR),
        among_items=among_items,
    )
