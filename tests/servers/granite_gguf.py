"""Converts a GraniteMoE checkpoint to a float32 GGUF file: `python granite_gguf.py CHECKPOINT OUT.gguf`."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file

RENAMED = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}


def convert(checkpoint, out):
    config = json.loads((checkpoint / "config.json").read_text())
    partial = out.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "granitemoe", use_temp_file=True)
    describe_model(writer, config)
    describe_tokenizer(writer, json.loads((checkpoint / "tokenizer.json").read_text()), config["eos_token_id"])
    for name, tensor in tensors(load_file(checkpoint / "model.safetensors"), config):
        writer.add_tensor(f"{name}.weight", tensor.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(out)


def describe_model(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def describe_tokenizer(writer, tokenizer, end_token):
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(end_token)
    writer.add_eos_token_id(end_token)
    writer.add_add_bos_token(False)


def tensors(weights, config):
    yield "token_embd", weights["model.embed_tokens.weight"]
    yield "output_norm", weights["model.norm.weight"]
    for index in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{index}."
        layer = {name[len(prefix) : -len(".weight")]: w for name, w in weights.items() if name.startswith(prefix)}
        named = {new: layer[old] for old, new in RENAMED.items()}
        named["ffn_gate_exps"], named["ffn_up_exps"] = layer["block_sparse_moe.input_linear"].chunk(2, dim=1)
        named["attn_q"] = adjacent_pairs(layer["self_attn.q_proj"], config["num_attention_heads"])
        named["attn_k"] = adjacent_pairs(layer["self_attn.k_proj"], config["num_key_value_heads"])
        yield from ((f"blk.{index}.{name}", tensor) for name, tensor in named.items())


def adjacent_pairs(weight, heads):
    """transformers rotates a head's first half against its second; llama.cpp rotates neighbouring rows."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
