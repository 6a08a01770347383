"""The experts layer on the Triton kernels: four launches, or six in FP8. The same input gives the same bits."""

import torch

from moestack import kernels
from moestack.layers.workspace import Workspace
from moestack.weights import ExpertWeights


def fused(
    hidden: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor, weights: ExpertWeights, workspace: Workspace
) -> torch.Tensor:
    def operand(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        return (values.contiguous(), None) if weights.down.scale is None else kernels.quantize_rows(values)

    if len(hidden) == 0:
        return torch.empty_like(hidden)
    _, size, intermediate_size = weights.down.stacked.shape
    activated = workspace.get("moe.activated", (ids.numel(), intermediate_size), hidden.dtype)
    outputs = workspace.get("moe.outputs", (ids.numel(), size), hidden.dtype)
    order, starts = kernels.group_by_expert(ids, weights.experts)
    kernels.expert_matmul(*operand(hidden), weights.gate_up, weights.activation, order, starts, activated)
    kernels.expert_matmul(*operand(activated), weights.down, None, order, starts, outputs)
    return kernels.combine(outputs, ids, topk_weights)
