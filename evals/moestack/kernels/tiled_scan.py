"""A linear recurrence in tiles of tokens. What needs no state is worked out first, for all the tiles at once."""

from typing import Any

import torch
import triton
import triton.language as tl

from moestack.inputs import SCAN_TERMS, Wave
from moestack.kernels.expert_parts import awaited
from moestack.kernels.launching import is_hopper

_TILE = tl.constexpr(16)  # tokens. It divides every block size, so a tile ends wherever a snapshot may be kept.
# For each token and head, `terms` has a row of two square matrices and then four factors.
_SCORES, _SOLVED, _QUERY, _KEY, _WRITE, _DECAY, _TERMS = map(tl.constexpr, (0, 16, 32, 33, 34, 35, SCAN_TERMS))
_TILES_A_PROGRAM = 4


@triton.jit
def _inverse(lower, PRECISION: tl.constexpr):
    """Of the identity plus a strictly lower triangle, from diagonal blocks that double in size."""
    row, column = tl.arange(0, _TILE)[:, None], tl.arange(0, _TILE)[None, :]
    inverse = tl.where(row == column, 1.0, 0.0) - tl.where(row >> 1 == column >> 1, lower, 0.0)
    for level in tl.static_range(1, 4):
        corner = tl.where((row ^ column) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _operand(places, inside):
    """bfloat16 goes to the matrix instructions as it is. A state may not fit in float16."""
    values = tl.load(places, inside, 0.0)
    return values if values.dtype == tl.bfloat16 else values.to(tl.float32)


@triton.jit
def _over_length(vectors):
    wide = vectors.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)


@triton.jit(do_not_specialize=["first", "first_row"])
def _within_tiles(
    query, key, log_decay, rate, terms, starts, lengths, first, first_row, row_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, KEY_LANES: tl.constexpr,
    DELTA: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    sequence, head = first + tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1).to(tl.int64)
    past = tl.load(lengths + sequence) - (end - start)
    token, key_lane = tl.arange(0, _TILE), tl.arange(0, KEY_LANES)[None, :]
    age = token[:, None] - token[None, :]
    for tile in range(start - past % _TILE + tl.program_id(2) * _TILE, end, tl.num_programs(2) * _TILE):
        rows = tile + token
        real = (rows >= start) & (rows < end)  # the others decay nothing and write nothing
        at, inside = (
            rows[:, None] * row_stride + head // GROUP * KEY_DIM + key_lane,
            real[:, None] & (key_lane < KEY_DIM),
        )
        qs, ks = _operand(query + at, inside), _operand(key + at, inside)
        decays = tl.load(log_decay + rows * HEADS + head, real, 0.0)
        rates = tl.load(rate + rows * HEADS + head, real, 0.0)
        # Summed for each pair of tokens: a difference of running sums would lose small decays after a large one.
        fading = tl.where(age >= 0, tl.exp(tl.cumsum(tl.where(age > 0, decays[:, None], 0.0), 0)), 0.0)
        since_start = tl.exp(tl.cumsum(decays, 0))
        until_end = tl.exp(tl.sum(tl.where(age < 0, decays[None, :], 0.0), 1))
        own = terms + ((rows - first_row) * HEADS + head) * _TERMS
        if DELTA:
            of_queries, of_keys = _over_length(qs) * KEY_DIM**-0.5, _over_length(ks)
            overlaps = tl.dot(ks, ks.T, input_precision=PRECISION) * (of_keys * rates)[:, None] * of_keys[None, :]
            solved = _inverse(tl.where(age > 0, overlaps * fading, 0.0), PRECISION) * rates[None, :]
            tl.store(own[:, None] + _SOLVED + token[None, :], solved, real[:, None])
            tl.store(own + _KEY, of_keys * since_start, real)
        else:
            of_queries, of_keys = tl.full([_TILE], 1, tl.float32), rates
        scores = tl.dot(qs, ks.T, input_precision=PRECISION) * fading * of_queries[:, None] * of_keys[None, :]
        tl.store(own[:, None] + _SCORES + token[None, :], scores, real[:, None])
        tl.store(own + _QUERY, of_queries * since_start, real)
        tl.store(own + _WRITE, of_keys * until_end, real)
        tl.store(own + _DECAY, since_start, real)


