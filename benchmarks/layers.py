"""Experts layers of real models' shapes, with random weights and routes."""

from typing import NamedTuple

import torch

from moestack.activation import Activation
from moestack.quant.fp8 import quantize
from moestack.weights import ExpertWeights, Projection


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate_size: int


SHAPES = {
    "Granite": Shape(32, 8, 1024, 512),
    "Qwen3-30B": Shape(128, 8, 2048, 768),
    "Gemma 4": Shape(128, 8, 2816, 704),
    "Mixtral": Shape(8, 2, 4096, 14336),
}


def random_weights(shape: Shape, *, fp8: bool) -> ExpertWeights:
    """The same weights in either precision. All shapes use SiLU, which every peer has."""
    generator = torch.Generator("cuda").manual_seed(0)

    def projection(parts: int, rows: int, depth: int) -> Projection:
        weight = torch.empty(shape.experts * parts, rows, depth, dtype=torch.bfloat16, device="cuda")
        weight.normal_(0, depth**-0.5, generator=generator)
        if not fp8:
            return Projection(weight.view(shape.experts, -1, depth))
        values, scales = map(torch.stack, zip(*map(quantize, weight), strict=True))
        return Projection(values.view(shape.experts, -1, depth), scale=scales.unflatten(0, (-1, parts)))

    gate_up, down = (
        projection(2, shape.intermediate_size, shape.hidden),
        projection(1, shape.hidden, shape.intermediate_size),
    )
    return ExpertWeights(gate_up, down, Activation("silu"))


def random_tokens(shape: Shape, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Hidden states, expert ids and top-k weights."""
    torch.manual_seed(tokens)
    scores, ids = torch.randn(tokens, shape.experts, device="cuda").topk(shape.top_k)
    return torch.randn(tokens, shape.hidden, dtype=torch.bfloat16, device="cuda"), ids, scores.softmax(-1).bfloat16()
