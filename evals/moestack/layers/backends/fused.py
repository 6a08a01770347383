"""The experts layer on the Triton kernels: group, multiply twice, and combine. Its results repeat exactly."""

import torch

from moestack import kernels
from moestack.layers.workspace import Workspace
from moestack.weights import ExpertWeights


def fused(
    hidden: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor, weights: ExpertWeights, workspace: Workspace
) -> torch.Tensor:
    if len(hidden) == 0:
        return torch.empty_like(hidden)
    _, size, intermediate_size = weights.down.shape
    activated = workspace.get("moe.activated", (ids.numel(), intermediate_size), hidden.dtype)
    outputs = workspace.get("moe.outputs", (ids.numel(), size), hidden.dtype)
    order, starts = kernels.group_by_expert(ids, weights.experts) if len(ids) > 1 else (None, ids[0].contiguous())
    operand = kernels.quantize_inputs(hidden, weights.gate_up)
    kernels.expert_matmul(*operand, weights.gate_up, weights.activation, order, starts, activated)
    operand = kernels.quantize_inputs(activated, weights.down)
    kernels.expert_matmul(*operand, weights.down, None, order, starts, outputs)
    return kernels.combine(outputs, ids, topk_weights)
