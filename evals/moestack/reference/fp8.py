"""Quantises activations to FP8, in groups of 128 along each row."""

import torch

from moestack.quant.fp8 import quantize


def quantize_rows(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return quantize(values, block_rows=1)
