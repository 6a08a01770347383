import os
import signal
from unittest import mock

import psutil
import pytest
import torch

import tiny_models as tiny
from moestack.errors import InvalidConfig, RankFailed
from moestack.layers.backends.vanilla import vanilla

CPU = {"device": "cpu"}


def test_requests_that_outgrow_the_cache_wait():
    folder, model = tiny.saved("mixtral")
    work = tiny.requests((37, 41, 1, 20, 44, 40))
    with tiny.executor(folder, kv_cache_config={"max_tokens": 48}, **CPU) as executor:
        torch.testing.assert_close(
            tiny.logprobs(executor, work), tiny.expected_logprobs(model, work), atol=1e-4, rtol=0
        )
        assert executor.counters()["cache_waits"] > 0
        with pytest.raises(InvalidConfig, match="needs 49 tokens, and kv_cache_config allows 48"):
            executor.run(tiny.requests((46,)))
        with pytest.raises(InvalidConfig, match="outside the model's vocabulary"):
            executor.run([tiny.Request((tiny.VOCABULARY,), 1)])


def test_moe_chunks_are_near_equal_and_bounded():
    sizes = []

    def spy(hidden, *rest):
        sizes.append(len(hidden))
        return vanilla(hidden, *rest)

    def watch(runner):
        runner.layers[0].mlp.experts.backend = spy

    with tiny.executor(tiny.saved("mixtral")[0], moe_max_num_tokens=16, hooks=(watch,), **CPU) as executor:
        sizes.clear()
        executor.run([tiny.Request((3,) * 50, 1)])
    assert sizes == [13, 13, 12, 12]


def test_the_workspace_is_bounded_by_the_chunk_and_shared_by_layers():
    settings = {"moe_backend": "triton", "moe_max_num_tokens": 4, "max_num_tokens": 16}
    with tiny.executor(tiny.saved("mixtral")[0], **settings) as executor:
        executor.run([tiny.Request((3,) * 12, 1)])
        buffers = executor.ranks.runner.context.workspace.buffers
    assert sum(len(buffer) for name, buffer in buffers.items() if name.startswith("moe.")) == 4 * 2 * (64 + 48) * 4


@pytest.mark.parametrize(
    ("kind", "changes", "settings", "fresh"),
    [
        # Biases with a sliced intermediate size; uneven experts; and three of four ranks with no sequence.
        ("gpt_oss", {}, {"tp_size": 4, "moe_tp_size": 2, "enable_attention_dp": True}, False),
        # One rank has no expert, and the shared expert must be added once. The ranks are no copies of this process.
        ("qwen2_moe", {"num_experts": 3}, {"tp_size": 4}, True),
    ],
)
def test_ranks_agree_with_transformers_and_a_dead_one_is_an_error(kind, changes, settings, fresh, monkeypatch):
    if fresh:
        monkeypatch.setattr("moestack.runtime.ranks._may_fork", lambda _: False)
    folder, model = tiny.saved(kind, **changes)
    work = tiny.requests((37, 41, 1, 20, 5, 6, 7, 8, 30, 9))
    with tiny.executor(folder, **settings, **CPU) as executor:
        torch.testing.assert_close(
            tiny.logprobs(executor, work), tiny.expected_logprobs(model, work), atol=1e-4, rtol=0
        )
        assert ("idle_ranks" in executor.counters()) == ("enable_attention_dp" in settings)
        ranks = psutil.Process(executor.ranks._launcher.pid).children()
        assert len(ranks) == 4
        os.kill(ranks[2].pid, signal.SIGKILL)
        with pytest.raises(RankFailed, match="rank"):
            executor.run(work)
    assert not any(rank.is_running() for rank in ranks)


def test_a_step_is_planned_while_the_one_before_runs():
    events = []

    def watch(runner):
        start = runner.step

        def step(batch):
            wait = start(batch)
            events.append("start")
            return lambda: (events.append("wait"), wait())[1]

        runner.step = step

    with tiny.executor(tiny.saved("mixtral")[0], hooks=(watch,), **CPU) as executor:
        rank_batch = executor.rank_batch
        executor.rank_batch = lambda chunks: (events.append("plan"), rank_batch(chunks))[1]
        executor.run([tiny.Request((5, 6, 7), 3)])
    assert " ".join(events) == "plan start plan wait start plan wait start wait"


@pytest.mark.parametrize("reuse", [False, True])
def test_sequences_that_stop_and_hand_on_their_blocks_generate_what_transformers_does(reuse):
    folder, model = tiny.saved("mixtral")
    ends = [1, 6, 2, None, 5, 1, 3, None]  # of 6 steps
    work = [
        tiny.Request(request.prompt, 6, stop=lambda chosen_tokens, end=end: len(chosen_tokens) == end)
        for request, end in zip(tiny.requests((37, 11, 1, 20, 16, 40, 5, 27)), ends, strict=True)
    ]
    announced = []
    cache = {"max_tokens": 80, "enable_block_reuse": reuse}
    with tiny.executor(folder, kv_cache_config=cache, max_num_tokens=24, **CPU) as executor:
        done = executor.run(work, lambda sequence: announced.append((id(sequence), len(sequence.chosen_tokens))))
        assert executor.counters()["cache_waits"] > 0
        assert not any(executor.schedulers[0].blocks.holders)
    assert sorted(announced) == sorted((id(sequence), end or 6) for sequence, end in zip(done, ends, strict=True))
    for sequence, end in zip(done, ends, strict=True):
        prompt = sequence.request.prompt
        logits = model(torch.tensor([[*prompt, *sequence.chosen_tokens[:-1]]])).logits[0, len(prompt) - 1 :]
        best = logits.detach().log_softmax(-1).max(-1)
        assert (sequence.chosen_tokens, len(sequence.chosen_tokens)) == (best.indices.tolist(), end or 6)
        assert sequence.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("max_num_tokens", [64, 4])
def test_a_row_that_rides_after_its_stop_is_not_counted_as_decode(max_num_tokens):
    with tiny.executor(tiny.saved("mixtral")[0], max_num_tokens=max_num_tokens, **CPU) as executor:
        executor.run([tiny.Request((first, 6, 7), 5, stop=lambda _: True) for first in (3, 4, 5)])
        assert "decoded_tokens" not in executor.counters()
        assert executor.counters()["steps"] == (1 if max_num_tokens == 64 else 3)


def test_an_interrupted_executor_refuses_to_run_again():
    def interrupt(_):
        raise KeyboardInterrupt

    work = [tiny.Request((5,), 1), *tiny.requests((60,))]
    with tiny.executor(tiny.saved("mixtral")[0], max_num_tokens=20, **CPU) as executor:
        with pytest.raises(KeyboardInterrupt):
            executor.run(work, interrupt)
        with pytest.raises(RuntimeError, match="interrupted"):
            executor.run(work)


def test_an_executor_interrupted_in_its_last_step_does_not_hand_that_reply_to_the_next_run():
    with tiny.executor(tiny.saved("mixtral")[0], tp_size=2, **CPU) as executor:
        with mock.patch("moestack.runtime.ranks.wait", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            executor.run([tiny.Request((5, 6, 7), 1)])
        with pytest.raises(RuntimeError, match="interrupted"):
            executor.run([tiny.Request((9, 10, 11, 12), 1)])
