import inspect

import pytest
import torch

import kernel_cases as cases
from moestack import kernels, reference
from moestack.activation import Activation
from moestack.kernels import tiles
from moestack.kernels.tiles import Tile

seeded = cases.seeded


def test_every_kernel_has_a_reference_op_of_the_same_signature():
    assert kernels.__all__ == reference.__all__
    for name in kernels.__all__:
        assert inspect.signature(getattr(kernels, name)) == inspect.signature(getattr(reference, name))


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 4, 2), (37, 7, 3), (150, 5, 3), (1100, 3, 2)])
def test_grouping(tokens, experts, top_k):
    cases.check_grouping(tokens, experts, top_k)


def test_grouping_in_chunks(monkeypatch):
    monkeypatch.setattr("moestack.kernels.grouping._FEW", 0)
    monkeypatch.setattr("moestack.kernels.grouping._CHUNK", 32)
    cases.check_grouping(37, 7, 3)


@pytest.mark.parametrize(
    ("tokens", "activation", "dtype"),
    [
        (1, Activation("silu"), torch.float32),
        (23, Activation("gelu"), torch.float32),
        (23, Activation("gelu_tanh"), torch.float16),
        (150, cases.CLAMPED, torch.float32),
    ],
)
def test_matmuls(tokens, activation, dtype):
    weights = cases.expert_weights(4, 72, 40, dtype, activation=activation, bias=activation.kind == "clamped")
    cases.check_matmuls(tokens, 2, weights, dtype)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_matmuls_at_widths_that_the_block_does_not_divide(swap, fp8):
    weights = cases.expert_weights(3, 144, 160, torch.float16, fp8=fp8)
    cases.check_matmuls(21, 2, weights, torch.float16, Tile(16, 128 if swap else 256, 128, 4, 2, swap))


@pytest.mark.parametrize("tokens", [1, 21])
def test_tma_copies_that_read_into_the_next_expert_change_nothing(tokens):
    weights = cases.expert_weights(3, 144, 160, torch.float16, fp8=True, bias=True)
    cases.check_matmuls(tokens, 2, weights, torch.float16, Tile(64, 128, 128, 4, 3, swap=False, tma=True))


@pytest.mark.parametrize("tma", [False, True])
def test_an_expert_s_last_rows_take_a_shorter_tile_or_a_whole_one(tma):
    weights = cases.expert_weights(4, 72, 40, torch.float16, bias=True)
    cases.check_matmuls(86, 2, weights, torch.float16, Tile(32, 64, 32, 4, 3, swap=False, tma=tma, tail=16))


def test_a_depth_that_tma_copies_cannot_take_gets_another_tile():
    problem, tile = next(entry for entry in tiles.table() if entry[1].tma)
    assert tiles.tuned_tile(problem) == tile
    assert not tiles.tuned_tile(problem._replace(depth=problem.depth + 4)).tma


@pytest.mark.parametrize(("tokens", "top_k", "size"), [(1, 1, 8), (9, 3, 1100)])
def test_combine(tokens, top_k, size):
    cases.check_combine(tokens, top_k, size, torch.float32)


@pytest.mark.parametrize(("rows", "width"), [(1, 128), (19, 160)])
def test_quantize(rows, width):
    cases.check_quantize(rows, width, torch.float32)


@pytest.mark.parametrize(
    ("sequences", "shape", "options"),
    [
        ([(0, 1)], (2, 1, 16, 16), {}),
        ([(70, 1), (3, 1), (-1, 1)], (4, 2, 16, 16), {"window": 20}),
        ([(17, 1), (0, 45), (32, 1), (60, 23)], (6, 2, 24, 16), {}),
        ([(0, 150), (127, 3), (128, 2)], (2, 1, 16, 16), {"window": 140}),
        ([(5, 1), (0, 70), (30, 9)], (2, 2, 16, 16), {"window": 7, "sinks": True, "page": 32}),
        ([(20, 1), (-1, 1), (14, 9)], (4, 2, 24, 16), {"sinks": True, "fp8": True}),
        ([(28, 1), (41, 1), (10, 45)], (4, 2, 16, 16), {"window": 14, "chunked": True}),
        ([(20, 1), (0, 19)], (2, 1, 16, 16), {"soft_cap": 1.5, "sinks": True}),
    ],
)
def test_attention(sequences, shape, options):
    cases.check_attention(sequences, *shape, torch.float32, **options)


@pytest.mark.parametrize(("rows", "width"), [(1, 48), (37, 48), (3, 1100)])
def test_norms(rows, width):
    cases.check_norms(rows, width, torch.float32)


@pytest.mark.parametrize(("tokens", "heads", "dim"), [(1, 1, 16), (5, 6, 24), (2, 6, 512)])
def test_rotate(tokens, heads, dim):
    cases.check_rotate(tokens, heads, dim, torch.float32)


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 4, 4), (9, 60, 3)])
def test_route(tokens, experts, top_k):
    cases.check_route(tokens, experts, top_k, torch.float32)
