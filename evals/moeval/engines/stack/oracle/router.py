"""Judges a router's choices and weights. Experts whose scores rounding could swap are a tie, and either may win."""

from typing import Any

import torch
from torch.nn import functional

from moestack.architecture import Routing
from moeval.engines.stack.oracle.rounding import SIGMAS, Format, as_ratio, true_float32

Tensor = torch.Tensor


@true_float32()
def judge(router: Any, routing: Routing, inputs: Tensor, ids: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, whether its choice is wrong, and its weights' error over the most that rounding explains."""
    of = Format.of(inputs.dtype)
    exact = Format.of(torch.float32) if routing.float32_logits else of
    logits, slack = _logits(router, routing, inputs, exact)
    valid, ids = (ids >= 0) & (ids < logits.shape[1]), ids.long().clamp(0, logits.shape[1] - 1)
    chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, valid)

    low, high, rivals = logits - slack, logits + slack, ~chosen
    if routing.sigmoid:
        bias = router.e_score_correction_bias.float()
        spare = 2 * exact.unit * (1 + bias.abs())
        low, high = low.sigmoid() + bias - spare, high.sigmoid() + bias + spare
    else:  # scores that underflow are a tie too
        rivals &= logits.softmax(1) > torch.finfo(inputs.dtype).tiny
    wrong = chosen.sum(1) < ids.shape[1]
    if routing.kept_groups < routing.groups:
        impossible, open_to_choice = _groups(routing, low, high, chosen)
        wrong, rivals = wrong | impossible, rivals & open_to_choice
    wrong |= low.masked_fill(~rivals, -torch.inf).amax(1) > high.gather(1, ids).amin(1)

    factors = routing.scale * (router.per_expert_scale.float()[ids] if routing.normed_input else torch.ones_like(ids))
    least, most = (_shares(routing, logits, sign * slack, ids) for sign in (-1, 1))
    shares = topk_weights.float() / factors
    spare = 4 * of.unit * most + torch.finfo(inputs.dtype).tiny / factors.abs()
    ratios = as_ratio((shares - (least + most) / 2).abs(), (most - least) / 2 + spare)
    ratios = ratios.masked_fill(factors == 0, 0).amax(1)
    if routing.normalised:
        sum_ratios = as_ratio((shares.sum(1) - 1).abs(), spare.sum(1))
        judged = (factors != 0).all(1) & (logits.gather(1, ids).amax(1) > -30 if routing.sigmoid else True)
        ratios = torch.maximum(ratios, sum_ratios.masked_fill(~judged, 0))  # DeepSeek adds 1e-20 to the sum
    finite = slack.isfinite().all(1)
    return wrong & finite, ratios.masked_fill(~finite, 0)


def _logits(router: Any, routing: Routing, inputs: Tensor, of: Format) -> tuple[Tensor, Tensor]:
    """With how far rounding can move each."""
    values, roundings = inputs.float(), 1  # of each term, for a split sum
    if routing.normed_input:
        size = values.shape[1]
        values, roundings = functional.rms_norm(values, (size,), eps=router.eps) * router.scale * size**-0.5, 4
    weight, bias = getattr(router, "proj", router).weight.float(), getattr(router, "bias", None)
    product = values @ weight.T
    logits = product if bias is None else product + bias
    of_terms = SIGMAS * (roundings * of.variance * values**2 @ (weight**2).T).sqrt()
    return logits, of_terms + of.unit * (product.abs() + logits.abs() + 1)  # the 1 is for a rounded score


def _groups(routing: Routing, low: Tensor, high: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Whether a row uses groups that cannot have been kept, and the experts of groups that must have been."""
    least, most = (part.unflatten(1, (routing.groups, -1)).topk(2).values.sum(2) for part in (low, high))
    used = chosen.unflatten(1, (routing.groups, -1)).any(2)
    surely_better = (least[:, None] > most[:, :, None]).sum(2)
    maybe_better = (most[:, None] >= least[:, :, None]).sum(2) - 1
    kept = used | (maybe_better < routing.kept_groups)
    impossible = (used & (surely_better >= routing.kept_groups)).any(1) | (used.sum(1) > routing.kept_groups)
    return impossible, kept.repeat_interleave(low.shape[1] // routing.groups, 1)


def _shares(routing: Routing, logits: Tensor, shift: Tensor, ids: Tensor) -> Tensor:
    """Each chosen expert's share, were its own logit moved by `shift` and all the others against it."""
    own, others = (logits + shift).gather(1, ids), logits - shift
    if routing.sigmoid:
        if not routing.normalised:
            return own.sigmoid()
        own, others = functional.logsigmoid(own), functional.logsigmoid(others)
    every = torch.arange(logits.shape[1], device=ids.device)
    competes = ids[:, :, None] != every
    if routing.normalised:
        competes &= (~competes).any(1, keepdim=True)
    return (own - others[:, None].masked_fill(~competes, -torch.inf).logsumexp(2)).sigmoid()
