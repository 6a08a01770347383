"""Sampling and preemption."""

from dataclasses import replace

import pytest
import torch

import tiny_models as tiny
from moestack.errors import InvalidConfig
from moestack.runtime.sampler import Draw, sample
from moestack.runtime.sequence import Request, Sampling
from moeval import Generate
from moeval.engines.transformers.sampler import choose
from moeval.formats import requests

CHANCES = [0.1, 0.4, 0.05, 0.3, 0.15]


def drawn(sampling, uniforms, logprobs):
    chosen = torch.full([len(uniforms)], -1)
    sample(logprobs.expand(len(uniforms), -1), {row: Draw(sampling, u) for row, u in enumerate(uniforms)}, chosen)
    return chosen


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), CHANCES),
        (Sampling(0.5), [chance**2 for chance in CHANCES]),
        (Sampling(top_k=2), [0, 4, 0, 3, 0]),
        (Sampling(top_k=99), CHANCES),
        (Sampling(top_p=0.75), [0, 0.4, 0, 0.3, 0.15]),  # the token that crosses top_p is kept
        (Sampling(top_p=0.01), [0, 1, 0, 0, 0]),
        (Sampling(0.5, top_p=0.75), [0, 16, 0, 9, 0]),  # temperature comes first
        (Sampling(top_p=0.8, top_k=3), [0, 4, 0, 3, 0]),  # and top-k before top-p
        (Sampling(allowed=(0, 2)), [2, 0, 1, 0, 0]),
        (Sampling(0, allowed=(0, 2)), [1, 0, 0, 0, 0]),
        (Sampling(1e-60), [0, 1, 0, 0, 0]),
    ],
)
def test_evenly_spread_draws_give_the_distribution_asked_for(sampling, weights):
    counts = drawn(sampling, torch.linspace(0, 1, 1000).tolist(), torch.tensor(CHANCES).log()).bincount(minlength=5)
    assert (counts / 1000).tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.002)
    assert [count == 0 for count in counts] == [weight == 0 for weight in weights]


@pytest.mark.parametrize("settings", [(0.7, 1, 0), (1, 0.6, 0), (1, 1, 5), (1.3, 0.9, 20)])
def test_the_reference_model_draws_the_same_tokens_also_among_ties(settings):
    logprobs = (torch.randn(300, generator=torch.Generator().manual_seed(0)) * 4).round().div(2).log_softmax(-1)
    ours, request = Sampling(*settings, seed=5), Generate((1,), 1, sampling=requests.Sampling(*settings, seed=5))
    chosen = drawn(ours, [ours.uniform(step) for step in range(100)], logprobs).tolist()
    assert chosen == [choose(request, logprobs, step) for step in range(100)]
    assert len(set(chosen)) > 3


def work():
    prompts = [request.prompt for request in tiny.requests((13, 30, 1, 15, 16, 12))]
    samplings = [Sampling(seed=1), None, Sampling(0.7, 0.9, seed=2), Sampling(top_k=4, seed=3), None, Sampling(seed=4)]
    ends = [None, None, 17, None, 2, 5]
    return [
        Request(prompt, 24, sampling=sampling, stop=lambda chosen, end=end: len(chosen) == end)
        for prompt, sampling, end in zip(prompts, samplings, ends, strict=True)
    ]


@pytest.fixture(scope="module")
def alone():
    with tiny.executor(tiny.saved("mixtral")[0], device="cpu") as executor:
        done = [executor.run([request])[0] for request in work()]
        [reseeded] = executor.run([replace(work()[0], sampling=Sampling(seed=9))])
        assert reseeded.chosen_tokens != done[0].chosen_tokens
        assert "preemptions" not in executor.counters()
        with pytest.raises(InvalidConfig, match="top_p"):
            executor.run([Request((5,), 1, sampling=Sampling(top_p=0))])
    return done


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_tokens": 11},
        {"kv_cache_config": {"max_tokens": 64, "enable_block_reuse": False}},
        pytest.param({"tp_size": 2}, marks=pytest.mark.slow),
        pytest.param({"tp_size": 2, "enable_attention_dp": True}, marks=pytest.mark.slow),
    ],
)
def test_neither_neighbours_nor_preemption_change_a_seeded_answer(alone, settings):
    settings = {"kv_cache_config": {"max_tokens": 80}, "device": "cpu"} | settings
    with tiny.executor(tiny.saved("mixtral")[0], **settings) as executor:
        done = executor.run(work())
        assert executor.counters()["preemptions"] > 0
        assert not any(any(scheduler.blocks.holders) for scheduler in executor.schedulers)
    for crowded, single in zip(done, alone, strict=True):
        assert crowded.chosen_tokens == single.chosen_tokens
        assert crowded.logprobs == pytest.approx(single.logprobs, abs=1e-4)
