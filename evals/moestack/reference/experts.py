"""The steps of a fused experts layer. A pair is a token with one of its experts, numbered token × top_k + slot."""

import itertools

import torch

from moestack.activation import Activation
from moestack.matmul import linear
from moestack.quant.fp8 import dequantize
from moestack.weights import Projection


def project(inputs: torch.Tensor, projection: Projection, expert: int) -> torch.Tensor:
    """In float32 if the weights are quantised."""
    weight = projection.decoded(expert)
    bias = None if projection.bias is None else projection.bias[expert].to(weight.dtype)
    return linear(inputs.to(weight.dtype), weight, bias)


def group_by_expert(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The pairs in order of expert, and where each expert's run starts. Pairs with id −1 are in no run."""
    ranked, order = torch.where(ids < 0, experts, ids).flatten().sort(stable=True)
    return order.int(), torch.searchsorted(ranked, torch.arange(experts + 1, device=ids.device), out_int32=True)


def expert_matmul(
    inputs: torch.Tensor,
    scales: torch.Tensor | None,
    projection: Projection,
    activation: Activation | None,
    order: torch.Tensor | None,
    starts: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """With an activation: from a row a token to grouped rows. Without: from grouped rows to a row a pair.

    One token needs no grouping. Then `order` is None, each pair keeps its row, and `starts` holds its expert.
    """
    values = inputs
    if scales is not None:
        values = inputs.float() * scales if scales.shape[1] == 1 else dequantize(inputs, scales, block_rows=1)
    runs = list(enumerate(itertools.pairwise(starts.tolist())))
    if order is None:
        order = torch.arange(len(out), device=out.device)
        runs = [(expert, (pair, pair + 1)) for pair, expert in enumerate(starts.tolist()) if expert >= 0]
    for expert, (start, end) in runs:
        pairs = order[start:end].long()
        if activation is None:
            out[pairs] = project(values[start:end], projection, expert).to(out.dtype)
        else:
            out[start:end] = activation(project(values[pairs // (len(out) // len(inputs))], projection, expert))


def combine(outputs: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
    """Each token's weighted sum over its pairs."""
    by_slot = outputs.unflatten(0, tuple(ids.shape))
    total = torch.zeros_like(by_slot[:, 0], dtype=torch.float32)
    for slot in range(ids.shape[1]):
        total += torch.where(ids[:, slot, None] >= 0, by_slot[:, slot] * topk_weights[:, slot, None].float(), 0)
    return total.to(outputs.dtype)
