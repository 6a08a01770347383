"""A short causal convolution over packed sequences, each of which carries its last inputs from step to step."""

import torch
import triton
import triton.language as tl

from moestack.inputs import Inputs
from moestack.kernels.expert_parts import curve

_ROWS, _CHANNELS = 16, 256


@triton.jit(do_not_specialize=["first_row", "last_row", "first_sequence"])
def _convolve(
    values, weight, bias, earlier, histories, out, starts, sources, targets, owners,
    first_row, last_row, first_sequence, row_stride,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    row = first_row + tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channel = tl.program_id(1) * LANES + tl.arange(0, LANES)
    real, inside = row < last_row, channel < CHANNELS
    owner = tl.load(owners + row, real, 0)
    offset = row - tl.load(starts + owner)
    resumed = real & (tl.load(sources + owner) >= 0)
    target = tl.load(targets + row, real, -1).to(tl.int64)
    keeps, before = tl.max(target) >= 0, (owner - first_sequence) * (TAPS - 1) + offset
    total = tl.zeros([ROWS, LANES], tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        source = tl.where(offset >= back, values + (row - back) * row_stride, earlier + (before + tap) * CHANNELS)
        held = resumed | (real & (offset >= back))
        value = tl.load(source[:, None] + channel[None, :], held[:, None] & inside[None, :], 0.0)
        total += value.to(tl.float32) * tl.load(weight + channel * TAPS + tap, inside, 0.0).to(tl.float32)[None, :]
        if tap > 0 and keeps:
            kept = histories + (target * (TAPS - 1) + tap - 1)[:, None] * CHANNELS + channel[None, :]
            tl.store(kept, value, (target >= 0)[:, None] & inside[None, :])
    if bias is not None:
        total += tl.load(bias + channel, inside, 0.0).to(tl.float32)[None, :]
    result = curve(total, "silu").to(out.dtype.element_ty)
    tl.store(out + row[:, None] * CHANNELS + channel[None, :], result, real[:, None] & inside[None, :])


def causal_convolution(
    values: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    histories: torch.Tensor,
    inputs: Inputs,
    out: torch.Tensor,
) -> None:
    assert inputs.states
    (channels, taps), (sources, targets, owners, waves) = weight.shape, inputs.states
    for sequences, rows, _ in waves:
        earlier = histories[sources[sequences]]  # a copy, since other programs overwrite the slots
        _convolve[(-(-(rows.stop - rows.start) // _ROWS), -(-channels // _CHANNELS))](
            values, weight, bias, earlier, histories, out, inputs.starts, sources, targets, owners,
            rows.start, rows.stop, sequences.start, values.stride(0),
            CHANNELS=channels, TAPS=taps, ROWS=_ROWS, LANES=_CHANNELS,
        )  # fmt: skip
