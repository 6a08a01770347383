from dataclasses import replace

import pytest

import tiny_models as tiny
from moestack.config import StackConfig
from moestack.errors import CannotRun, Failed, Refused
from moestack.moe.support import Machine
from moestack.resolution import resolve
from moestack.runtime.memory import cache_blocks, graph_reserve

CPU = Machine(packages=frozenset({"triton"}), registered=frozenset({"eager", "grouped_mm", "deepgemm"}))
HOPPER = replace(CPU, capability=(9, 0), gpus=1)
AMPERE, TURING = replace(HOPPER, capability=(8, 0)), replace(HOPPER, capability=(7, 5))
FP8 = {"quant_algo": "FP8_BLOCK_SCALES"}
GIB = 2**30


def resolved(machine, **settings):
    return resolve(StackConfig.model_validate({"dtype": "bfloat16"} | settings), tiny.config_of("gemma4_text"), machine)


@pytest.mark.parametrize(
    ("machine", "settings", "backend", "graphs"),
    [
        (HOPPER, {}, "triton", True),
        (HOPPER, FP8, "triton", True),
        (HOPPER, {"moe_backend": " GROUPED"}, "grouped", True),
        (HOPPER, {"moe_backend": "grouped", "dtype": "float32"}, "grouped", False),
        (HOPPER, {"moe_backend": "vanilla"}, "vanilla", False),
        (HOPPER, {"transforms": {"fuse_moe": {"enabled": False}}}, "vanilla", False),
        (HOPPER, {"cuda_graph_config": None}, "triton", False),
        (AMPERE, FP8, "vanilla", False),
        (TURING, {}, "vanilla", False),
        (CPU, {}, "grouped", False),
        (replace(CPU, interpreter=True), {"dtype": "float32"}, "grouped", False),
    ],
)
def test_what_is_not_asked_for_is_chosen_quietly(machine, settings, backend, graphs):
    result = resolved(machine, **settings)
    assert (result.config.moe_backend, result.config.cuda_graph_config.enabled) == (backend, graphs)
    assert result.fallbacks == ()


@pytest.mark.parametrize(
    ("machine", "settings", "reason"),
    [
        (HOPPER, {"moe_backend": "CUTLASS"}, "'cutlass' is not installed"),
        (HOPPER, {"moe_backend": "deepgemm"}, "`kernels` package; 'triton' is used"),
        (AMPERE, {"moe_backend": "deepgemm"}, "compute capability 9.0"),
        (AMPERE, {"moe_backend": "triton", **FP8}, "compute capability 8.9; 'vanilla' is used"),
        (HOPPER, {"moe_backend": "grouped", **FP8}, "no FP8 path"),
        (CPU, {"moe_backend": "triton"}, "needs a CUDA GPU; 'grouped' is used"),
        (CPU, {"cuda_graph_config": {"batch_sizes": [4]}}, "graphs need a CUDA GPU"),
        (AMPERE, {"moe_backend": "grouped", "cuda_graph_config": True}, "cannot capture moe_backend 'grouped'"),
        (CPU, {"transforms": {"multi_stream_moe": {"enabled": True}}}, "multi_stream_moe needs a CUDA GPU"),
    ],
)
def test_what_was_asked_for_falls_back_with_its_reason(machine, settings, reason):
    [fallback] = resolved(machine, **settings).fallbacks
    assert reason in fallback


@pytest.mark.parametrize("machine", [CPU, HOPPER])
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"moe_backend": "tritn"}, "unknown moe_backend 'tritn'"),
        ({"moe_backend": "no.such:kernel"}, "cannot import 'no.such:kernel'"),
        ({"moe_backend": "vanilla", "cuda_graph_config": True}, "cannot capture moe_backend 'vanilla'"),
        ({"moe_backend": "moestack.moe.vanilla:vanilla", "cuda_graph_config": True}, "cannot capture"),
        ({"tp_size": 2, "cuda_graph_config": True}, "cannot capture more than one rank"),
        ({"max_seq_len": 257}, "more than the model's 256"),
    ],
)
def test_what_no_machine_could_do_is_refused(machine, settings, reason):
    with pytest.raises(Refused, match=reason):
        resolved(machine, **settings)


@pytest.mark.parametrize(("machine", "settings"), [(CPU, {"device": "cuda"}), (HOPPER, {"tp_size": 2})])
def test_missing_gpus_are_not_made_up_for(machine, settings):
    with pytest.raises(CannotRun, match="GPU"):
        resolved(machine, **settings)


@pytest.mark.parametrize(("attention_dp", "expected"), [(False, 100), (True, 400)])
def test_moe_max_num_tokens_defaults_to_the_tokens_of_all_attention_ranks(attention_dp, expected):
    config = resolved(CPU, max_num_tokens=100, tp_size=4, enable_attention_dp=attention_dp).config
    assert config.moe_max_num_tokens == expected


def test_the_cache_takes_its_fraction_of_what_activations_and_graphs_leave():
    config = resolved(HOPPER, kv_cache_config={"free_gpu_memory_fraction": 0.5}).config
    assert cache_blocks(config, free=10 * GIB, set_aside=2 * GIB, bytes_per_token=2**20) == 4 * GIB // 2**20 // 16
    assert graph_reserve(config, GIB, 30) > GIB / 4
    assert graph_reserve(resolved(CPU).config, GIB, 30) == 0
    with pytest.raises(Failed, match=r"1\.00 GiB is free .* needs 2\.00 GiB .* lower max_num_tokens"):
        cache_blocks(config, free=GIB, set_aside=2 * GIB, bytes_per_token=2**20)