@triton.jit(do_not_specialize=["first", "first_row"])
def _across_tiles(
    query, key, value, terms, skip, states, out, starts, lengths, sources, targets, first, first_row, row_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, KEY_LANES: tl.constexpr,
    DELTA: tl.constexpr, PRECISION: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUE_LANES: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    # A program owns some columns of one head's state. It holds them as rows, so that they never leave its registers.
    sequence, head = first + tl.program_id(0), tl.program_id(1)
    token, key_lane = tl.arange(0, _TILE), tl.arange(0, KEY_LANES)[None, :]
    value_lane = tl.program_id(2) * VALUE_LANES + tl.arange(0, VALUE_LANES)[:, None]
    in_key, in_value, valued = key_lane < KEY_DIM, value_lane < VALUE_DIM, head * VALUE_DIM + value_lane
    cells = (head * KEY_DIM + key_lane) * VALUE_DIM + value_lane
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    source = tl.load(sources + sequence).to(tl.int64)
    state = tl.load(states + source * SLOT + cells, (key_lane < tl.where(source < 0, 0, KEY_DIM)) & in_value, 0.0)
    start, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1).to(tl.int64)
    past = tl.load(lengths + sequence) - (end - start)
    passed = 0.0 if skip is None else tl.load(skip + head).to(tl.float32)

    for tile in range(start - past % _TILE, end, _TILE):
        rows, last = tile + token, tl.minimum(tile + _TILE, end) - 1
        real = (rows >= start) & (rows < end)
        at = rows[:, None] * row_stride + head // GROUP * KEY_DIM + key_lane
        qs, ks = _operand(query + at, real[:, None] & in_key), _operand(key + at, real[:, None] & in_key)
        vs = tl.load(value + rows[None, :] * row_stride + valued, real[None, :] & in_value, 0.0).to(tl.float32)
        own = terms + ((rows - first_row) * HEADS + head) * _TERMS
        scores = tl.load(own[:, None] + _SCORES + token[None, :], real[:, None], 0.0)
        of_queries, of_writes = tl.load(own + _QUERY, real, 0.0), tl.load(own + _WRITE, real, 0.0)
        decay = tl.load(terms + ((last - first_row) * HEADS + head) * _TERMS + _DECAY)
        kept = tl.load(targets + last).to(tl.int64)

        rounded, updates = state.to(ks.dtype), vs
        results = tl.dot(rounded, qs.T, input_precision=PRECISION) * of_queries[None, :] + passed * vs
        if DELTA:
            solved = tl.load(own[:, None] + _SOLVED + token[None, :], real[:, None], 0.0)
            known = tl.dot(rounded, ks.T, input_precision=PRECISION) * tl.load(own + _KEY, real, 0.0)[None, :]
            updates = tl.dot(vs - known, solved.T, input_precision=PRECISION)
        results = tl.dot(updates, scores.T, results, input_precision=PRECISION)
        places = out + rows[None, :] * HEADS * VALUE_DIM + valued
        tl.store(places, results.to(out.dtype.element_ty), real[None, :] & in_value)
        writes = updates * of_writes[None, :]
        leading = writes.to(ks.dtype)
        state = tl.dot(leading, ks, state * decay, input_precision=PRECISION)
        if ks.dtype == tl.bfloat16:  # what rounding took from a write would stay lost to the state
            state = tl.dot((writes - leading).to(ks.dtype), ks, state)
        state = awaited(state, HOPPER)
        if kept >= 0:
            tl.store(states + kept * SLOT + cells, state, in_key & in_value)


def launch(
    wave: Wave, grid: tuple[int, int, int], operands: tuple[Any, ...], keys: dict[str, Any], values: dict[str, int]
) -> None:
    """`keys` and `values` are the kernels' constants for each."""
    query, key, value, log_decay, rate, skip, states, out, starts, lengths, sources, targets = operands
    (sequences, heads, _), rows = grid, wave.rows.stop - wave.rows.start
    terms, where = (
        log_decay.new_empty(rows, heads, SCAN_TERMS),
        (wave.sequences.start, wave.rows.start, key.stride(0)),
    )
    keys = keys | {"PRECISION": "ieee" if key.dtype == torch.float32 else "tf32"}
    _within_tiles[(sequences, heads, -(-rows // (sequences * _TILE.value * _TILES_A_PROGRAM)))](
        query, key, log_decay, rate, terms, starts, lengths, *where, **keys, num_warps=1, num_stages=1
    )
    _across_tiles[grid](
        query, key, value, terms, skip, states, out, starts, lengths, sources, targets, *where,
        **keys, **values, HOPPER=is_hopper(out.device), num_stages=2,
    )  # fmt: skip
