"""Each Triton kernel against its reference op, at any size. The interpreter runs small sizes and a GPU all of them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from moestack import kernels, reference
from moestack.activation import Activation
from moestack.kernels.experts import launch_matmul
from moestack.quant.fp8 import dequantize, quantize
from moestack.runtime.batch import padding
from moestack.weights import ExpertWeights, Projection
from tiny_models import DEVICE

RMS_LIMITS = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
CLAMPED = Activation("clamped", alpha=1.702, limit=0.7)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(actual, expected, limit=None):
    """Limits the RMS error and the worst one, which a single wrong row cannot hide under."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    limit = limit or RMS_LIMITS[expected.dtype]
    error, expected = actual.float() - expected.float(), expected.float()
    assert error.norm() <= limit * expected.norm()
    assert error.abs().max() <= 4 * limit * expected.abs().max()


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def routes(tokens, experts, top_k):
    """Expert 1 is always empty, and some pairs are switched off."""
    scores = randn(tokens, experts).index_fill(1, torch.tensor([1], device=DEVICE), -torch.inf)
    weights, ids = scores.softmax(-1).topk(top_k)
    ids.view(-1)[4::7] = -1
    return ids, weights


def expert_weights(experts, size, intermediate_size, dtype, *, activation=None, bias=False, fp8=False):
    def projection(parts, rows, depth):
        # Blocks of unlike size, so that a scale from the wrong block shows.
        spread = (1 + torch.arange(rows, device=DEVICE)[:, None] // 128 % 3) / (
            1 + torch.arange(depth, device=DEVICE) // 128 % 2
        )
        weight = (randn(experts * parts, rows, depth) * spread * depth**-0.5 / 2).to(dtype)
        biases = randn(experts, parts * rows, dtype=dtype) if bias else None
        if not fp8:
            return Projection(weight.view(experts, -1, depth), biases)
        values, scales = zip(*map(quantize, weight), strict=True)
        return Projection(
            torch.stack(values).view(experts, -1, depth), biases, torch.stack(scales).unflatten(0, (-1, parts))
        )

    activation = activation or Activation("silu")
    return ExpertWeights(
        projection(activation.parts, intermediate_size, size), projection(1, size, intermediate_size), activation
    )


def check_grouping(tokens, experts, top_k):
    ids, _ = routes(tokens, experts, top_k)
    (order, starts), (expected, expected_starts) = (ops.group_by_expert(ids, experts) for ops in (kernels, reference))
    assert starts.tolist() == expected_starts.tolist()
    assert order[: starts[-1]].tolist() == expected[: starts[-1]].tolist()


def check_matmuls(tokens, top_k, weights, dtype, tile=None):
    ids, _ = routes(tokens, weights.experts, top_k)
    order, starts = reference.group_by_expert(ids, weights.experts) if tokens > 1 else (None, ids[0])
    _, size, intermediate_size = weights.down.weight.shape
    steps = [
        (weights.gate_up, weights.activation, randn(tokens, size, dtype=dtype), intermediate_size),
        (weights.down, None, randn(ids.numel(), intermediate_size, dtype=dtype), size),
    ]
    for projection, activation, values, outputs in steps:
        operand = (values, None) if projection.scale is None else reference.quantize_rows(values)
        actual, expected = torch.full((2, ids.numel(), outputs), torch.nan, dtype=dtype, device=DEVICE)
        arguments = (*operand, projection, activation, order, starts)
        launch_matmul(tile, *arguments, actual) if tile else kernels.expert_matmul(*arguments, actual)
        reference.expert_matmul(*arguments, expected)
        assert torch.equal(actual.isnan(), expected.isnan())  # exactly the routed rows are written
        assert_near(actual.nan_to_num(), expected.nan_to_num())


def check_combine(tokens, top_k, size, dtype):
    ids, weights = routes(tokens, top_k + 2, top_k)
    outputs = randn(tokens * top_k, size, dtype=dtype).masked_fill(ids.view(-1, 1) < 0, torch.nan)
    assert_near(kernels.combine(outputs, ids, weights), reference.combine(outputs, ids, weights))


def check_quantize(rows, width, dtype):
    values = randn(rows, width, dtype=dtype) * torch.arange(rows, 0, -1, device=DEVICE)[:, None]
    values[1:2] = 0
    if DEVICE == "cpu":  # the interpreter rounds to FP8 wrongly, so there it gets values that need no rounding
        values = dequantize(*reference.quantize_rows(values), block_rows=1)
        values[values.abs() < 0.01 * values.abs().amax(1, keepdim=True)] = 0
    (actual, scales), (expected, expected_scales) = kernels.quantize_rows(values), reference.quantize_rows(values)
    assert_near(scales, expected_scales)
    actual, expected = (dequantize(part, scales, block_rows=1) for part in (actual, expected))
    assert (actual - expected).norm() <= 0.005 * expected.norm()  # a tenth of FP8's own error


