"""Tiny random models of each architecture, and the stack's answers beside transformers'."""

import contextlib
import functools
import tempfile
from pathlib import Path

import torch
import transformers

from moestack.config import StackConfig
from moestack.models import architecture_of
from moestack.quant import format_of
from moestack.resolution import inspect_machine, resolve
from moestack.runtime.executor import Executor
from moestack.runtime.model_runner import RunnerConfig
from moestack.runtime.sequence import Request

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 97
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED_WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
TOP_2_OF_5 = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
SHAPES = {
    "granitemoe": TOP_2_OF_5 | {
        "residual_multiplier": 0.22, "logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.1,
    },
    "mixtral": TOP_2_OF_5 | {"sliding_window": 11, "hidden_act": "gelu"},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2, "clip_qkv": 1.0},
    "qwen2_moe": QWEN | MIXED_WINDOWS | {"use_sliding_window": True, "shared_expert_intermediate_size": 32},
    "qwen3_moe": QWEN | {"head_dim": 24, "norm_topk_prob": True, "mlp_only_layers": [0], "num_attention_heads": 6},
    "gpt_oss": TOP_2_OF_5 | MIXED_WINDOWS | {"head_dim": 16},
    "deepseek_v3": {
        "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 40,
        "first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16,
        "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16,
    },
    "gemma4_text": MIXED_WINDOWS | {
        "enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40, "head_dim": 16,
        "global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0,
    },
}  # fmt: skip
ARCHITECTURES = [*SHAPES, "gemma4"]
_FOLDER = tempfile.TemporaryDirectory(prefix="tiny-models-")


def config_of(kind, **changes):
    if kind == "gemma4":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 16}
        text = COMMON | SHAPES["gemma4_text"] | changes
        return transformers.Gemma4Config(text_config=text, vision_config=vision)
    return transformers.AutoConfig.for_model(kind, **COMMON | SHAPES[kind] | changes)


@functools.cache
def saved(kind, **changes):
    """A folder and its model. No parameter keeps a neutral value that would hide a mistake."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config_of(kind, **changes), attn_implementation="eager", experts_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        if tensor.dim() < 2:
            tensor.normal_(1, 0.2)
        else:
            # Large enough in gpt_oss for its activation to clamp.
            gain = 5 if kind == "gpt_oss" and "gate_up" in name else 1
            tensor.normal_(0, gain * model.config.get_text_config().hidden_size ** -0.5)
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    return folder, model.eval()


def runner_config(folder, model_config=None, hooks=(), **settings):
    model_config = (model_config or transformers.AutoConfig.from_pretrained(folder)).get_text_config()
    asked = StackConfig.model_validate(settings)
    resolved = resolve(asked, architecture_of(model_config), format_of(asked), inspect_machine(asked.device))
    assert not resolved.fallbacks
    return RunnerConfig(folder, model_config, resolved.config, hooks)


def executor(folder, model_config=None, **settings):
    return contextlib.closing(Executor(runner_config(folder, model_config, **{"max_batch_size": 4} | settings)))


def requests(lengths=(37, 41, 1, 20), steps=4):
    """Prompts with a common start, each scored in prefill or through decode."""
    generator = torch.Generator().manual_seed(1)

    def draw(count):
        return tuple(torch.randint(3, VOCABULARY, (count,), generator=generator).tolist())

    start = draw(33)
    return [
        Request((start + draw(length))[:length], steps, draw(steps), in_prefill=index % 2 == 1)
        for index, length in enumerate(lengths)
    ]


def logprobs(stack, work):
    return torch.tensor([sequence.logprobs for sequence in stack.run(work)])


@torch.no_grad()
def expected_logprobs(model, work):
    rows = []
    for request in work:
        logits = model(torch.tensor([request.prompt + request.forced[:-1]]), use_cache=False).logits[
            0, -request.steps :
        ]
        rows.append(logits.float().log_softmax(-1)[range(request.steps), request.forced])
    return torch.stack(rows)
