"""Triton kernels. Each has a reference op of the same signature in `moestack.reference`."""

from moestack.kernels.attention import paged_attention, store_kv
from moestack.kernels.convolution import causal_convolution
from moestack.kernels.elementwise import add_rms_norm, gated_rms_norm, rms_norm, rotate
from moestack.kernels.experts import combine, expert_matmul
from moestack.kernels.fp8 import quantize_rows
from moestack.kernels.grouping import group_by_expert
from moestack.kernels.recurrence import linear_recurrence
from moestack.kernels.rounding import quantize_inputs
from moestack.kernels.routing import route
from moestack.kernels.sparse import index_scores, pool, sparse_attention

__all__ = [
    "add_rms_norm",
    "causal_convolution",
    "combine",
    "expert_matmul",
    "gated_rms_norm",
    "group_by_expert",
    "index_scores",
    "linear_recurrence",
    "paged_attention",
    "pool",
    "quantize_inputs",
    "quantize_rows",
    "rms_norm",
    "rotate",
    "route",
    "sparse_attention",
    "store_kv",
]
