import pytest
import torch

import kernel_cases
import packed_cases as cases
from moestack.kernels import nibbles
from moestack.kernels.tiles import Tile

seeded = kernel_cases.seeded


@pytest.mark.parametrize("name", cases.WEIGHTS.values())
def test_matmuls_at_sizes_that_no_tile_divides(name):
    weights = cases.expert_weights(cases.EVERY_FORMAT[name], 2, 160, 96, torch.float16)
    cases.check_matmuls(5, 1, weights, torch.float16, Tile(16, 128, 128, 4, 2, swap=True))


@pytest.mark.parametrize("name", ["W4A16_MXFP4", "INT4 with zero points"])
@pytest.mark.parametrize(("tokens", "depth"), [(1, nibbles.STEP), (45, nibbles.STEP), (1, 64)])
def test_four_bits_by_words_and_by_bytes(name, tokens, depth):
    weights = cases.expert_weights(cases.EVERY_FORMAT[name], 3, 256, 32, torch.float16)
    assert nibbles.takes(torch.float16, weights.down)
    cases.check_matmuls(tokens, 2, weights, torch.float16, Tile(32, 128, depth, 4, 2, swap=True, tail=16))


@pytest.mark.parametrize(("activation", "name"), cases.ACTIVATED)
def test_activations(activation, name):
    weights = cases.expert_weights(
        cases.EVERY_FORMAT.get(name), 2, 32, 80, torch.float16, cases.ACTIVATIONS[activation]
    )
    cases.check_matmuls(5, 1, weights, torch.float16)


@pytest.mark.parametrize("name", cases.ROUNDINGS.values())
def test_rounded_inputs_equal_the_reference_op_s(name):
    cases.check_rounding(cases.EVERY_FORMAT[name], 3, 160, torch.float16)
