"""How large the KV cache may be."""

from moestack.config import StackConfig
from moestack.errors import Failed
from moestack.memory import gib

_HOST_SHARE = 0.25  # of a CPU's free memory, which other programs need too
_BYTES_PER_CAPTURED_LAYER = 2**18  # the driver's copy of a graph
_CAPTURE_RESERVE = 2**28  # library workspaces for the capture's streams


def graph_reserve(config: StackConfig, activations: int, layers: int) -> int:
    """Graphs keep their activations in a pool of their own, beside those of eager steps."""
    graphs = config.cuda_graph_config
    sizes = (*(graphs.batch_sizes or ()), *(graphs.piecewise_num_tokens or ()))
    if not sizes or not config.max_num_tokens:
        return 0
    pool = 2 * activations * max(sizes) // config.max_num_tokens  # the run before a capture needs as much again
    return pool + len(sizes) * layers * _BYTES_PER_CAPTURED_LAYER + _CAPTURE_RESERVE


def cache_blocks(config: StackConfig, free: int, set_aside: int, bytes_per_token: int, sharers: int = 1) -> int:
    """`set_aside` is for a largest forward pass and for graphs. `sharers` ranks use this device."""
    assert config.max_seq_len
    cache, size = config.kv_cache_config, config.kv_cache_config.tokens_per_block
    share = cache.free_gpu_memory_fraction if config.device == "cuda" else _HOST_SHARE
    affordable = int(share * (free / sharers - set_aside)) // (bytes_per_token * size)
    if affordable < 1:
        raise Failed(
            f"no room for a KV cache: {gib(free)} is free after the weights, and a step of {config.max_num_tokens} "
            f"tokens needs {gib(set_aside)} with its graphs; lower max_num_tokens, or raise tp_size"
        )
    usable = config.max_batch_size * -(-config.max_seq_len // size)
    return min(affordable, usable, -(-cache.max_tokens // size) if cache.max_tokens else usable)
