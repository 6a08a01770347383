"""Qwen3-MoE."""

from moestack.architecture import Architecture


class Qwen3Moe(Architecture):
    intermediate_size_key = "moe_intermediate_size"
    windows = "all"
