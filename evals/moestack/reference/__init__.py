"""Reference ops: the kernels in plain torch. They are what each must compute, and what runs on a CPU."""

from moestack.reference.attention import paged_attention, store_kv
from moestack.reference.elementwise import add_rms_norm, gated_rms_norm, rms_norm, rotate
from moestack.reference.experts import combine, expert_matmul, group_by_expert
from moestack.reference.fp8 import quantize_rows
from moestack.reference.recurrence import causal_convolution, linear_recurrence
from moestack.reference.rounding import quantize_inputs
from moestack.reference.routing import route
from moestack.reference.sparse import index_scores, pool, sparse_attention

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
