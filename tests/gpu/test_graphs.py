import random

import pytest
import torch

import tiny_models as tiny
from moestack.layers.workspace import Workspace
from moestack.runtime.batch import padding

pytestmark = pytest.mark.gpu(min_sm=80)
GRAPHS = {"batch_sizes": [4], "piecewise_num_tokens": [32, 64]}


def transforms(on):
    return {"multi_stream_moe": {"enabled": on}, "elementwise_fusion": {"enabled": on}}


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_capture_then_a_larger_prefill_then_replay(kind):
    folder, model = tiny.saved(kind)
    with tiny.executor(folder, cuda_graph_config=GRAPHS, transforms=transforms(True), max_num_tokens=256) as executor:
        for work in (tiny.requests((9, 20, 5)), tiny.requests((200,)), tiny.requests((37, 1, 41))):
            expected = tiny.expected_logprobs(model, work)
            torch.testing.assert_close(tiny.logprobs(executor, work), expected, atol=1e-4, rtol=0)
        counters = executor.counters()
    assert counters["steps"] > counters["graph_replays"] + counters["piecewise_replays"]
    assert min(counters["graph_replays"], counters["piecewise_replays"], counters["padded_rows"]) > 0


def test_a_captured_buffer_is_never_handed_to_anyone_else():
    workspace, graph = Workspace(torch.device("cuda")), torch.cuda.CUDAGraph()
    workspace.get("scratch", (2**22,), torch.uint8)
    with torch.cuda.graph(graph):
        workspace.get("scratch", (2**22,), torch.uint8).fill_(7)
    workspace.get("scratch", (2**24,), torch.uint8)
    others = [torch.zeros(2**22, dtype=torch.uint8, device="cuda") for _ in range(64)]
    graph.replay()
    assert not any(other.any() for other in others)


@pytest.mark.parametrize("in_prefill", [False, True])
def test_padding_rows_reach_neither_experts_nor_cache(in_prefill):
    routed = torch.zeros(1, dtype=torch.long, device="cuda")

    def count_routed(runner):
        moe, backend = runner.layers[0].experts, runner.layers[0].experts.backend
        moe.backend = lambda hidden, ids, *rest: (routed.add_((ids >= 0).sum()), backend(hidden, ids, *rest))[1]

    with tiny.executor(tiny.saved("gemma4_text")[0], cuda_graph_config=GRAPHS, hooks=(count_routed,)) as executor:
        keys = executor.ranks.runner.layers[0].self_attn.paged.cache[0]
        with torch.inference_mode():
            keys.fill_(torch.nan)
            routed.zero_()
            executor.ranks.runner.step(padding(3))
        executor.run([tiny.Request((5, 6, 7), 3, (8, 9, 10), in_prefill)])
        assert executor.counters()["padded_rows"] > 20
        assert (routed.item(), keys[:, :, 0, 0].isfinite().sum().item()) == (2 * 5, 5)


@pytest.mark.parametrize("kind", ["gemma4_text", "qwen2_moe"])
@pytest.mark.parametrize("in_prefill", [False, True], ids=["monolithic", "piecewise"])
def test_streams_and_fusion_stay_right_over_1000_replays_with_allocator_churn(kind, in_prefill):
    folder, model = tiny.saved(kind)
    work = [
        tiny.Request(request.prompt, 6, request.forced, in_prefill) for request in tiny.requests((9, 20, 5), steps=6)
    ]
    rng, counter = random.Random(0), "piecewise_replays" if in_prefill else "graph_replays"
    settings = {"cuda_graph_config": GRAPHS, "kv_cache_config": {"enable_block_reuse": False}}
    with tiny.executor(folder, transforms=transforms(True), **settings) as executor:
        first = tiny.logprobs(executor, work)
        torch.testing.assert_close(first, tiny.expected_logprobs(model, work), atol=1e-4, rtol=0)
        while executor.counters()[counter] < 1000:
            litter = [torch.full((rng.randint(1, 2**16),), torch.nan, device="cuda") for _ in range(8)]
            if rng.random() < 0.02:
                torch.cuda.empty_cache()
            assert torch.equal(tiny.logprobs(executor, work), first)
            del litter
        assert executor.counters()["side_stream_forks"] >= 2000


def test_starting_a_step_never_waits_for_the_device():
    def forbid_waiting(runner):
        start = runner.step

        def step(batch):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return start(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        runner.step = step

    (folder, model), work = tiny.saved("qwen3_moe"), tiny.requests((200, 20, 80))
    with tiny.executor(folder, cuda_graph_config=GRAPHS, max_num_tokens=256, hooks=(forbid_waiting,)) as executor:
        torch.testing.assert_close(
            tiny.logprobs(executor, work), tiny.expected_logprobs(model, work), atol=1e-4, rtol=0
        )
        counters = executor.counters()
    assert counters["steps"] > counters["graph_replays"] + counters.get("piecewise_replays", 0) > 0
