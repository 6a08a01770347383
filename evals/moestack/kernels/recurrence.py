"""Linear recurrences over packed sequences: the gated delta rule, and Mamba-2's scan. States stay in their slots."""

from typing import Any

import torch
import triton
import triton.language as tl

from moestack.inputs import Inputs
from moestack.kernels import tiled_scan

_VALUE_LANES = 64


@triton.jit
def _unit(vectors):
    return vectors * tl.rsqrt(tl.sum(vectors * vectors, -1, keep_dims=True) + 1e-6)


@triton.jit(do_not_specialize=["first"])
def _stepwise(
    query, key, value, log_decay, rate, skip, states, out, starts, sources, targets, first, row_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, KEY_LANES: tl.constexpr, DELTA: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUE_LANES: tl.constexpr,
):  # fmt: skip
    # A program owns some columns of one head's state, for one sequence, from its first row to its last.
    sequence, head = first + tl.program_id(0), tl.program_id(1)
    key_lane, value_lane = tl.arange(0, KEY_LANES), tl.program_id(2) * VALUE_LANES + tl.arange(0, VALUE_LANES)
    in_key, in_value = key_lane < KEY_DIM, value_lane < VALUE_DIM
    keyed, valued = head // GROUP * KEY_DIM + key_lane, head * VALUE_DIM + value_lane
    cells = states + (head * KEY_DIM + key_lane[:, None]) * VALUE_DIM + value_lane[None, :]
    in_state = in_key[:, None] & in_value[None, :]
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    source = tl.load(sources + sequence).to(tl.int64)
    state = tl.zeros([KEY_LANES, VALUE_LANES], tl.float32)
    if source >= 0:
        state = tl.load(cells + source * SLOT, in_state, 0.0)
    start, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1).to(tl.int64)
    passed = 0.0 if skip is None else tl.load(skip + head).to(tl.float32)

    for row in range(start, end):
        q = tl.load(query + row * row_stride + keyed, in_key, 0.0).to(tl.float32)
        k = tl.load(key + row * row_stride + keyed, in_key, 0.0).to(tl.float32)
        v = tl.load(value + row * row_stride + valued, in_value, 0.0).to(tl.float32)
        state *= tl.exp(tl.load(log_decay + row * HEADS + head))
        update = v
        if DELTA:
            q, k = _unit(q) * KEY_DIM**-0.5, _unit(k)
            update -= tl.sum(state * k[:, None], 0)
        state += k[:, None] * (update * tl.load(rate + row * HEADS + head))[None, :]
        result = tl.sum(state * q[:, None], 0) + passed * v
        tl.store(out + row * HEADS * VALUE_DIM + valued, result.to(out.dtype.element_ty), in_value)
        target = tl.load(targets + row).to(tl.int64)
        if target >= 0:
            tl.store(cells + target * SLOT, state, in_state)


def linear_recurrence(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    rate: torch.Tensor,
    states: torch.Tensor,
    inputs: Inputs,
    out: torch.Tensor,
    *,
    delta: bool,
    skip: torch.Tensor | None = None,
) -> None:
    assert inputs.states
    assert len(key) == 1 or query.stride(0) == key.stride(0) == value.stride(0)
    _, heads, key_dim, value_dim = states.shape
    lanes = min(_VALUE_LANES, max(16, triton.next_power_of_2(value_dim)))
    operands = query, key, value, log_decay, rate, skip, states, out
    slots = inputs.states.sources, inputs.states.targets
    keys: dict[str, Any] = {"HEADS": heads, "GROUP": heads // key.shape[1], "KEY_DIM": key_dim, "DELTA": delta}
    keys["KEY_LANES"] = max(16, triton.next_power_of_2(key_dim))
    values = {"VALUE_DIM": value_dim, "VALUE_LANES": lanes}
    for wave in inputs.states.waves:
        grid = wave.sequences.stop - wave.sequences.start, heads, -(-value_dim // lanes)
        if wave.stepwise:
            _stepwise[grid](
                *operands, inputs.starts, *slots, wave.sequences.start, key.stride(0), **keys, **values, num_stages=2
            )
        else:
            tiled_scan.launch(wave, grid, (*operands, inputs.starts, inputs.lengths, *slots), keys, values)
