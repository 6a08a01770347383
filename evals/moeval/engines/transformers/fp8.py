"""FP8 block scaling, simulated by rounding values and multiplying in float32."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

BLOCK = 128
LARGEST = 448.0  # of float8_e4m3fn


def rounded(values: torch.Tensor, rows: int, *, power_of_two: bool = False) -> torch.Tensor:
    """A matrix after each block of `rows` × 128 has been scaled to FP8's range, rounded and scaled back."""
    height, width = values.shape
    padded = functional.pad(values.float(), (0, -width % BLOCK, 0, -height % rows))
    blocks = padded.reshape(-1, rows, padded.shape[1] // BLOCK, BLOCK)
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-12) / LARGEST
    scale = scale.log2().ceil().exp2() if power_of_two else scale
    return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).reshape(padded.shape)[:height, :width]


def decoded(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    rows, columns = (torch.arange(side, device=weight.device) // BLOCK for side in weight.shape[-2:])
    return weight.float() * scales[..., rows[:, None], columns]


def rounded_expert(experts: Any, name: str, matrix: torch.Tensor, *, power_of_two: bool = False) -> torch.Tensor:
    """`matrix` is one expert's, as [outputs, inputs]. Gate and up are apart in a checkpoint, so no block spans both."""
    parts, each = 2 if name == "gate_up_proj" else 1, partial(rounded, rows=BLOCK, power_of_two=power_of_two)
    if experts.is_concatenated:
        return torch.cat([each(part) for part in matrix.chunk(parts)])
    return torch.stack([each(matrix[part::parts]) for part in range(parts)], 1).flatten(0, 1)


def matrices(experts: Any, name: str) -> torch.Tensor:
    """A view as [experts, outputs, inputs]."""
    return getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)


def _forward(
    experts: Any, round_weights: bool, hidden: torch.Tensor, chosen: torch.Tensor, topk_weights: torch.Tensor
) -> torch.Tensor:
    def project(inputs: torch.Tensor, name: str, expert: int) -> torch.Tensor:
        bias = getattr(experts, f"{name}_bias")[expert].float() if experts.has_bias else None
        weight = matrices(experts, name)[expert]
        weight = rounded_expert(experts, name, weight) if round_weights else weight.float()
        return functional.linear(rounded(inputs, 1), weight, bias).to(hidden.dtype)

    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, slots = torch.where(chosen == expert)
        output = project(experts._apply_gate(project(hidden[tokens], "gate_up_proj", expert)), "down_proj", expert)
        total[tokens] += output.float() * topk_weights[tokens, slots, None]
    return total.to(hidden.dtype)


def simulate(experts: Any, *, round_weights: bool) -> None:
    """Make one layer's experts compute as FP8 would. Weights from an FP8 checkpoint are rounded already."""
    experts.forward = partial(_forward, experts, round_weights)


def round_inputs(projection: torch.nn.Module) -> None:
    def hook(_: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return rounded(inputs[0].flatten(0, -2), 1).to(inputs[0].dtype).reshape(inputs[0].shape)

    projection.register_forward_pre_hook(hook)
