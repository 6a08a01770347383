"""A softmax router's choice of experts, in one kernel."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits, weights, ids, tokens, stride,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALISED: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    row, lane = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    values = tl.load(logits + tl.minimum(row, tokens - 1) * stride + lane, lane < EXPERTS, float("-inf")).to(tl.float32)
    shares = tl.exp(values - tl.max(values, 1, keep_dims=True))
    # Whatever the logits hold, the ids are distinct experts, and a NaN reaches the weights.
    unchosen = tl.where(values == values, tl.maximum(values, -3e38), float("inf"))
    unchosen = tl.where(lane < EXPERTS, unchosen, float("-inf"))
    places = tl.full([ROWS, LANES], -1, tl.int32)
    for place in range(TOP_K):
        best = tl.min(tl.where(unchosen == tl.max(unchosen, 1, keep_dims=True), lane, LANES), 1, keep_dims=True)
        places, unchosen = tl.where(lane == best, place, places), tl.where(lane == best, float("-inf"), unchosen)
    shares /= tl.sum(tl.where(places >= 0, shares, 0.0) if NORMALISED else shares, 1, keep_dims=True)
    chosen = (places >= 0) & (row < tokens)
    tl.store(weights + row * TOP_K + places, shares.to(weights.dtype.element_ty), chosen)
    tl.store(ids + row * TOP_K + places, lane.to(tl.int64), chosen)


def route(logits: torch.Tensor, top_k: int, *, normalised: bool) -> tuple[torch.Tensor, torch.Tensor]:
    (tokens, experts), lanes = logits.shape, triton.next_power_of_2(logits.shape[1])
    weights, ids = logits.new_empty(tokens, top_k), logits.new_empty(tokens, top_k, dtype=torch.int64)
    rows = max(1, 256 // lanes)
    _route[(-(-tokens // rows),)](
        logits, weights, ids, tokens, logits.stride(0),
        EXPERTS=experts, TOP_K=top_k, NORMALISED=normalised, ROWS=rows, LANES=lanes, num_warps=1,
    )  # fmt: skip
    return weights, ids
