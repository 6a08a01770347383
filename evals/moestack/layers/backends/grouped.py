"""The experts layer on torch's grouped matmul."""

import torch

from moestack.matmul import grouped_linear
from moestack.reference.experts import combine, group_by_expert
from moestack.weights import ExpertWeights, Projection


def grouped(
    hidden: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor, weights: ExpertWeights
) -> torch.Tensor:
    order, starts = group_by_expert(ids, weights.experts)

    def through(inputs: torch.Tensor, projection: Projection) -> torch.Tensor:
        outputs = grouped_linear(inputs, projection.stacked, starts[1:].clone())
        return outputs if projection.bias is None else outputs + projection.bias[ids.flatten()[order]]

    activated = weights.activation(through(hidden.index_select(0, order // ids.shape[1]), weights.gate_up))
    outputs = through(activated, weights.down)
    return combine(torch.empty_like(outputs).index_copy_(0, order.long(), outputs), ids, topk_weights)
