"""Chooses the tokens that are not simply the likeliest. Its random numbers come with the batch, so it has no state."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from moestack.runtime.sequence import Sampling

_ROWS = 32  # at once; sorting takes many times the memory of the rows themselves


class Draw(NamedTuple):
    sampling: Sampling
    uniform: float  # from 0 to 1


def sample(logprobs: torch.Tensor, draws: dict[int, Draw], chosen: torch.Tensor) -> None:
    """Overwrites the rows of `chosen` that `draws` names."""
    rows = list(draws)
    for start in range(0, len(rows), _ROWS):
        part = rows[start : start + _ROWS]
        index = torch.tensor(part).to(logprobs.device, non_blocking=True)
        chosen[index] = _sample(logprobs[index], [draws[row] for row in part])


def _sample(logprobs: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:  # [rows, vocabulary] to [rows]
    device, size = logprobs.device, logprobs.shape[1]
    settings = [(s.temperature, s.top_p, min(s.top_k or size, size), uniform) for s, uniform in draws]
    temperature, top_p, top_k, uniform = torch.tensor(settings).to(device, non_blocking=True).split(1, dim=1)
    for row, (sampling, _) in enumerate(draws):
        if sampling.allowed:
            allowed = torch.tensor(sampling.allowed).to(device, non_blocking=True)
            logprobs[row] += torch.full_like(logprobs[row], -torch.inf).index_fill_(0, allowed, 0)
    below_best = logprobs - logprobs.amax(-1, keepdim=True)
    weights = (below_best / temperature.clamp_min(torch.finfo(temperature.dtype).tiny)).exp()
    if any(sampling.top_k or sampling.top_p < 1 for sampling, _ in draws):
        ranked = weights.sort(-1, descending=True).values
        ranked *= ranked >= ranked.gather(1, top_k.long() - 1)
        mass = ranked.cumsum(-1)
        last = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True).clamp_max(size - 1)
        last = torch.minimum(torch.where(top_p < 1, last, size - 1), top_k.long() - 1)
        weights *= weights >= ranked.gather(1, last)  # tokens that tie with the last are kept
    # In order of id, so that a near tie that rounding reverses leaves the draw as it was.
    kept = weights > 0
    reached = weights.cumsum(-1) * kept
    return (kept & (reached >= uniform * reached.amax(-1, keepdim=True))).byte().argmax(-1)
