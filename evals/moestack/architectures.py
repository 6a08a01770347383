"""The architectures that the stack has been checked on, and where they differ. Any other is refused."""

from dataclasses import dataclass
from typing import Any, Literal

from moestack.errors import Refused
from moestack.moe.weights import Activation


@dataclass(frozen=True)
class Architecture:
    windows: Literal["none", "all", "by_layer"] = "none"
    width_key: str = "intermediate_size"
    block: str = "mlp"  # the decoder layer's attribute that holds the MoE block
    shared_branch: str | None = None  # the module that runs beside the routed experts, from the decoder layer
    standard_attention: bool = True  # q, k and v projections, then a rotation of each head's halves


ARCHITECTURES = {
    "deepseek_v3": Architecture(
        width_key="moe_intermediate_size", shared_branch="mlp.shared_experts", standard_attention=False
    ),
    "gemma4_text": Architecture("by_layer", "moe_intermediate_size", shared_branch="mlp"),
    "gpt_oss": Architecture("by_layer"),
    "granitemoe": Architecture(block="block_sparse_moe"),
    "mixtral": Architecture("all"),
    "olmoe": Architecture(),
    "qwen2_moe": Architecture("by_layer", "moe_intermediate_size", shared_branch="mlp.shared_expert"),
    "qwen3_moe": Architecture("all", "moe_intermediate_size"),
}
_ACTIVATIONS = {
    "silu": Activation("silu"),
    "swish": Activation("silu"),
    "gelu": Activation("gelu"),
    "gelu_new": Activation("gelu_tanh"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
}


def architecture_of(config: Any) -> Architecture:
    """`config` is transformers' text configuration."""
    kind = config.model_type
    if kind not in ARCHITECTURES:
        raise Refused(f"the stack does not run architecture {kind!r}; it runs {', '.join(ARCHITECTURES)}")
    if kind == "gemma4_text":
        if not config.enable_moe_block:
            raise Refused("this Gemma 4 is dense, and the stack runs only models with routed experts")
        for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
            if getattr(config, key):
                raise Refused(f"the stack does not run Gemma 4 with {key}")
        if config.use_bidirectional_attention == "all":
            raise Refused("the stack does not run Gemma 4 with bidirectional attention")
    rope = config.rope_parameters
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        # These change with the longest sequence in a batch, so one request would alter another's answer.
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            raise Refused(f"the stack does not run rope_type {parameters['rope_type']!r}")
    activation_of(config)
    return ARCHITECTURES[kind]


def activation_of(config: Any) -> Activation:
    if config.model_type == "gpt_oss":
        return Activation("clamped", getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))
    name = config.hidden_activation if config.model_type == "gemma4_text" else config.hidden_act
    if name not in _ACTIVATIONS:
        raise Refused(f"the stack does not run activation {name!r}; it runs {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def window_of(config: Any, layer: int) -> int | None:
    windows = ARCHITECTURES[config.model_type].windows
    sliding = windows == "all" or (windows == "by_layer" and config.layer_types[layer] == "sliding_attention")
    return config.sliding_window if sliding else None
