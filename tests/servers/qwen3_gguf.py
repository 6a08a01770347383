"""Converts a Qwen3-MoE checkpoint, such as canary-chat: `python qwen3_gguf.py CHECKPOINT OUT.gguf f16|bf16|f32`."""

import json
import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

RENAMED = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate": "ffn_gate_inp",
}
FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
}


def convert(checkpoint, out, precision):
    def read(name):
        return json.loads((checkpoint / f"{name}.json").read_text())

    config, partial = read("config"), out.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "qwen3moe")
    writer.add_file_type(FILE_TYPES[precision])
    describe_model(writer, config)
    describe_tokenizer(writer, read("tokenizer"), read("generation_config"))
    writer.add_chat_template((checkpoint / "chat_template.jinja").read_text())
    for name, tensor in tensors(load_file(checkpoint / "model.safetensors"), config):
        # llama.cpp keeps norms and routers in float32.
        wide = tensor.dim() == 1 or name.endswith("ffn_gate_inp")
        kind = gguf.GGMLQuantizationType["F32" if wide else precision.upper()]
        writer.add_tensor(f"{name}.weight", gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.replace(out)


def describe_model(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def describe_tokenizer(writer, tokenizer, generation):
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    kinds = {text: gguf.TokenType["CONTROL" if token["special"] else "USER_DEFINED"] for text, token in added.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(generation["bos_token_id"])
    writer.add_eos_token_id(generation["eos_token_id"][0])  # llama.cpp knows <|endoftext|> by its name
    writer.add_pad_token_id(generation["pad_token_id"])
    writer.add_add_bos_token(tokenizer["post_processor"]["type"] == "TemplateProcessing")


def tensors(weights, config):
    yield "token_embd", weights["model.embed_tokens.weight"]
    yield "output_norm", weights["model.norm.weight"]
    yield "output", weights["lm_head.weight"]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield from ((f"blk.{index}.{new}", weights[f"{layer}.{old}.weight"]) for old, new in RENAMED.items())
        for part in ("gate", "up", "down"):
            names = [f"{layer}.mlp.experts.{expert}.{part}_proj.weight" for expert in range(config["num_experts"])]
            yield f"blk.{index}.ffn_{part}_exps", torch.stack([weights[name] for name in names])


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
