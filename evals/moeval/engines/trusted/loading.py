"""Loads a checkpoint with transformers alone, with every implementation named."""

from typing import Any

import torch
import transformers

from moeval.engines.specs import TransformersConfig
from moeval.engines.trusted import fp8
from moeval.errors import BadInput, Unavailable, first_line
from moeval.models import Checkpoint


def experts_modules(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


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
    dequantize = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    try:
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=getattr(torch, config.dtype),
            device_map=config.device,
            experts_implementation=config.experts_implementation,
            attn_implementation=config.attn_implementation,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **(dequantize if checkpoint.quant_algo else {}),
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
