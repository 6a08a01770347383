"""The whole experts layer against its peers and the card's floor.

pip download --no-deps vllm==0.36.0
python benchmarks/moe_layer.py OUT.json --vllm vllm-0.36.0-*.whl
"""

import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import card
from layers import SHAPES, Shape, random_tokens, random_weights
from moestack.layers.backends.fused import fused
from moestack.layers.backends.vanilla import vanilla
from moestack.layers.workspace import Workspace
from moestack.weights import ExpertWeights
from vllm_peer import Vllm

TOKENS = (1, 16, 256, 2048, 8192)
BLOCKS = "FP8_BLOCK_SCALES"
FORMATS = dict.fromkeys(SHAPES, (None, BLOCKS)) | {
    "Qwen3-30B": (None, BLOCKS, "FP8", "W8A16", "W4A16", "W4A16_MXFP4", "W4A16_NVFP4", "NVFP4"),
    "gpt-oss-120b": (None, "W4A16_MXFP4"),
}


def transformers_layer(shape: Shape, weights: ExpertWeights) -> Callable[..., torch.Tensor]:
    sizes = {"hidden_size": shape.hidden, "intermediate_size": shape.intermediate_size}
    with torch.device("meta"):
        config = MixtralConfig(num_local_experts=shape.experts, **sizes, experts_implementation="grouped_mm")
        layer = MixtralExperts(config)
    layer.load_state_dict({"gate_up_proj": weights.gate_up.stacked, "down_proj": weights.down.stacked}, assign=True)
    return layer


def fp8_flops() -> float:
    left, right = torch.randn(2, 8192, 8192, device="cuda").to(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")
    product = partial(torch._scaled_mm, left, right.T, one, one, out_dtype=torch.bfloat16)
    return 2 * 8192**3 / card.seconds(product, graph=False)


def floor(shape: Shape, weights: ExpertWeights, ids: torch.Tensor, limits: card.Limits) -> float:
    """Each expert in use is read once, as it is stored, and so is each token."""
    tensors = (t for part in (weights.gate_up, weights.down) for t in (part.stacked, part.scale, part.zero))
    stored = sum(tensor.nbytes for tensor in tensors if tensor is not None) * len(ids.unique()) / shape.experts
    return limits.floor(6 * ids.numel() * shape.hidden * shape.intermediate_size, stored + 4 * len(ids) * shape.hidden)


@torch.no_grad()
def measure(name: str, quant_algo: str | None, limits: card.Limits, vllm: Vllm | None) -> Iterator[dict[str, Any]]:
    shape, workspace = SHAPES[name], Workspace(torch.device("cuda"))
    weights = random_weights(shape, quant_algo)
    for tokens, routing in itertools.product(TOKENS, ("even", "skewed")):
        if routing == "skewed" and tokens == 1:
            continue
        hidden, ids, topk_weights = inputs = random_tokens(shape, tokens, skewed=routing == "skewed")
        layers = {"ours": partial(fused, *inputs, weights, workspace)}
        # vLLM scales the gate and up as one matrix, so its blocks must divide each.
        if vllm and (quant_algo is None or (quant_algo == BLOCKS and shape.intermediate_size % 128 == 0)):
            layers[vllm.name] = partial(vllm.layer(weights, topk_weights, ids), hidden)
        if quant_algo is None:
            layers["grouped_mm"] = partial(transformers_layer(shape, weights), *inputs)
        expected, times = vanilla(*inputs, weights).float(), {"floor": floor(shape, weights, ids, limits)}
        wrong = {}
        rounds = weights.down.format is not None and weights.down.format.inputs is not None
        for kind, layer in layers.items():
            if (error := float((layer() - expected).norm() / expected.norm())) < (0.08 if rounds else 0.015):
                times[kind] = card.seconds(layer)
            else:
                wrong[kind] = round(error, 3)
        milliseconds = {kind: round(1000 * time, 4) for kind, time in times.items()}
        row = {"shape": name, "format": quant_algo or "bf16", "tokens": tokens, "routing": routing, "ms": milliseconds}
        yield row | ({"wrong, so not timed": wrong} if wrong else {})


def main(out: Path, vllm: Path | None = None, shapes: str = ",".join(SHAPES)) -> None:
    limits, peer, rows = card.measure_limits(), Vllm(vllm) if vllm else None, []
    in_fp8 = limits._replace(flops=fp8_flops())
    for name in shapes.split(","):
        for quant_algo in FORMATS[name]:
            for row in measure(name, quant_algo, in_fp8 if quant_algo in (BLOCKS, "FP8") else limits, peer):
                rows.append(json.dumps(row))
                print(rows[-1], flush=True)
            about = json.dumps(f"{limits}, {in_fp8.flops / 1e12:.0f} TFLOP/s in FP8")
            out.write_text(f'{{"card": {about}, "rows": [\n' + ",\n".join(rows) + "\n]}\n")


if __name__ == "__main__":
    typer.run(main)
