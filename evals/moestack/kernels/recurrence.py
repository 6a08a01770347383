"""Linear recurrences over packed sequences: the gated delta rule, and Mamba-2's scan. States stay in their slots."""

import torch
import triton
import triton.language as tl

from moestack.inputs import Inputs

_TILE = tl.constexpr(16)  # tokens. It divides every block size, so a tile ends wherever a snapshot may be kept.
_VALUE_LANES = 64


@triton.jit
def _unit(vectors):
    return vectors * tl.rsqrt(tl.sum(vectors * vectors, -1, keep_dims=True) + 1e-6)


@triton.jit
def _inverse(lower, PRECISION: tl.constexpr):
    """Of the identity plus a strictly lower triangle, from diagonal blocks that double in size."""
    row, column = tl.arange(0, _TILE)[:, None], tl.arange(0, _TILE)[None, :]
    inverse = tl.where(row == column, 1.0, 0.0) - tl.where(row >> 1 == column >> 1, lower, 0.0)
    for level in tl.static_range(1, 4):
        corner = tl.where((row ^ column) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["first"])
def _scan(
    query, key, value, log_decay, rate, skip, states, out, starts, lengths, sources, targets, first, row_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_LANES: tl.constexpr, VALUE_LANES: tl.constexpr,
    DELTA: tl.constexpr, STEPWISE: tl.constexpr, PRECISION: tl.constexpr,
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

    if STEPWISE:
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
    else:
        token = tl.arange(0, _TILE)
        age = token[:, None] - token[None, :]
        past = tl.load(lengths + sequence) - (end - start)
        for tile in range(start - past % _TILE, end, _TILE):
            rows = tile + token
            real = (rows >= start) & (rows < end)  # the others decay nothing and write nothing
            at = rows[:, None] * row_stride
            keys_in, values_in = real[:, None] & in_key[None, :], real[:, None] & in_value[None, :]
            qs = tl.load(query + at + keyed[None, :], keys_in, 0.0).to(tl.float32)
            ks = tl.load(key + at + keyed[None, :], keys_in, 0.0).to(tl.float32)
            vs = tl.load(value + at + valued[None, :], values_in, 0.0).to(tl.float32)
            decays = tl.load(log_decay + rows * HEADS + head, real, 0.0)
            rates = tl.load(rate + rows * HEADS + head, real, 0.0)[:, None]
            # Summed for each pair of tokens: a difference of running sums would lose small decays after a large one.
            between = tl.cumsum(tl.where(age > 0, decays[:, None], 0.0), 0)
            since_start = tl.exp(tl.cumsum(decays, 0))[:, None]
            until_end = tl.exp(tl.sum(tl.where(age < 0, decays[None, :], 0.0), 1))[:, None]
            fading = tl.where(age >= 0, tl.exp(between), 0.0)
            if DELTA:
                qs, ks = _unit(qs) * KEY_DIM**-0.5, _unit(ks)
                overlaps = tl.where(age > 0, tl.dot(ks, ks.T, input_precision=PRECISION) * fading * rates, 0.0)
                unexplained = vs - tl.dot(ks, state, input_precision=PRECISION) * since_start
                updates = tl.dot(_inverse(overlaps, PRECISION), unexplained * rates, input_precision=PRECISION)
            else:
                updates = vs * rates
            scores = tl.dot(qs, ks.T, input_precision=PRECISION) * fading
            results = tl.dot(qs, state, input_precision=PRECISION) * since_start + passed * vs
            results = tl.dot(scores, updates, results, input_precision=PRECISION)
            places = out + rows[:, None] * HEADS * VALUE_DIM + valued[None, :]
            tl.store(places, results.to(out.dtype.element_ty), values_in)
            state = tl.dot(ks.T, updates * until_end, state * tl.exp(tl.sum(decays)), input_precision=PRECISION)
            kept = tl.load(targets + tl.minimum(tile + _TILE, end) - 1).to(tl.int64)
            if kept >= 0:
                tl.store(cells + kept * SLOT, state, in_state)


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
    for sequences, _, stepwise in inputs.states.waves:
        _scan[(sequences.stop - sequences.start, heads, -(-value_dim // lanes))](
            query, key, value, log_decay, rate, skip, states, out,
            inputs.starts, inputs.lengths, inputs.states.sources, inputs.states.targets, sequences.start, key.stride(0),
            HEADS=heads, GROUP=heads // key.shape[1], KEY_DIM=key_dim, VALUE_DIM=value_dim,
            KEY_LANES=max(16, triton.next_power_of_2(key_dim)), VALUE_LANES=lanes,
            DELTA=delta, STEPWISE=stepwise, PRECISION="ieee" if key.dtype == torch.float32 else "tf32", num_stages=2,
        )  # fmt: skip
