"""Which of a server's optional features are used, and what happens when one is missing."""

from dataclasses import replace

import numpy as np
import pytest

from moeval import Generate, Score, Server
from moeval.util.errors import EngineError
from unit.engines import toy
from unit.engines.cases import checkpoint
from unit.engines.fake_server import Fake, listening

PROMPT = tuple(range(40, 80))


def ranked(*ranks):
    tokens = ()
    for rank in ranks:
        tokens += (int(np.argsort(-toy.logprobs(PROMPT + tokens))[rank]),)
    return tokens


PROBE = Score(PROMPT, ranked(0, 2, 50, 0), probe=True)
ROWS = [toy.logprobs(PROMPT + PROBE.tokens[:at]) for at in range(len(PROBE.tokens))]
VALUES = [row[token] for row, token in zip(ROWS, PROBE.tokens, strict=True)]


def run(fake, *requests, **settings):
    with listening(fake) as url, Server(url=url, **settings).open(checkpoint()) as session:
        return session.answer(requests, lambda count: None), session.report().settings, session.drift_paths


def likeliest(row, count):
    return {int(token): row[token] for token in np.argsort(-row)[:count]}


@pytest.mark.parametrize(
    ("dialect", "decode", "ignores"),
    [
        *((dialect, True, ()) for dialect in ("vllm", "sglang", "trtllm", "llama")),
        *((dialect, False, ()) for dialect in ("vllm", "sglang")),
        ("vllm", False, ("echo",)),
    ],
)
def test_the_likeliest_tokens_are_listed_on_request_and_no_other(dialect, decode, ignores):
    requests = [replace(PROBE, decode=decode, top=top) for top in (0, 3, 20)]
    (none, few, many), _, _ = run(Fake(dialect, ignores=ignores), *requests)
    assert none.top == ()
    assert list(few.top) == [likeliest(row, 3) for row in ROWS]
    assert list(many.top) == [likeliest(row, 20) for row in ROWS]


@pytest.mark.parametrize("decode", [False, True])
def test_a_list_is_as_long_as_the_server_allows(decode):
    [reply], settings, _ = run(Fake(most_listed=7), replace(PROBE, decode=decode, top=20))
    assert settings["top_logprobs"] == 7
    assert list(reply.top) == [likeliest(row, 7) for row in ROWS]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_a_healthy_prefill_does_not_excuse_a_token_that_decode_left_unlisted(dialect):
    request = Score(PROMPT, ranked(0, 0), decode=True, probe=True)
    [reply], _, _ = run(Fake(dialect, decode_noise=50), request)
    faulty = toy.logprobs(PROMPT + request.tokens[:1], 50)
    assert faulty[request.tokens[1]] < reply.logprobs[1] == np.sort(faulty)[-20]


def test_a_probe_of_one_token_is_listed_too():
    [reply], _, _ = run(Fake(), Score(PROMPT, PROBE.tokens[:1], probe=True, top=20))
    assert list(reply.top) == [likeliest(ROWS[0], 20)]


def test_sglang_scores_only_the_probe_and_lists_no_more_than_is_wanted():
    fake = Fake("sglang")
    [reply], settings, _ = run(fake, PROBE)
    assert (settings["endpoint"], list(reply.logprobs)) == ("/generate", VALUES)
    assert (fake.bodies[-1]["logprob_start_len"], fake.bodies[-1]["top_logprobs_num"]) == (len(PROMPT) - 1, 1)


