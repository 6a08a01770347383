"""Loads a checkpoint with transformers alone, with every implementation named."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from moeval.engines.specs import TransformersConfig
from moeval.engines.trusted import fp8
from moeval.errors import BadInput, Unavailable, first_line
from moeval.models import Checkpoint


def experts_modules(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if name.rpartition(".")[2] == "experts"]


def resolve(config: TransformersConfig, checkpoint: Checkpoint) -> TransformersConfig:
    """`config` with nothing left to `auto`."""
    if config.device == "cuda" and not torch.cuda.is_available():
        raise Unavailable("device 'cuda' needs a CUDA GPU, and none is visible")
    device = "cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu"
    attention = config.attn_implementation
    if attention == "auto":
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(checkpoint.config), None)
        attention = "sdpa" if getattr(model_class, "_supports_sdpa", False) else "eager"
    return config.model_copy(update={"device": device, "attn_implementation": attention})


def load(checkpoint: Checkpoint, config: TransformersConfig) -> Any:
    checkpoint.weight_files()
    transformers.logging.disable_progress_bar()
    try:
        model, loading = _from_pretrained(checkpoint, getattr(torch, config.dtype))(
            dtype=getattr(torch, config.dtype),
            device_map=config.device,
            experts_implementation=config.experts_implementation,
            attn_implementation=config.attn_implementation,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except torch.OutOfMemoryError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise BadInput(f"cannot load {checkpoint.folder}: {first_line(error)}") from None
    if missing := sorted(loading["missing_keys"]):
        raise BadInput(f"the checkpoint in {checkpoint.folder} lacks {missing[0]}")
    if config.quant_algo:
        for experts in experts_modules(model):
            fp8.simulate(experts, round_weights=checkpoint.quant_algo is None)
    return model.eval()


def _from_pretrained(checkpoint: Checkpoint, dtype: torch.dtype) -> Callable[..., Any]:
    if checkpoint.quant_algo is None:
        return partial(transformers.AutoModelForCausalLM.from_pretrained, checkpoint.folder)
    # transformers infers the block size from the count of scales, which is wrong where 128 does not divide a width.
    config = copy.deepcopy(checkpoint.config)
    del config.quantization_config
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    state = fp8.scaled_back(checkpoint.weight_files(), dtype)
    return partial(model_class.from_pretrained, None, config=config, state_dict=state)
