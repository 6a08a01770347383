"""What a fault is, and the places in a built stack where one can be patched in."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from moestack.architectures import architecture_of
from moestack.config import StackConfig
from moestack.moe.layer import FusedMoE
from moestack.runtime.batch import Batch
from moestack.runtime.runner import Runner
from moeval.errors import BadInput


class Need(NamedTuple):
    text: str
    met: Callable[[StackConfig], Any]


GRAPHS = Need("CUDA graphs", lambda config: config.cuda_graph_config.enabled)
STREAMS = Need("multi_stream_moe", lambda config: config.transforms.multi_stream_moe.enabled)
FUSION = Need("elementwise_fusion", lambda config: config.transforms.elementwise_fusion.enabled)
FP8 = Need("FP8", lambda config: config.quant_algo)
REUSE = Need("block reuse", lambda config: config.kv_cache_config.enable_block_reuse)
RANKS = Need("tp_size above 1", lambda config: config.tp_size > 1)
EXPERT_PARALLELISM = Need("moe_ep_size above 1", lambda config: config.expert_groups > 1)
BATCHED_BACKEND = Need("a moe_backend other than vanilla", lambda config: config.moe_backend != "vanilla")
MOE_CHUNKS = Need(
    "moe_max_num_tokens below max_num_tokens",
    lambda config: (config.moe_max_num_tokens or 0) < (config.max_num_tokens or 0) * config.dp_size,
)


class Fault(NamedTuple):
    kind: str
    plant: Callable[[Any, Any], None]  # takes the runner, or the engine if `in_scheduler`, and the strength
    strength: float | None = None
    needs: tuple[Need, ...] = ()
    in_scheduler: bool = False

    @property
    def name(self) -> str:
        return self.plant.__name__


def around(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """From now on `owner.method(...)` is `wrapper(original, ...)`."""
    setattr(owner, method, partial(wrapper, getattr(owner, method)))


def moe_layers(runner: Runner) -> list[tuple[Any, FusedMoE]]:
    return [(layer, module) for layer in runner.layers for module in layer.modules() if isinstance(module, FusedMoE)]


def router_of(layer: Any) -> Any:
    return next(module for module in layer.modules() if type(module).__name__.endswith("Router"))


def shared_branches(runner: Runner) -> list[Any]:
    if (name := architecture_of(runner.model.config).shared_branch) is None:
        raise BadInput(f"this fault needs a shared expert, and {runner.model.config.model_type} has none")
    return [layer.get_submodule(name) for layer, _ in moe_layers(runner)]


def scale_branch(layer: Any, branch: Any, factor: Callable[[], Any]) -> None:
    """Scales `branch` where it joins the residual stream. In Gemma 4 that is after a norm, which would undo it."""

    def scaled(_: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        joined = inputs[1] if norm is not None and len(inputs) > 1 else 0  # a fused norm has added the other branch
        return (joined + (output.float() - joined) * factor()).to(output.dtype)

    norm = getattr(layer, f"post_feedforward_layernorm_{2 if isinstance(branch, FusedMoE) else 1}", None)
    (norm or branch).register_forward_hook(scaled)


def mark_rows(runner: Runner, choose: Callable[[Batch], Any]) -> Callable[[int], torch.Tensor]:
    """A mask over a step's rows that `choose` indexes anew before each step. It works inside CUDA graphs too."""
    marks = torch.zeros(runner.config.max_num_tokens or 0, 1, dtype=torch.bool, device=runner.context.device)

    def step(original: Callable[[Batch], Any], batch: Batch) -> Any:
        chosen = np.zeros(marks.shape, bool)
        chosen[: len(batch.tokens)][choose(batch)] = True
        marks.copy_(torch.from_numpy(chosen))
        return original(batch)

    around(runner, "step", torch.inference_mode()(step))
    return lambda rows: marks[:rows]


def replace_moe_output(runner: Runner, choose: Callable[[Batch], Any], value: float = 0.0) -> None:
    marked = mark_rows(runner, choose)
    for _, moe in moe_layers(runner):
        moe.register_forward_hook(lambda _, __, output: torch.where(marked(len(output)), value, output))


def graph_size(runner: Runner, batch: Batch) -> int | None:
    """The captured size that will run `batch`, if it is a decode step."""
    rows = len(batch.tokens)
    sizes = runner.graphs.decode if runner.graphs and batch.decodes == rows else ()
    return min((size for size in sizes if size >= rows), default=None)
