"""Chooses a generated token, by transformers' own rules for top-k and top-p."""

import hashlib
from typing import Any

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from moeval.formats.requests import Generate


def choose(request: Generate, logprobs: torch.Tensor, step: int) -> int:
    if request.allowed:
        allowed = torch.tensor(request.allowed)
        logprobs = torch.full_like(logprobs, -torch.inf).index_copy(0, allowed, logprobs[allowed])
    if (sampling := request.sampling) is None or logprobs.isnan().any():
        return int(logprobs.argmax())
    scores: Any = logprobs[None].double() / sampling.temperature
    no_ids: Any = None
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(no_ids, scores)
    if sampling.top_p < 1:
        # Which of several tied tokens it drops depends on its sort, so all of them stay.
        kept = TopPLogitsWarper(sampling.top_p)(no_ids, scores).isfinite()
        scores = scores.masked_fill(scores < scores[kept].min(), -torch.inf)
    # The same random numbers as the stack's, so that the two give one answer until rounding parts them.
    bits = hashlib.blake2b(f"{sampling.seed}/{step}".encode(), digest_size=8).digest()
    reached = scores[0].softmax(-1).cumsum(-1)
    return int(torch.searchsorted(reached, int.from_bytes(bits) / 2**64 * reached[-1], right=True))