def check_attention(
    sequences, heads, kv_heads, key_dim, value_dim, dtype, *, window=None, sinks=False, page=16, fp8=False, **options
):
    """`sequences` are (cached, new) token counts, decodes first. (-1, 1) is a padding row."""
    lengths, counts = [past + new for past, new in sequences], [new for _, new in sequences]
    blocks = -(-max(lengths) // page)
    tables = np.random.default_rng(0).permutation(len(sequences) * blocks).astype(np.int32).reshape(-1, blocks)
    slots = [
        int(table[p // page]) * page + p % page for table, end in zip(tables, lengths, strict=True) for p in range(end)
    ]
    slots = torch.tensor([-1, *slots], device=DEVICE)
    key, value = randn(len(slots), kv_heads, key_dim, dtype=dtype), randn(len(slots), kv_heads, value_dim, dtype=dtype)
    batch = replace(
        padding(sum(counts)),
        starts=np.cumsum([0, *counts], dtype=np.int32),
        lengths=np.array(lengths, np.int32),
        block_tables=tables,
        decodes=next((index for index, count in enumerate(counts) if count > 1), len(counts)),
    )
    query = randn(sum(counts), heads, key_dim, dtype=dtype)
    options |= {"scale": key_dim**-0.5, "window": window, "sinks": randn(heads, dtype=dtype) if sinks else None}
    # From scales that saturate to scales that leave many numbers subnormal.
    scales = torch.logspace(-2.5, 1, 2 * kv_heads, device=DEVICE).view(2, kv_heads) if fp8 else None
    stored, results = torch.float8_e4m3fn if fp8 else dtype, []
    for ops in (kernels, reference):
        cache = [part.new_full((tables.size, page, *part.shape[1:]), torch.nan).to(stored) for part in (key, value)]
        out = query.new_full((len(query), heads, value_dim), torch.nan)
        ops.store_kv(key, value, *cache, slots, scales)
        ops.paged_attention(query, *cache, batch.to(torch.device(DEVICE)), out, **options, scales=scales)
        results.append((out, [part.float() for part in cache]))
    (actual, cache), (expected, expected_cache) = results
    torch.testing.assert_close(cache, expected_cache, rtol=0, atol=0, equal_nan=True)
    assert_near(actual, expected)


def check_norms(rows, width, dtype):
    values, residual, weight = (
        randn(1, rows, width + 16, dtype=dtype)[..., :width],
        randn(1, rows, width, dtype=dtype),
        randn(width, dtype=dtype),
    )
    for arguments in ((weight, 1e-2), (None, 1e-6), (weight, 1e-6, residual)):
        assert_near(kernels.rms_norm(values, *arguments), reference.rms_norm(values, *arguments))
    assert_near(*(ops.gated_rms_norm(values, weight, 1e-2, residual) for ops in (kernels, reference)))
    for pair in zip(
        *(ops.add_rms_norm(values, weight, 1e-6, residual, 0.22) for ops in (kernels, reference)), strict=True
    ):
        assert_near(*pair)


def check_route(tokens, experts, top_k, dtype):
    """The last two rows are a tie of all, and a NaN."""
    logits = (3 * randn(tokens + 2, experts + 16)).to(dtype)[:, :experts]
    logits[-2], logits[-1, 1] = -1, torch.nan
    for normalised in (True, False):
        (weights, ids), (expected, best) = (
            ops.route(logits, top_k, normalised=normalised) for ops in (kernels, reference)
        )
        assert_near(weights[:-1], expected[:-1])
        assert torch.equal(logits.gather(1, ids)[:-1], logits.gather(1, best)[:-1])
        assert (ids.sort().values.diff() > 0).all()
        assert weights[-1].isnan().all()


def check_rotate(tokens, heads, dim, dtype):
    values, angles = randn(tokens, heads, dim, dtype=dtype), randn(tokens, dim // 2)
    for table, norm in ((angles, ()), (angles.repeat(1, 2), (randn(dim, dtype=dtype), 1e-2))):
        arguments = (values, table.cos().to(dtype), table.sin().to(dtype), *norm)
        assert_near(kernels.rotate(*arguments), reference.rotate(*arguments))
