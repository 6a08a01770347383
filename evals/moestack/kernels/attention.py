"""Causal attention over a paged KV cache, for prefill and decode alike."""

import torch
import triton
import triton.language as tl

from moestack.inputs import Inputs
from moestack.kernels.launching import is_hopper

_NO_WINDOW = 2**30
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _to_fp8(values):
    """Saturates, and rounds ties to even. By its bits, since Triton's interpreter rounds a cast wrongly."""
    size = tl.minimum(tl.abs(values), 448.0)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 121)  # 2^-6, under which the spacing is fixed
    anchor = (exponent + 20) << 23  # a float32 whose last bit is worth FP8's spacing there
    steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    code = tl.where(values == values, ((exponent - 121) << 3) + steps, 127)
    return (code | ((values.to(tl.int32, bitcast=True) >> 24) & 128)).to(tl.uint8).to(tl.float8e4nv, bitcast=True)


@triton.jit
def _copy_heads(
    source, cache, scales, token_stride, head_stride, slot,
    PART: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = place < HEADS * DIM
    row = source + tl.program_id(0).to(tl.int64) * token_stride
    heads = tl.load(row + place // DIM * head_stride + place % DIM, inside)
    if scales is not None:
        heads = _to_fp8(tl.div_rn(heads.to(tl.float32), tl.load(scales + PART * HEADS + place // DIM, inside, 1.0)))
    tl.store(cache + slot * HEADS * DIM + place, heads, inside)


@triton.jit
def _store(
    key, value, keys, values, slots, scales, key_token_stride, key_head_stride, value_token_stride, value_head_stride,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    if slot < 0:
        return
    _copy_heads(key, keys, scales, key_token_stride, key_head_stride, slot, 0, HEADS, KEY_DIM, BLOCK)
    _copy_heads(value, values, scales, value_token_stride, value_head_stride, slot, 1, HEADS, VALUE_DIM, BLOCK)


def store_kv(
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    scales: torch.Tensor | None = None,
) -> None:
    (tokens, heads, key_dim), value_dim, block = key.shape, value.shape[2], 512
    _store[(tokens, -(-heads * max(key_dim, value_dim) // block))](
        key, value, keys, values, slots, scales, *key.stride()[:2], *value.stride()[:2],
        HEADS=heads, KEY_DIM=key_dim, VALUE_DIM=value_dim, BLOCK=block, num_warps=2,
    )  # fmt: skip


@triton.jit
def _find_sequence(starts, first, count, tile, TOKENS: tl.constexpr):
    """Sequence `first + i` owns the tiles from `its first row // TOKENS + i` on, which leaves each enough."""
    base = tl.load(starts + first)
    found = tl.zeros([256], tl.int32)
    for chunk in range(0, count, 256):
        index = chunk + tl.arange(0, 256)
        begins = (tl.load(starts + first + index, index < count, 0) - base) // TOKENS + index
        found += ((index < count) & (begins <= tile)).to(tl.int32)
    owner = tl.sum(found) - 1
    return first + owner, (tile - (tl.load(starts + first + owner) - base) // TOKENS - owner) * TOKENS


@triton.jit
def _tanh(values):
    """By its series near zero, where the difference of exponentials loses most of its bits."""
    square = values * values
    series = values * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, 2 * tl.sigmoid(2 * values) - 1)


@triton.jit(do_not_specialize=["first", "count", "table_stride", "window"])
def _attend(
    query, keys, values, out, sinks, scales, starts, lengths, tables,
    first, count, table_stride, token_stride, head_stride, scale, window, soft_cap, CHUNKED: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, DECODE: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_LANES: tl.constexpr, VALUE_LANES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # A tile's rows are the query heads that share one KV head, over as many tokens as fit.
    TOKENS: tl.constexpr = 1 if DECODE else ROWS // GROUP
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    if DECODE:
        sequence, offset = tile, 0
    else:
        sequence, offset = _find_sequence(starts, first, count, tile, TOKENS)
    start = tl.load(starts + sequence)
    new = tl.load(starts + sequence + 1) - start
    if offset >= new:
        return
    past = tl.load(lengths + sequence) - new

    row = tl.arange(0, ROWS)
    token, head = offset + row // GROUP, kv_head * GROUP + row % GROUP
    real = (row < TOKENS * GROUP) & (token < new)
    packed = (start + token).to(tl.int64)
    key_lane, value_lane = tl.arange(0, KEY_LANES), tl.arange(0, VALUE_LANES)
    in_key, in_value = (key_lane < KEY_DIM)[None, :], (value_lane < VALUE_DIM)[None, :]
    rows = query + packed * token_stride + head.to(tl.int64) * head_stride
    q = tl.load(rows[:, None] + key_lane[None, :], real[:, None] & in_key, 0.0)

    if scales is not None:  # FP8 is exact in the query's dtype, so its scales can wait until after each product
        scale *= tl.load(scales + kv_head)
    if sinks is None:
        top, mass = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    else:
        top, mass = tl.load(sinks + head).to(tl.float32) * _LOG2_E, tl.full([ROWS], 1.0, tl.float32)
    total = tl.zeros([ROWS, VALUE_LANES], tl.float32)
    end = past + tl.minimum(offset + TOKENS, new)
    table = tables + sequence * table_stride
    if CHUNKED:
        oldest, reach = (past + offset) // window * window, ((past + token) % window + 1)[:, None]
    else:
        oldest, reach = tl.maximum(past + offset - window + 1, 0), window
    clear = oldest  # every row sees all the keys before this one, which thus need no mask
    if not DECODE and not CHUNKED:
        clear = tl.where(end <= window, (past + offset + 1) // COLUMNS * COLUMNS, oldest)
    for MASKED in tl.static_range(1 if DECODE or CHUNKED else 0, 2):
        for begin in range(clear if MASKED else oldest, end if MASKED else clear, COLUMNS):
            column = begin + tl.arange(0, COLUMNS)
            held = (tl.minimum(column, end - 1) if MASKED else column).to(tl.uint32)  # never what no token has written
            place = (tl.load(table + held // PAGE).to(tl.int64) * PAGE + held % PAGE) * KV_HEADS + kv_head
            k = tl.load(keys + place[:, None] * KEY_DIM + key_lane[None, :], in_key, 0.0).to(q.dtype)
            v = tl.load(values + place[:, None] * VALUE_DIM + value_lane[None, :], in_value, 0.0).to(q.dtype)
            scores, factor = tl.dot(q, k.T, input_precision="ieee"), scale * _LOG2_E
            if soft_cap is not None:
                scores, factor = _tanh(scores * (scale / soft_cap)), soft_cap * _LOG2_E
            if MASKED:
                age = (past + token)[:, None] - column[None, :]
                scores = tl.where((age >= 0) & (age < reach), scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * factor)
            shares, shrink = tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)
            mass = mass * shrink + tl.sum(shares, 1)
            total = tl.dot(shares.to(v.dtype), v, total * shrink[:, None], input_precision="ieee")
            top = new_top

    result = total / tl.where(mass == 0, 1.0, mass)[:, None]  # a padding row attends to nothing
    if scales is not None:
        result *= tl.load(scales + KV_HEADS + kv_head)
    places = (packed * KV_HEADS * GROUP + head)[:, None] * VALUE_DIM + value_lane[None, :]
    tl.store(out + places, result.to(out.dtype.element_ty), real[:, None] & in_value)


def _tile(query: torch.Tensor, head_bytes: int, *, decode: bool) -> tuple[int, int, int]:
    """Rows, columns and pipeline stages."""
    if not decode and (head_bytes, query.itemsize) == (256, 2) and is_hopper(query.device):  # the commonest head, tuned
        return 128, 32, 5
    rows = 1 if decode else min(64, 65536 // query.itemsize // head_bytes)
    return rows, max(16, min(64, 16384 // head_bytes)), 3 if head_bytes <= 1024 else 1


def paged_attention(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    inputs: Inputs,
    out: torch.Tensor,
    *,
    scale: float,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    scales: torch.Tensor | None = None,
    chunked: bool = False,
    soft_cap: float | None = None,
) -> None:
    (_, page, kv_heads, key_dim), value_dim = keys.shape, values.shape[3]
    group = query.shape[1] // kv_heads
    key_lanes, value_lanes, least_rows = (max(16, 1 << (n - 1).bit_length()) for n in (key_dim, value_dim, group))
    head_bytes = max(key_lanes, value_lanes) * query.itemsize
    prefills = len(inputs.lengths) - inputs.decodes
    for decode, first, count in ((True, 0, inputs.decodes), (False, inputs.decodes, prefills)):
        if count == 0:
            continue
        rows, columns, stages = _tile(query, head_bytes, decode=decode)
        rows = max(least_rows, rows)
        tiles = count if decode else (len(query) - first) // (rows // group) + count
        _attend[(tiles * kv_heads,)](
            query, keys, values, out, sinks, scales, inputs.starts, inputs.lengths, inputs.block_tables,
            first, count, inputs.block_tables.stride(0), *query.stride()[:2], scale, window or _NO_WINDOW,
            soft_cap, CHUNKED=chunked, KV_HEADS=kv_heads, GROUP=group, PAGE=page, DECODE=decode,
            KEY_DIM=key_dim, VALUE_DIM=value_dim, KEY_LANES=key_lanes, VALUE_LANES=value_lanes,
            ROWS=rows, COLUMNS=columns, num_warps=8 if value_lanes > 256 else 4, num_stages=stages,
        )  # fmt: skip
