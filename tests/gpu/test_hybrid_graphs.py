import pytest
import torch

import tiny_models as tiny
from hybrid_runs import NGRAM, TEXT_MODELS, drafted
from moestack.layers.cache import SequenceCache
from tiny_models import assert_matches
from tiny_shapes import HYBRIDS

pytestmark = pytest.mark.gpu(min_sm=80)
GRAPHS = {"cuda_graph_config": {"batch_sizes": [4], "piecewise_num_tokens": [32, 64]}}


@pytest.mark.parametrize("kind", HYBRIDS)
@pytest.mark.parametrize("tokens", [256, 24])
def test_padded_graphs_and_eager_steps_share_the_states(kind, tokens):
    runs = tiny.requests((9, 20, 5)), tiny.requests((200,)), tiny.requests((37, 1, 41, 200, 48))
    counters = assert_matches(kind, *runs, max_num_tokens=tokens, **GRAPHS)
    assert min(counters[name] for name in ("graph_replays", "piecewise_replays", "padded_rows", "reused_blocks")) > 0


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_drafts_are_verified_in_graphs(kind):
    counters = assert_matches(kind, drafted(), **NGRAM, **GRAPHS)
    assert 0 < counters["accepted_tokens"] < counters["draft_tokens"]
    assert counters["steps"] == counters.get("graph_replays", 0) + counters["piecewise_replays"]


@pytest.mark.parametrize("kind", ["qwen3_next", "nemotron_h"])
def test_padding_writes_no_state_and_a_step_never_waits_for_the_device(kind):
    with tiny.executor(tiny.saved(kind)[0], **GRAPHS) as executor:
        runner, start = executor.ranks.runner, executor.ranks.runner.step
        parts = [part for each in runner.context.caches if isinstance(each, SequenceCache) for part in each.cache]
        with torch.inference_mode():
            for part in parts:
                part.fill_(torch.nan)

        def step(batch):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return start(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        runner.step = step
        executor.run([tiny.Request((5, 6, 7), 3)])
        assert {part.flatten(1).isfinite().any(1).sum().item() for part in parts} == {1}


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_graphs_follow_the_blocks_of_sliding_layers(kind):
    work = tiny.requests((200, 180, 90), steps=40)
    assert assert_matches(kind, work, max_num_tokens=32, **GRAPHS)["graph_replays"] > 0
