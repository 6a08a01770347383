"""What the detection benchmark runs. Fix a trial here before measuring it.

Trials alternate between two halves. Only the first may inform a threshold; the second is for reporting.
"""

from typing import Any, NamedTuple

HALVES = ("thresholds", "reporting")


class Trial(NamedTuple):
    name: str  # a fault as `--fault` takes it, or a healthy configuration's label
    settings: dict[str, Any] = {}


CPU = {"device": "cpu"}
FP8 = {"quant_algo": "FP8_BLOCK_SCALES"}
EAGER = {"cuda_graph_config.enabled": False}
UNFUSED = {"transforms.elementwise_fusion.enabled": False, "transforms.multi_stream_moe.enabled": False}
NO_REUSE = {"kv_cache_config.enable_block_reuse": False}
MOE_CHUNKS = {"moe_max_num_tokens": 400}
TWO_RANKS = {"tp_size": 2, "distributed_backend": "gloo"}

CANARY_FAULTS = [
    Trial("top_k_short=1"),
    Trial("renormalisation_lost"),
    Trial("router_precision=2"),
    Trial("negative_logits"),
    Trial("routed_scale=0.8"),
    Trial("routed_scale=0.95"),
    Trial("routed_scale=2.5"),
    Trial("shared_scale=0.4"),
    Trial("shared_lost"),
    Trial("shared_per_rank", TWO_RANKS),
    Trial("gate_up_swapped=1"),
    Trial("block_scales_shifted=1", FP8),
    Trial("block_scales_rounded", FP8),
    Trial("wrong_activation"),
    Trial("dead_expert"),
    Trial("dead_expert_in_one_layer"),
    Trial("experts_swapped"),
    Trial("logical_ids_as_slots", TWO_RANKS),
    Trial("padding_leak"),
    Trial("padding_nan"),
    Trial("frozen_positions"),
    Trial("stale_workspace=64"),
    Trial("recycled_chunk_buffer=16", MOE_CHUNKS),
    Trial("stream_race=32"),
    Trial("lost_token=256"),
    Trial("prefill_chunk_edge", {"max_num_tokens": 256}),
    Trial("moe_chunk_edge", MOE_CHUNKS),
    Trial("offset_wrap=1920"),
    Trial("window_short=1"),
    Trial("decode_position=1"),
    Trial("wrong_pick=256"),
    Trial("stale_block"),
    Trial("reused_length=1"),
    Trial("bos_doubled"),
    Trial("bos_missing"),
]
CANARY_HEALTHY = [
    Trial("default"),
    Trial("no graphs", EAGER),
    Trial("decode graphs only", {"cuda_graph_config.piecewise": False}),
    Trial("one graph size", {"cuda_graph_config.batch_sizes": [512]}),
    Trial("no fusion, one stream", UNFUSED),
    Trial("no prefix reuse", NO_REUSE),
    Trial("batch 37", {"max_batch_size": 37}),
    Trial("batch 1024", {"max_batch_size": 1024}),
    Trial("steps of 256 tokens", {"max_num_tokens": 256}),
    Trial("MoE chunks", MOE_CHUNKS),
    Trial("blocks of 64, small cache", {"kv_cache_config": {"tokens_per_block": 64, "max_tokens": 32768}}),
    Trial("grouped", {"moe_backend": "grouped"}),
    Trial("grouped, no graphs or fusion", {"moe_backend": "grouped"} | EAGER | UNFUSED),
    Trial("vanilla", {"moe_backend": "vanilla"}),
    Trial("transformers' grouped_mm", {"moe_backend": "grouped_mm"} | UNFUSED),
    Trial("FP8", FP8),
    Trial("FP8, no graphs or fusion", FP8 | EAGER | UNFUSED),
    Trial("float32", {"dtype": "float32"}),
    Trial("expert parallel", TWO_RANKS),
    Trial("attention data parallel", TWO_RANKS | {"enable_attention_dp": True}),
    Trial("CPU", CPU),
    Trial("CPU, vanilla, no fusion", CPU | UNFUSED | {"moe_backend": "vanilla"}),
]
