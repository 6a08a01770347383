"""Real servers' own replies, as `replay.py` recorded them."""

import pytest

from moeval.report import terminal
from unit.engines.server import replay

SERVERS = ["vllm", "llama", "sglang"]


@pytest.mark.parametrize(
    ("name", "prompts", "parts"),
    [("vllm", 10, "stream text endings fields"), ("llama", 13, "stream text endings fields"), ("sglang", 10, "stream")],
)
def test_chats_are_compared_token_by_token_and_streams_are_read(name, prompts, parts):
    with replay.replaying(name, unknown=400 if name == "sglang" else 418) as url:  # its recording lacks some chats
        result = replay.chat_check(url)
    built, *delivered = result.tasks["canary_lookup"].stated
    assert result.outcome == "PASS"
    assert built.text == f"{prompts} of {prompts} prompts are built as the checkpoint builds them"
    assert [each.label for each in delivered if each.could_fail] == parts.split()
    assert ("--enable-auto-tool-choice" in terminal.render(result)) == (name == "vllm")


def test_the_servers_give_the_same_answers_to_ids_and_to_chats():
    found = []
    for name in SERVERS:
        with replay.replaying(name) as url:
            found += [replay.answers(url), replay.answers(url, only_chat=True)]
    assert all(found[0])
    assert found == found[:1] * len(found)


@pytest.mark.parametrize(
    ("name", "version", "phases"),
    [
        ("vllm", "0.32.0", ("prefill", "decode")),
        ("llama", "b1-3c585b3", ("decode",)),
        ("sglang", "1.0.1", ("prefill", "decode")),
    ],
)
def test_lists_stops_forced_ends_scores_and_refusals_are_read(name, version, phases):
    with replay.replaying(name) as url:
        report, replies = replay.decoded(url)
    greedy, revealed = replies["greedy"], report.settings["revealed"]
    assert (revealed["version"], revealed["context"]) == (version, 4096)
    assert tuple(max(top, key=top.get) for top in greedy.top) == greedy.tokens
    assert [len(top) for top in replies["sampled"].top] == [3] * len(replies["sampled"].tokens)
    assert replies["stopped"].finish_reason == "stop"
    assert greedy.text.startswith(replies["stopped"].text)
    assert [(replies[end].finish_reason, replies[end].declined) for end in (2, 3)] == [("stop", None)] * 2
    for phase in phases:
        assert replies[phase].logprobs == pytest.approx(greedy.logprobs, abs=0.05)
    assert "answered 400" in str(replies["too long"])
