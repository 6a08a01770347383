"""What the stack needs to know of a model. Each module of `moestack.models` states where its own differs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from moestack.activation import Activation
from moestack.errors import InvalidConfig

Branch = Callable[[], torch.Tensor]
RunBoth = Callable[[Branch, Branch], tuple[torch.Tensor, torch.Tensor]]  # the shared branch, then the routed one

_ACTIVATIONS = {
    "silu": Activation("silu"),
    "swish": Activation("silu"),
    "gelu": Activation("gelu"),
    "gelu_new": Activation("gelu_tanh"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
    "relu": Activation("relu"),
    "relu2": Activation("relu2"),
}


class ExpertLayout(NamedTuple):
    """How a checkpoint stores its routed experts. The defaults are the stack's own layout."""

    biased: bool = False
    interleaved: bool = False  # whether stacked gate and up alternate, row by row
    transposed: bool = False  # whether stacked matrices are [inputs, outputs]


class Routing(NamedTuple):
    """What a model's router computes. The stack runs transformers' own, or fuses it; an audit holds either to this."""

    normalised: bool = True  # whether the chosen experts' scores are divided by their sum
    scale: float = 1.0
    sigmoid: bool = False  # scores are each logit's sigmoid, and not the softmax
    groups: int = 1
    kept_groups: int = 1  # a token's experts come from this many groups: those with the best two scores
    normed_input: bool = False
    float32_logits: bool = False
    float32_weights: bool = False  # whether the experts get their top-k weights so


class Architecture:
    # Keys of the model's configuration.
    intermediate_size_key = "intermediate_size"
    top_k_key = "num_experts_per_tok"
    activation_key = "hidden_act"

    # Modules, by their path from a decoder layer.
    moe_block = "mlp"
    shared_branch: str | None = None  # runs beside the routed experts
    shared_output_norm: str | None = None  # between a branch and the sum of the two
    routed_output_norm: str | None = None

    expert_layout = ExpertLayout()
    windows: Literal["none", "all", "by_layer"] = "none"
    standard_attention = True  # q, k and v projections, then a rotation of each head's halves
    standard_layer = True  # norm, attention, norm, MoE block, with a residual sum after each pair
    qk_norm_spans_heads = False
    renamed = False  # whether its checkpoints need transformers' renamings before the loader can read them

    def __init__(self, config: Any) -> None:
        """`config` is transformers' text configuration."""
        self.config = config

    def validate(self) -> None:
        """Raises for a variant that the stack cannot run."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
            # These change with the longest sequence in a batch, so one request would alter another's answer.
            if parameters.get("rope_type") in ("dynamic", "longrope"):
                raise InvalidConfig(f"the stack does not run rope_type {parameters['rope_type']!r}")
        self.activation()

    @property
    def model_class(self) -> Any:
        """transformers' class for the text model with its head."""
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        return MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]

    @property
    def intermediate_size(self) -> int:
        """Of one routed expert."""
        return getattr(self.config, self.intermediate_size_key)

    @property
    def top_k(self) -> int:
        return getattr(self.config, self.top_k_key)

    @property
    def qkv_clip(self) -> float | None:
        return None

    @property
    def index_budget(self) -> int | None:
        """The keys, or blocks of them, that an indexer keeps for each token."""
        return None

    @property
    def unlike_transformers(self) -> str | None:
        """Why a layer's modules cannot be compared one by one with transformers', if they cannot."""
        return None

    @property
    def routing(self) -> Routing | None:
        return None

    def activation(self) -> Activation:
        if (name := getattr(self.config, self.activation_key)) not in _ACTIVATIONS:
            raise InvalidConfig(f"the stack does not run activation {name!r}; it runs {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def activation_of(self, experts: Any) -> Activation:
        """Of one layer, given transformers' experts module. The loader sees whether there is a gate."""
        return self.activation()

    def in_place_of(self, emptied: Any, fused: torch.nn.Module) -> torch.nn.Module:
        """What stands where transformers' experts module stood, around the stack's own."""
        return fused

    def inspect(self, model: Any, folder: Path | None, context: Any) -> None:
        """Reads from the loaded model what its configuration does not say."""

    def attention_scale(self, attention: Any) -> float:
        return attention.scaling

    def window(self, layer: int) -> int | None:
        by_layer = self.windows == "by_layer" and self.config.layer_types[layer] == "sliding_attention"
        return self.config.sliding_window if by_layer or self.windows == "all" else None

    def attention(self, layer: Any) -> Any | None:
        """A decoder layer's module that attends to cached keys and values, if it has one."""
        return getattr(layer, "self_attn", None)

    def add_caches(self, layer: Any, context: Any) -> None:
        """Gives a decoder layer any other cache that it needs, of the kinds in `layers.cache`."""

    def scale_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """What the model does to its head's output. It may work in place."""
        return logits

    def fused_forward(self, layer: Any) -> Callable[..., torch.Tensor] | None:
        """A decoder layer's forward over fused norms, unless it is the usual one: norm, attention, norm, MoE block."""
        return None

    def split_branches(self, layer: Any, run_both: RunBoth) -> None:
        """Makes a decoder layer run its shared branch, if it has one, and its routed experts through `run_both`."""
