"""The experts' kernels in every weight format, against their reference ops, at any size."""

from dataclasses import replace

import torch

import kernel_cases as cases
from moestack import kernels, reference
from moestack.activation import Activation
from moestack.config import StackConfig
from moestack.kernels.experts import launch_matmul
from moestack.loading.sources import Source
from moestack.loading.stacking import stack_experts
from moestack.quant import FORMATS, fp8, inputs
from moestack.quant.format import UNQUANTISED
from moestack.quant.integer import Integer
from moestack.quant.numbers import INT8
from moestack.quant.nvfp4 import Nvfp4
from moestack.sharding import Shard
from moestack.weights import ExpertWeights
from tiny_models import DEVICE

# With those that only checkpoints have.
EVERY_FORMAT = FORMATS | {
    "FP8 static": fp8.Fp8(fp8.PER_TENSOR, inputs.FP8_STATIC),
    "FP8 weights only": fp8.Fp8(fp8.PER_CHANNEL),
    "FP8 in blocks of 64": fp8.in_blocks(64, 64),
    "NVFP4 static, divided": Nvfp4(inputs=inputs.NVFP4_STATIC, reciprocal=True),
    "INT4 with zero points": Integer((1, 128), symmetric=False),
    "INT4 out of order": Integer((1, 32), symmetric=False, reordered=True),
    "INT8 with zero points": Integer((1, 48), bits=8, symmetric=False),
    "INT8 with INT8 inputs": Integer((1, None), inputs.InputFormat(INT8), bits=8),
}
# One name for each path through the kernels.
ROUNDINGS = {each.inputs: name for name, each in EVERY_FORMAT.items() if each.inputs and each != fp8.FORMAT}
WEIGHTS = {
    (each.codes, each.block, each.divides, each.multiplies_in_fp8, getattr(each, "reordered", None)): name
    for name, each in EVERY_FORMAT.items()
}
ACTIVATIONS = {
    "clamp before": Activation("clamp_silu", limit=0.4),
    "clamp after": Activation("silu_clamp", limit=0.4),
    "no gate": Activation("relu2", gated=False),
    "custom": Activation("custom", function=lambda both: torch.sub(*both.tanh().chunk(2, -1))),
    "custom, no gate": Activation("custom", gated=False, function=torch.sin),
}
ACTIVATED = [
    *((activation, None) for activation in ACTIVATIONS),
    *((activation, name) for activation in ("no gate", "custom") for name in ("FP8_BLOCK_SCALES", "NVFP4")),
]


def expert_weights(weight_format, experts, size, intermediate_size, dtype, activation=cases.CLAMPED):
    def source(parts, rows, depth):
        def matrix(expert):
            # Unlike sizes everywhere, so that a scale from the wrong place shows.
            spread = (1 + torch.arange(rows, device=DEVICE)[:, None] % 3) / (
                1 + torch.arange(depth, device=DEVICE) // 16 % 3
            )
            drawn = (cases.randn(rows, depth) + 0.3) * spread * depth**-0.5 * (1 + expert % 3) / 4
            made = (weight_format or UNQUANTISED).quantize(drawn)._replace(bias=cases.randn(rows) / 4)
            return made if made.groups is None else made._replace(groups=made.groups[torch.randperm(depth)])

        rounds = weight_format and weight_format.inputs
        clipping = 3 / rounds.row_range if rounds and rounds.static else None
        return Source(weight_format, lambda expert, _: [matrix(expert + part) for part in range(parts)], clipping)

    config = StackConfig(dtype=str(dtype).removeprefix("torch."), transforms={"fuse_moe": {"enabled": True}})
    sources = source(activation.parts, intermediate_size, size), source(1, size, intermediate_size)
    shard = Shard(range(experts), range(intermediate_size))
    return ExpertWeights(*stack_experts(sources, shard, config, torch.device(DEVICE)), activation)


def check_matmuls(tokens, top_k, weights, dtype, tile=None):
    ids, _ = cases.routes(tokens, weights.experts, top_k)
    order, starts = reference.group_by_expert(ids, weights.experts) if tokens > 1 else (None, ids[0])
    _, size, intermediate_size = weights.down.shape
    steps = [
        (weights.gate_up, weights.activation, cases.randn(tokens, size, dtype=dtype), intermediate_size),
        (weights.down, None, cases.randn(ids.numel(), intermediate_size, dtype=dtype), size),
    ]
    routed = int(starts[-1])
    for projection, activation, values, outputs in steps:
        actual, expected = torch.full((2, ids.numel(), outputs), torch.nan, dtype=dtype, device=DEVICE)
        arguments = (*reference.quantize_inputs(values, projection), projection, activation, order, starts)
        launch_matmul(tile, *arguments, actual) if tile else kernels.expert_matmul(*arguments, actual)
        reference.expert_matmul(*arguments, expected)
        if activation and activation.function:  # which also runs on the rows that nothing reads
            actual, expected = actual[:routed], expected[:routed]
        assert torch.equal(actual.isnan(), expected.isnan())
        cases.assert_near(actual.nan_to_num(), expected.nan_to_num())


def check_rounding(weight_format, rows, width, dtype):
    projection = expert_weights(weight_format, 1, 32, 32, dtype).down
    values = cases.randn(rows, width, dtype=dtype) * 2 ** cases.randn(rows, 1).to(dtype)
    values[1:2], values[:, 32:64] = 0, 0
    if projection.input_scale is not None:
        projection = replace(projection, input_scale=projection.input_scale / 2)
    (actual, scales), (expected, expected_scales) = (
        ops.quantize_inputs(values, projection) for ops in (kernels, reference)
    )
    assert actual.dtype == expected.dtype
    torch.testing.assert_close((actual.float(), scales), (expected.float(), expected_scales), rtol=0, atol=0)
