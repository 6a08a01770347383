"""Builds the model. transformers loads all that it can; experts that it cannot lay out are streamed in."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from moestack import memory
from moestack.architecture import ExpertLayout
from moestack.config import StackConfig
from moestack.errors import CannotRun, Failed, InvalidConfig
from moestack.layers import attention
from moestack.layers.context import Context
from moestack.layers.moe import FusedMoE, bind
from moestack.loading.checkpoint import Matrix, Tensors
from moestack.loading.stacking import stack_experts
from moestack.matmul import Linear
from moestack.models import architecture_of
from moestack.quant import format_of
from moestack.sharding import shard_of
from moestack.weights import ExpertWeights, Projection

_RANDOM_DEVIATION = 0.02


def load_model(folder: Path | None, text_config: Any, config: StackConfig, context: Context) -> Any:
    text_config, dtype = copy.deepcopy(text_config), getattr(torch, config.dtype)
    vars(text_config).pop("quantization_config", None)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(text_config)]
    with torch.device("meta"):
        outline = model_class(copy.deepcopy(text_config))
    if not (slots := _experts_by_layer(outline)):
        raise InvalidConfig("the model has no routed experts")
    count = len(outline.get_submodule(next(iter(slots.values()))).down_proj)
    architecture, weight_format = architecture_of(text_config), format_of(config)
    size, intermediate_size = text_config.hidden_size, architecture.intermediate_size
    shard = shard_of(config, weight_format, context.group.rank if context.group else 0, count, intermediate_size)
    stored = weight_format.dtype if weight_format else dtype
    routed = 3 * size * len(slots) * len(shard.experts) * len(shard.columns) * stored.itemsize
    _refuse_too_large(outline, routed, dtype, context.device)

    layout, stacked = architecture.expert_layout, bool(config.transforms.fuse_moe.enabled)
    common = {"dtype": dtype, "attn_implementation": attention.IMPLEMENTATION, "experts_implementation": "eager"}
    read: Callable[[int, int], list[Matrix]]
    if folder is None:
        as_loaded = False
        with torch.random.fork_rng([context.device] if config.device == "cuda" else []), context.device:
            torch.manual_seed(0)
            model = _without_experts(model_class)._from_config(text_config, **common)
        read = partial(
            _random_expert, size=size, intermediate_size=intermediate_size, biased=layout.biased, device=context.device
        )
    else:
        as_loaded = stacked and config.tp_size == 1 and not config.quant_algo and layout == ExpertLayout()
        tensors = Tensors(folder, text_config, outline._keys_to_ignore_on_load_unexpected or ())
        read = partial(tensors.expert, count=count, size=size, intermediate_size=intermediate_size, layout=layout)
        # Every rank checks every expert, and names the one that is missing.
        ready_fp8 = [m.scale is not None for layer in slots for expert in range(count) for m in read(layer, expert)]
        if any(ready_fp8) and not config.quant_algo:
            raise InvalidConfig(f"the experts in {folder} are FP8; set quant_algo to FP8_BLOCK_SCALES")
        loader = model_class if as_loaded else _without_experts(model_class)
        model = _from_state(loader, text_config, tensors, dtype, context.device, as_loaded, common)

    activation = architecture.activation()
    for layer, name in slots.items():
        original = model.get_submodule(name)
        if as_loaded:
            projections = Projection(original.gate_up_proj.data), Projection(original.down_proj.data)
        else:
            projections = stack_experts(partial(read, layer), shard, config, context.device)
        original._parameters.clear()
        backend = bind(config.moe_backend, context, original)
        model.set_submodule(
            name, FusedMoE(ExpertWeights(*projections, activation), shard.experts.start, backend, context)
        )
    for module in model.modules():
        if type(module) is torch.nn.Linear and context.device.type == "cpu":
            module.__class__ = Linear
    return model.eval()


def _experts_by_layer(model: Any) -> dict[int, str]:
    return {int(name.split(".")[2]): name for name, _ in model.named_modules() if name.endswith(".experts")}


def _without_experts(model_class: Any) -> Any:
    def build(self: Any, config: Any) -> None:
        device = torch.get_default_device()
        with torch.device("meta"):
            model_class.__init__(self, config)
        for name in _experts_by_layer(self).values():
            self.get_submodule(name)._parameters.clear()
            self.get_submodule(name)._is_hf_initialized = True
        if device.type != "meta":
            self.to_empty(device=device).init_weights()

    # transformers finds a model's renamings and abilities by its class's name and module.
    return type(model_class.__name__, (model_class,), {"__init__": build, "__module__": model_class.__module__})


def _from_state(
    loader: Any, config: Any, tensors: Tensors, dtype: torch.dtype, device: torch.device, experts: bool, common: Any
) -> Any:
    transformers.logging.disable_progress_bar()
    model, report = loader.from_pretrained(
        None,
        config=config,
        state_dict=tensors.state(dtype, with_experts=experts),
        device_map={"": device},
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # reported below, by name
        **common,
    )
    if missing := sorted(report["missing_keys"]):
        raise InvalidConfig(f"the checkpoint in {tensors.folder} lacks {missing[0]}")
    if misshapen := sorted(report["mismatched_keys"]):
        name, found, expected = misshapen[0]
        raise InvalidConfig(f"{tensors.folder}: {name} is {tuple(found)}, and config.json says {tuple(expected)}")
    tensors.refuse_unused(report["unexpected_keys"])
    return model


def _random_expert(
    layer: int, expert: int, size: int, intermediate_size: int, biased: bool, device: torch.device
) -> list[Matrix]:
    generator = torch.Generator(device).manual_seed(layer << 16 | expert)
    gate, up, down = torch.empty(3, intermediate_size, size, device=device).normal_(
        0, _RANDOM_DEVIATION, generator=generator
    )
    return [
        Matrix(weight, bias=weight[:, 0] if biased else None)
        for weight in (gate, up, down.view(size, intermediate_size))
    ]


def _refuse_too_large(outline: Any, routed_bytes: int, dtype: torch.dtype, device: torch.device) -> None:
    rest = sum(weight.numel() for name, weight in outline.named_parameters() if ".experts." not in name)
    needed, total = routed_bytes + rest * dtype.itemsize, memory.total_memory(device)
    need, remedy = f"the weights need {memory.gib(needed)}", "set quant_algo to FP8_BLOCK_SCALES, or raise tp_size"
    if needed > total:
        raise CannotRun(f"{need}, and {device} has {memory.gib(total)}; {remedy}")
    if needed > (free := memory.free_memory(device) + memory.held_for_reuse(device)):
        raise Failed(
            f"{need}, and {memory.gib(free)} is free on {device}; something else holds the rest of its "
            f"{memory.gib(total)}. Free it, or {remedy}"
        )
