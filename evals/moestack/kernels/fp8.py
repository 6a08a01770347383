"""Quantises activations to FP8, in groups of 128 along each row."""

import torch
import triton
import triton.language as tl

from moestack.moe.weights import BLOCK, FP8, FP8_MAX

_ROWS = 16


@triton.jit(do_not_specialize=["rows"])
def _quantize(source, out, scales, rows, width, LARGEST: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr):
    groups = tl.cdiv(width, GROUP)
    group = tl.program_id(0) % groups
    row = (tl.program_id(0) // groups).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = group * GROUP + tl.arange(0, GROUP)
    inside = (row < rows)[:, None] & (column < width)[None, :]
    places = row[:, None] * width + column[None, :]
    values = tl.load(source + places, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-12) / LARGEST
    tl.store(out + places, (values / scale[:, None]).to(out.dtype.element_ty), inside)
    tl.store(scales + row * groups + group, scale, row < rows)


def quantize_rows(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = values.shape
    groups = -(-width // BLOCK)
    out = values.new_empty(rows, width, dtype=FP8)
    scales = values.new_empty(rows, groups, dtype=torch.float32)
    _quantize[(-(-rows // _ROWS) * groups,)](
        values.contiguous(), out, scales, rows, width, LARGEST=FP8_MAX, ROWS=_ROWS, GROUP=BLOCK
    )
    return out, scales
