from functools import partial

import pytest
import torch

import kernel_cases as cases
from moestack.activation import Activation
from moestack.kernels import tiles
from moestack.kernels.experts import KNOWN_GLUON
from moestack.layers.backends.fused import fused
from moestack.layers.backends.grouped import grouped
from moestack.layers.backends.vanilla import vanilla
from moestack.layers.workspace import Workspace

pytestmark = pytest.mark.gpu(min_sm=89)
seeded = cases.seeded
BF16 = torch.bfloat16
TUNED = {(problem.itemsize == 1, tile) for problem, tile in tiles.table() if problem.itemsize >= 1}


def triton_backend():
    return partial(fused, workspace=Workspace(torch.device("cuda")))


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 128, 8), (333, 32, 8), (1024, 128, 8), (8191, 256, 8), (40001, 512, 10)]
)
def test_grouping(tokens, experts, top_k):
    cases.check_grouping(tokens, experts, top_k)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("tokens", [1, 77, 2501])
@pytest.mark.parametrize(
    ("shape", "activation"),
    [((16, 2816, 704), Activation("gelu_tanh")), ((9, 1040, 176), cases.CLAMPED)],
    ids=["gemma", "ragged"],
)
def test_matmuls(shape, activation, tokens, fp8):
    weights = cases.expert_weights(*shape, BF16, activation=activation, bias=activation is cases.CLAMPED, fp8=fp8)
    cases.check_matmuls(tokens, 4, weights, BF16)


@pytest.mark.parametrize(("fp8", "tile"), sorted(TUNED), ids=str)
def test_every_tuned_tile(fp8, tile):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the table is for Hopper")
    for tokens in (1, 333):
        cases.check_matmuls(tokens, 4, cases.expert_weights(9, 1040, 176, BF16, bias=True, fp8=fp8), BF16, tile)


@pytest.mark.gpu(min_sm=90)
@pytest.mark.skipif(not KNOWN_GLUON, reason="this release of Triton takes the other kernels")
@pytest.mark.parametrize(("fp8", "dtype"), [(False, BF16), (False, torch.float16), (True, BF16)])
@pytest.mark.parametrize("activation", [cases.CLAMPED, Activation("relu2", gated=False)], ids=["gated", "no gate"])
def test_the_persistent_kernel_with_fewer_and_more_tiles_than_multiprocessors(activation, fp8, dtype):
    weights = cases.expert_weights(9, 1040, 176, dtype, activation=activation, bias=True, fp8=fp8)
    for tokens in (2, 333, 20001):
        cases.check_matmuls(tokens, 4, weights, dtype, tiles.Tile(64, 128, 128, 4, 3, swap=False, persistent=True))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("rows", [1, 20, 500])
def test_the_tiles_for_other_cards(rows, fp8):
    tile = tiles.default_tile(tiles.Problem(1 if fp8 else 2, True, rows, 1408, 2816))
    cases.check_matmuls(77, 4, cases.expert_weights(16, 2816, 704, BF16, fp8=fp8), BF16, tile)


@pytest.mark.parametrize(("tokens", "top_k", "size"), [(1, 8, 2816), (4099, 8, 2816)])
def test_combine(tokens, top_k, size):
    cases.check_combine(tokens, top_k, size, BF16)


@pytest.mark.parametrize(("rows", "width"), [(1, 2816), (4099, 704)])
def test_quantize(rows, width):
    cases.check_quantize(rows, width, BF16)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((32, 4, 128, 128), {}),
        ((16, 8, 256, 256), {"window": 1024}),
        ((16, 2, 512, 512), {}),
        ((64, 8, 64, 64), {"window": 128, "sinks": True}),
        ((16, 16, 192, 128), {"page": 64}),
        ((28, 4, 128, 128), {}),
    ],
    ids=["qwen3", "gemma sliding", "gemma global", "gpt_oss", "deepseek", "group of 7"],
)
def test_attention(shape, options):
    decodes = [(2047, 1), (0, 1), (-1, 1), (1023, 1), (1024, 1)]
    cases.check_attention([*decodes, (0, 1301), (512, 1), (1111, 333), *[(48, 5)] * 300], *shape, BF16, **options)


@pytest.mark.parametrize(("rows", "width"), [(1, 2816), (4099, 2816), (4099, 256)])
def test_norms(rows, width):
    cases.check_norms(rows, width, BF16)


@pytest.mark.parametrize(("tokens", "heads", "dim"), [(1, 32, 128), (4099, 16, 512)])
def test_rotate(tokens, heads, dim):
    cases.check_rotate(tokens, heads, dim, BF16)


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 128, 8), (4099, 60, 4), (4099, 512, 10)])
def test_route(tokens, experts, top_k):
    cases.check_route(tokens, experts, top_k, BF16)


@pytest.mark.parametrize(
    ("backend", "fp8"), [(triton_backend, False), (triton_backend, True), (lambda: grouped, False)]
)
def test_a_layer_matches_the_oracle_repeats_exactly_and_never_waits_for_the_host(backend, fp8):
    weights = cases.expert_weights(16, 2816, 704, BF16, activation=Activation("gelu_tanh"), fp8=fp8)
    arguments, layer = (cases.randn(2501, 2816, dtype=BF16), *cases.routes(2501, 16, 4), weights), backend()
    first = layer(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = [layer(*arguments) for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first, result) for result in again)
    cases.assert_near(first, vanilla(*arguments), limit=0.02 if fp8 else None)


@pytest.mark.gpu(memory_gb=40)
@pytest.mark.parametrize("fp8", [False, True])
def test_offsets_are_right_past_two_to_the_31_elements(fp8):
    tokens, size = 2**20 + 300, 2048  # the input, the pairs' outputs and the result all pass 2^31
    weights = cases.expert_weights(4, size, 128, BF16, fp8=fp8)
    hidden, (ids, topk_weights) = torch.randn(tokens, size, dtype=BF16, device="cuda"), cases.routes(tokens, 4, 1)
    last = triton_backend()(hidden, ids, topk_weights, weights)[-600:].clone()
    torch.cuda.empty_cache()
    cases.assert_near(
        last, vanilla(hidden[-600:], ids[-600:], topk_weights[-600:], weights), limit=0.02 if fp8 else None
    )
