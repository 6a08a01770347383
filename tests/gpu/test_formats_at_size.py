from functools import partial

import pytest
import torch

import kernel_cases
import packed_cases as cases
from moestack.kernels import tiles
from moestack.layers.backends.fused import fused
from moestack.layers.backends.vanilla import vanilla
from moestack.layers.workspace import Workspace
from moestack.quant import FORMATS

pytestmark = pytest.mark.gpu(min_sm=89)
seeded = kernel_cases.seeded
BF16 = torch.bfloat16
TUNED = {tile for problem, tile in tiles.table() if problem.itemsize < 1}


@pytest.mark.parametrize("name", cases.WEIGHTS.values())
@pytest.mark.parametrize("tokens", [1, 3, 900])
def test_matmuls_at_sizes_that_no_tile_divides(name, tokens):
    cases.check_matmuls(tokens, 4, cases.expert_weights(cases.EVERY_FORMAT[name], 9, 1056, 352, BF16), BF16)


@pytest.mark.parametrize("tile", sorted({tile for _, tile in tiles.PACKED} | TUNED), ids=str)
@pytest.mark.parametrize("name", ["W4A16_MXFP4", "W4A16_NVFP4", "W4A16"])
def test_every_tile_at_the_size_of_gpt_oss(name, tile):
    if tile in TUNED and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the table is for Hopper")
    cases.check_matmuls(333, 4, cases.expert_weights(FORMATS[name], 6, 2880, 2880, BF16), BF16, tile)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["W4A16_NVFP4", "INT4 with zero points"])
def test_other_dtypes(name, dtype):
    cases.check_matmuls(77, 2, cases.expert_weights(cases.EVERY_FORMAT[name], 4, 512, 256, dtype), dtype)


@pytest.mark.parametrize(("activation", "name"), cases.ACTIVATED)
def test_activations(activation, name):
    weights = cases.expert_weights(FORMATS.get(name), 9, 1056, 352, BF16, cases.ACTIVATIONS[activation])
    cases.check_matmuls(900, 4, weights, BF16)


@pytest.mark.parametrize("name", cases.ROUNDINGS.values())
@pytest.mark.parametrize("width", [2880, 14336])
def test_rounded_inputs_equal_the_reference_op_s(name, width):
    cases.check_rounding(cases.EVERY_FORMAT[name], 333, width, BF16)


@pytest.mark.parametrize(
    ("name", "limit"), [("W4A16_MXFP4", None), ("INT4 out of order", None), ("FP8 static", 0.02), ("NVFP4", 0.02)]
)
def test_a_layer_matches_the_oracle_repeats_exactly_and_never_waits_for_the_host(name, limit):
    weights = cases.expert_weights(cases.EVERY_FORMAT[name], 9, 1056, 352, BF16)
    arguments = (kernel_cases.randn(900, 1056, dtype=BF16), *kernel_cases.routes(900, 9, 4), weights)
    layer = partial(fused, workspace=Workspace(torch.device("cuda")))
    first = layer(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = [layer(*arguments) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first, result) for result in again)
    kernel_cases.assert_near(first, vanilla(*arguments), limit=limit)
