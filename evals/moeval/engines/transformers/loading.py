"""Loads a checkpoint with transformers alone, with every implementation named."""

import copy
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
import transformers

from moeval.engines.checkpoint import Checkpoint
from moeval.engines.transformers import fp8
from moeval.engines.transformers.config import TransformersConfig
from moeval.engines.transformers.inventory import Inventory
from moeval.engines.transformers.tensors import Tensors
from moeval.util.errors import BadInput, Unavailable, first_line

_WEIGHTS_SHARE = 0.85  # of the device's memory


def experts_modules(model: Any) -> list[Any]:
    """Those on transformers' common interface for experts."""
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]


def resolve(config: TransformersConfig, checkpoint: Checkpoint) -> TransformersConfig:
    """`config` with nothing left to `auto`."""
    if config.device == "cuda" and not torch.cuda.is_available():
        raise Unavailable("device 'cuda' needs a CUDA GPU, and none is visible")
    device = "cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu"
    attention = config.attn_implementation
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(checkpoint.config), None)
    experts = config.experts_implementation
    if model_class and not model_class._can_set_experts_implementation():
        if config.quant_algo:
            raise BadInput(f"{config.quant_algo} is simulated for routed experts, which {model_class.__name__} lacks")
        experts = "eager"
    if attention == "auto":
        attention = "sdpa" if getattr(model_class, "_supports_sdpa", False) else "eager"
    return config.model_copy(
        update={"device": device, "attn_implementation": attention, "experts_implementation": experts}
    )


def free_memory(config: TransformersConfig) -> int:
    if config.device != "cuda":
        return psutil.virtual_memory().available
    gc.collect()  # an engine that has just closed may still hold its weights
    torch.cuda.empty_cache()
    # One small tensor can pin a whole model's block, which torch then hands out again.
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def total_memory(config: TransformersConfig) -> int:
    return torch.cuda.mem_get_info()[1] if config.device == "cuda" else psutil.virtual_memory().total


def fits(checkpoint: Checkpoint, config: TransformersConfig) -> bool:
    """Whether the whole model can be on the device, with room for a batch, whatever else is on it now."""
    needed = Tensors(checkpoint).values * getattr(torch, config.dtype).itemsize
    return needed < _WEIGHTS_SHARE * total_memory(resolve(config, checkpoint))


def load(checkpoint: Checkpoint, config: TransformersConfig) -> Any:
    tensors = Inventory(checkpoint, config).tensors
    transformers.logging.disable_progress_bar()
    try:
        model = _from_pretrained(checkpoint, tensors, getattr(torch, config.dtype))(
            dtype=getattr(torch, config.dtype),
            device_map=config.device,
            experts_implementation=config.experts_implementation,
            attn_implementation=config.attn_implementation,
            use_safetensors=True,
            trust_remote_code=False,
        )
    except torch.OutOfMemoryError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise BadInput(f"cannot load {checkpoint.folder}: {first_line(error)}") from None
    if config.quant_algo:
        for experts in experts_modules(model):
            fp8.simulate(experts, round_weights=checkpoint.quant_algo is None)
    return model.eval()


def _from_pretrained(checkpoint: Checkpoint, tensors: Tensors, dtype: torch.dtype) -> Callable[..., Any]:
    if checkpoint.quant_algo is None:
        return partial(transformers.AutoModelForCausalLM.from_pretrained, checkpoint.folder)
    # transformers infers the block size from the count of scales, which is wrong where 128 does not divide a width.
    config = copy.deepcopy(checkpoint.config)
    for level in (config, config.get_text_config()):
        vars(level).pop("quantization_config", None)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    unread = tensors.unread(dict.fromkeys(tensors.names, ...), torch.device("cpu"))
    state = {name: tensor[...].to(dtype) if name in tensors.in_fp8 else tensor[...] for name, tensor in unread.items()}
    return partial(model_class.from_pretrained, None, config=config, state_dict=state)
