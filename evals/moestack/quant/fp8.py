"""FP8 with one scale for each block: 128×128 of a weight, 1×128 of activations."""

import torch
from torch.nn import functional

from moestack.weights import WeightFormat

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
BLOCK = 128
_VALUE_OF_BYTE = torch.arange(256, dtype=torch.uint8, device="cpu").view(FP8).float()


def quantize(values: torch.Tensor, block_rows: int = BLOCK) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = values.shape
    padded = functional.pad(values.float(), (0, -width % BLOCK, 0, -rows % block_rows))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, block_rows))
    scales = blocks.abs().amax(3).amax(1).clamp_min(1e-12) / FP8_MAX
    scaled = (blocks / scales[:, None, :, None]).flatten(2).flatten(0, 1)
    return scaled[:rows, :width].to(FP8).contiguous(), scales


def dequantize(values: torch.Tensor, scales: torch.Tensor, block_rows: int = BLOCK) -> torch.Tensor:
    rows, width = values.shape
    return _upcast(values) * scales.repeat_interleave(block_rows, 0)[:rows].repeat_interleave(BLOCK, 1)[:, :width]


def _upcast(values: torch.Tensor) -> torch.Tensor:
    """On a CPU, torch converts one value at a time, which takes three times as long as looking them up."""
    if not values.is_cpu or values.dtype != FP8:
        return values.float()
    return _VALUE_OF_BYTE.index_select(0, values.view(torch.uint8).flatten().int()).view(values.shape)


FORMAT = WeightFormat(FP8, BLOCK, quantize)
