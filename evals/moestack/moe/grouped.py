"""The experts layer on torch's grouped matrix product."""

import torch

from moestack.moe.weights import ExpertWeights, Projection
from moestack.twins.experts import combine, group_by_expert
from moestack.twins.products import grouped_linear


def grouped(hidden: torch.Tensor, ids: torch.Tensor, routing: torch.Tensor, weights: ExpertWeights) -> torch.Tensor:
    order, starts = group_by_expert(ids, weights.experts)

    def through(inputs: torch.Tensor, projection: Projection) -> torch.Tensor:
        outputs = grouped_linear(inputs, projection.stacked, starts[1:].clone())
        return outputs if projection.bias is None else outputs + projection.bias[ids.flatten()[order]]

    activated = weights.activation(through(hidden.index_select(0, order // ids.shape[1]), weights.gate_up))
    outputs = through(activated, weights.down)
    return combine(torch.empty_like(outputs).index_copy_(0, order.long(), outputs), ids, routing)
