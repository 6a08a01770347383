"""The whole experts layer against its peers and the card's floor: `python benchmarks/moe_layer.py OUT.json`."""

import importlib.util
import json
import os
import statistics
from collections.abc import Callable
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

TOKENS = (1, 16, 256, 2048, 8192)
Layer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def peers(shape: Shape, weights: ExpertWeights) -> dict[str, tuple[Layer, bool]]:
    """Each installed peer, and whether a graph can capture it."""
    gate_up, down = weights.gate_up.stacked, weights.down.stacked
    sizes = {
        "num_local_experts": shape.experts,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate_size,
    }
    with torch.device("meta"):
        stock = MixtralExperts(MixtralConfig(**sizes, experts_implementation="grouped_mm"))
    stock.load_state_dict({"gate_up_proj": gate_up, "down_proj": down}, assign=True)
    found: dict[str, tuple[Layer, bool]] = {"grouped_mm": (stock, True)}
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction as Liger

        name = "Liger (untuned)" if os.environ.get("LIGER_FUSED_MOE_AUTOTUNE") == "0" else "Liger"
        found[name] = (lambda x, ids, topk_weights: Liger.apply(x, gate_up, down, ids.int(), topk_weights), False)
    if importlib.util.find_spec("vllm"):
        from vllm.model_executor.layers.fused_moe import fused_experts

        found["vLLM"] = (
            lambda x, ids, topk_weights: fused_experts(x, gate_up, down, topk_weights.float(), ids.int()),
            True,
        )
    return found


def floor(shape: Shape, ids: torch.Tensor, limits: card.Limits) -> float:
    expert = 3 * shape.hidden * shape.intermediate_size
    return limits.floor(2 * ids.numel() * expert, 2 * (len(ids.unique()) * expert + 2 * len(ids) * shape.hidden))


@torch.no_grad()
def measure(name: str, shape: Shape, limits: card.Limits) -> list[dict[str, Any]]:
    bf16, fp8 = (random_weights(shape, fp8=quantised) for quantised in (False, True))
    workspace, rows = Workspace(torch.device("cuda")), []
    ours = {
        kind: (partial(fused, weights=w, workspace=workspace), True) for kind, w in (("ours", bf16), ("ours, FP8", fp8))
    }
    for tokens in reversed(TOKENS):  # Liger tunes once a shape, and at small sizes its tiles hardly matter
        inputs = random_tokens(shape, tokens)
        expected, times = vanilla(*inputs, bf16).float(), {"floor": floor(shape, inputs[1], limits)}
        for kind, (layer, capturable) in (ours | peers(shape, bf16)).items():
            if not (layer(*inputs) - expected).norm() < (0.08 if "FP8" in kind else 0.015) * expected.norm():
                raise AssertionError(f"{kind} gives a wrong result on {name} at {tokens} tokens")
            times[kind] = card.seconds(partial(layer, *inputs), graph=capturable)
        rows.append(
            {"shape": name, "tokens": tokens, "ms": {kind: round(1000 * time, 4) for kind, time in times.items()}}
        )
        print(rows[-1], flush=True)
    return rows[::-1]


def main(out: Path) -> None:
    limits, rows = card.measure_limits(), []
    for name, shape in SHAPES.items():  # saved as it goes, since Liger's tuning can outlast a job's time limit
        rows += measure(name, shape, limits)
        out.write_text(json.dumps({"card": str(limits), "rows": rows}, indent=1))
    large = [row["ms"] for row in rows if row["shape"] != "Granite" and row["tokens"] >= 16]
    print(f"{limits}; over the floor: {statistics.geometric_mean(ms['ours'] / ms['floor'] for ms in large):.2f}×")


if __name__ == "__main__":
    typer.run(main)
