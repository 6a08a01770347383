"""FP8 block scaling of the routed experts, simulated by rounding values and multiplying in float32."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import functional

BLOCK = 128
LARGEST = 448.0  # of float8_e4m3fn


def _rounded(values: torch.Tensor, rows: int) -> torch.Tensor:
    """A matrix after each block of `rows` × 128 has been scaled to FP8's range, rounded and scaled back."""
    height, width = values.shape
    padded = functional.pad(values.float(), (0, -width % BLOCK, 0, -height % rows))
    blocks = padded.view(-1, rows, padded.shape[1] // BLOCK, BLOCK)
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-12) / LARGEST
    return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).view_as(padded)[:height, :width]


def _forward(
    experts: Any, round_weights: bool, hidden: torch.Tensor, chosen: torch.Tensor, routing: torch.Tensor
) -> torch.Tensor:
    def weight(stacked: torch.Tensor, expert: int, parts: int) -> torch.Tensor:
        matrix = stacked[expert].T if experts.is_transposed else stacked[expert]
        if not round_weights:
            return matrix.float()
        # Gate and up are separate matrices in a checkpoint, so no block spans both.
        if experts.is_concatenated:
            return torch.cat([_rounded(part, BLOCK) for part in matrix.chunk(parts)])
        return torch.stack([_rounded(matrix[part::parts], BLOCK) for part in range(parts)], 1).flatten(0, 1)

    def project(inputs: torch.Tensor, name: str, expert: int, parts: int) -> torch.Tensor:
        bias = getattr(experts, f"{name}_bias")[expert].float() if experts.has_bias else None
        return functional.linear(_rounded(inputs, 1), weight(getattr(experts, name), expert, parts), bias)

    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, slots = torch.where(chosen == expert)
        activated = experts._apply_gate(project(hidden[tokens], "gate_up_proj", expert, 2).to(hidden.dtype))
        output = project(activated, "down_proj", expert, 1).to(hidden.dtype)
        total[tokens] += output.float() * routing[tokens, slots, None]
    return total.to(hidden.dtype)


def simulate(experts: Any, *, round_weights: bool) -> None:
    """Make one layer's experts compute as FP8 would. Weights from an FP8 checkpoint are rounded already."""
    experts.forward = partial(_forward, experts, round_weights)


def scaled_back(files: list[Path], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """An FP8 checkpoint's tensors, with each block multiplied by its scale."""
    state = {name: tensor for file in files for name, tensor in load_file(file).items()}
    for name in [name for name, tensor in state.items() if tensor.dtype == torch.float8_e4m3fn]:
        if (scales := state.pop(f"{name}_scale_inv", None)) is None:
            raise ValueError(f"it lacks the scales of {name}")
        rows, columns = (torch.arange(side) // BLOCK for side in state[name].shape[-2:])
        state[name] = (state[name].float() * scales[..., rows[:, None], columns]).to(dtype)
    return state