@pytest.mark.parametrize(
    ("how", "settings"),
    [({"models": ("base", "adapter")}, {"model": "adapter"}), ({}, {"extra_body": {"repetition_penalty": 2}})],
)
def test_generate_is_not_used_where_it_would_drop_a_setting(how, settings):
    fake = Fake("sglang", **how)
    run(fake, PROBE, **settings)
    assert fake.bodies[-1].items() >= settings.get("extra_body", settings).items()
    assert not any("input_ids" in body for body in fake.bodies)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"finish_reason": {"type": "abort", "message": "the queue is full"}}, "the queue is full"),
        ({"prompt_tokens": 9}, "counted 9 tokens"),
        ({"completion_tokens": 2}, "where max_tokens was 1"),
        ({"input_token_logprobs": [], "input_top_logprobs": []}, "echoed 0 log-probabilities"),
        ({"input_top_logprobs": [None]}, "1 lists of alternatives for 5 tokens"),
        ({"input_token_logprobs": [[-1.0, 7, None]] * 5}, "does not score the tokens"),
        ({"input_token_logprobs": [[None, token, None] for token in (79, *PROBE.tokens)]}, "does not score"),
    ],
)
def test_a_faulty_reply_from_generate_is_an_error(change, message):
    def tamper(body, reply):
        if len(body["input_ids"]) > len(PROMPT):
            reply["meta_info"] |= change

    with pytest.raises(EngineError, match=message):
        run(Fake("sglang", tamper=tamper), PROBE)


@pytest.mark.parametrize(("dialect", "unused"), [("vllm", 4), ("sglang", 32)])
def test_a_stop_string_beyond_the_servers_limit_still_ends_the_answer(dialect, unused):
    [whole], _, _ = run(Fake(dialect), Generate(PROMPT, 8))
    stop = whole.text[5:8]
    request = Generate(PROMPT, 8, (*(f"never {number}" for number in range(unused)), stop))
    replies, _, _ = run(Fake(dialect), request, request, concurrency=1)
    assert {(reply.text, reply.finish_reason) for reply in replies} == {(whole.text.partition(stop)[0], "stop")}


@pytest.mark.parametrize("status", [200, 500, 501])
@pytest.mark.parametrize("feature", ["min_p", "echo"])
def test_a_feature_that_trips_the_server_up_is_left_out_and_recorded(pauses, feature, status):
    def trip(body, reply):
        return (status, {}, {"error": "no such kernel"}) if body.get(feature, False) is not False else None

    [reply], settings, _ = run(Fake("llama", tamper=trip), replace(PROBE, decode=True))
    assert reply.logprobs[:2] == tuple(VALUES[:2])
    assert "no such kernel" in settings["declined"][feature]
    assert pauses == []


def test_an_outage_during_a_trial_costs_no_feature(pauses):
    failures = [(503, {}, {})] * 4

    def go_down(body, reply):
        return failures.pop() if failures and (body["echo"] or len(failures) < 4) else None

    _, settings, paths = run(Fake(tamper=go_down))
    assert (failures, settings["declined"], paths) == ([], {}, ("prefill", "decode"))


def test_a_server_that_dies_of_a_trial_is_an_error(pauses):
    fake = Fake(tamper=lambda body, reply: (500, {}, {}) if any(sent["echo"] for sent in fake.bodies) else None)
    with pytest.raises(EngineError, match="tried 6 times"):
        run(fake)


def test_vllm_without_echo_scores_prompts_in_its_other_way():
    [reply], _, paths = run(Fake(ignores=("echo",)), PROBE)
    assert (list(reply.logprobs), paths) == (VALUES, ("prefill", "decode"))


@pytest.mark.parametrize(
    ("dialect", "settings"), [("vllm", {}), ("sglang", {}), ("llama", {"echo": True})], ids=["vllm", "sglang", "asked"]
)
def test_prefill_drift_is_given_up_only_on_request(dialect, settings):
    fake = Fake(dialect, ignores=("echo", "prompt_logprobs", "/generate"))
    assert run(fake, Generate(PROMPT, 2), **settings)[2] == ("prefill", "decode")
    with pytest.raises(EngineError, match=r"echoed 1 log-probabilities.*echo=false"):
        run(fake, PROBE, **settings)
    assert run(fake, echo=False)[2] == ("decode",)
