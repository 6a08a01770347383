"""The architectures that the stack has been checked on, one module each. Any other is refused."""

from typing import Any

from moestack.architecture import Architecture
from moestack.errors import InvalidConfig
from moestack.models import deepseek_v3, gemma4, gpt_oss, granitemoe, mixtral, olmoe, qwen2_moe, qwen3_moe

ARCHITECTURES: dict[str, type[Architecture]] = {  # by `model_type`
    "deepseek_v3": deepseek_v3.DeepseekV3,
    "gemma4_text": gemma4.Gemma4,
    "gpt_oss": gpt_oss.GptOss,
    "granitemoe": granitemoe.GraniteMoe,
    "mixtral": mixtral.Mixtral,
    "olmoe": olmoe.Olmoe,
    "qwen2_moe": qwen2_moe.Qwen2Moe,
    "qwen3_moe": qwen3_moe.Qwen3Moe,
}


def architecture_of(config: Any) -> Architecture:
    """`config` is transformers' text configuration."""
    if (kind := config.model_type) not in ARCHITECTURES:
        raise InvalidConfig(f"the stack does not run architecture {kind!r}; it runs {', '.join(ARCHITECTURES)}")
    architecture = ARCHITECTURES[kind](config)
    architecture.validate()
    return architecture
