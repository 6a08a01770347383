"""Tokens that a server names alike, trims or leaves unlisted."""

import math

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from moeval import Generate, Score, Server
from moeval.engines.server.names import Names
from moeval.formats.run import UNKNOWN
from unit.engines.fake_server import Fake, listening
from unit.engines.scripted import Scripted, byte_level, sentence_piece

WITHOUT_IDS = ("detokenize", "include_stop_str_in_output")
LETTERS = ("▁A", "▁B", "▁C", "▁D")


def ask(model, dialect, *requests, **how):
    with listening(Fake(dialect, model=model, **how)) as url, Server(url=url).open(model.checkpoint) as session:
        return session.answer(requests, lambda count: None)


def forced(model, *pieces, decode=True, top=0):
    return Score(model.prompt, model.ids(*pieces), decode, probe=True, top=top)


@pytest.fixture
def fragments(tmp_path):
    """Says "ç§x". The second byte of ç is 0xA7, and § is likely in its place."""
    return Scripted(byte_level(), tmp_path, {"Ã": 0.9}, {"§": 0.7, "Â§": 0.2}, {"Â§": 0.8, "§": 0.1}, {"x": 0.6})


@pytest.mark.parametrize("decode", [False, True])
def test_sglang_reads_byte_fragments_exactly(fragments, decode):
    request = forced(fragments, "Ã", "§", "Â§", "x", decode=decode, top=2)
    [reply] = ask(fragments, "sglang", request)
    assert (reply.tokens, reply.unread) == (request.tokens, ())
    assert np.exp(reply.logprobs) == pytest.approx([0.9, 0.7, 0.8, 0.6])
    assert list(reply.top[1]) == list(fragments.ids("§", "Â§"))


@pytest.mark.parametrize("decode", [False, True])
def test_without_generate_a_fragment_is_not_taken_for_the_character(fragments, decode):
    request = forced(fragments, "Ã", "§", "Â§", "x", decode=decode, top=20)
    [reply] = ask(fragments, "sglang", request, ignores=("/generate",))
    assert reply.unread == ()
    assert np.exp(reply.logprobs) == pytest.approx([0.9, 0.7, 0.8, 0.6])
    for at in (1, 2):
        row = fragments.logprobs(request.prompt + request.tokens[:at])
        listed = {token: value for token, value in reply.top[at].items() if token != UNKNOWN}
        assert listed == {token: row[token] for token in listed}
        assert np.delete(row, list(listed)).max() <= max(reply.top[at].get(UNKNOWN, -99), min(listed.values()))


@pytest.mark.parametrize("ignores", [(), WITHOUT_IDS])
@pytest.mark.parametrize(
    "probabilities",
    [
        {"▁B": 0.5, "▁A": 0.3, "B": 0.1},
        {":": 0.4, "▁B": 0.3, "▁A": 0.2, "A": 0.05, "B": 0.01},
        {":": 0.4, "▁B": 0.3, "▁A": 0.2, "B": 0.01},
    ],
)
def test_a_less_likely_namesake_does_not_cost_a_letter_its_rank(tmp_path, probabilities, ignores):
    model = Scripted(sentence_piece(), tmp_path, probabilities)
    replies = ask(model, "trtllm", *(Score(model.prompt, (token,)) for token in model.ids(*LETTERS)), ignores=ignores)
    assert np.argsort([-reply.logprobs[0] for reply in replies])[:2].tolist() == [1, 0]


def test_a_chosen_tokened_namesake_does_not_lend_a_letter_its_value(tmp_path):
    model = Scripted(sentence_piece(), tmp_path, {"A": 0.5, "▁B": 0.3, "▁A": 0.1})
    replies = ask(model, "trtllm", *(Score(model.prompt, (token,)) for token in model.ids(*LETTERS)))
    assert np.argmax([reply.logprobs[0] for reply in replies]) == 1


@pytest.mark.parametrize(("ignores", "unread"), [((), ()), (WITHOUT_IDS, (1,))])
def test_a_namesake_of_the_forced_token_is_not_taken_for_it(tmp_path, ignores, unread):
    model = Scripted(sentence_piece(), tmp_path, {"x": 0.9}, {"A": 0.6, "▁A": 0.3}, {"y": 0.8})
    [reply] = ask(model, "trtllm", forced(model, "x", "▁A", "y"), ignores=ignores)
    assert reply.unread == unread
    assert np.delete(np.exp(reply.logprobs), unread) == pytest.approx(np.delete([0.9, 0.3, 0.8], unread))


def test_namesakes_are_listed_under_no_id_at_the_most_that_they_can_be(tmp_path):
    model = Scripted(sentence_piece(), tmp_path, {"x": 0.4, "y": 0.3, "▁A": 0.2, "z": 0.05, "A": 0.01})
    [reply] = ask(model, "trtllm", forced(model, "x", top=20))
    assert not set(model.ids("A", "▁A")) & set(reply.top[0])
    assert reply.top[0][UNKNOWN] == math.log(0.3)


@pytest.mark.parametrize(("ignores", "unread"), [((), ()), (WITHOUT_IDS, (0, 2))])
def test_a_second_end_token_is_followed_through(tmp_path, ignores, unread):
    model = Scripted(sentence_piece(), tmp_path, {"<eot>": 0.9}, {"x": 0.8}, {"<eot>": 0.7}, {"y": 0.6})
    request = forced(model, "<eot>", "x", "<eot>", "y")
    [reply] = ask(model, "trtllm", request, ignores=ignores)
    assert (reply.tokens, reply.unread) == (request.tokens, unread)
    assert np.delete(np.exp(reply.logprobs), unread) == pytest.approx(np.delete([0.9, 0.8, 0.7, 0.6], unread))


def test_probes_are_recorded_through_a_second_end_token(tmp_path):
    model = Scripted(sentence_piece(), tmp_path, {"▁A": 0.9}, {"<eot>": 0.8}, {"y": 0.7})
    [reply] = ask(model, "trtllm", Generate(model.prompt, 3, ignore_eos=True))
    assert reply.tokens == model.ids("▁A", "<eot>", "y")


@pytest.mark.parametrize("ignores", [(), WITHOUT_IDS])
def test_an_end_token_out_of_place_is_the_pick_though_it_is_trimmed(tmp_path, ignores):
    model = Scripted(sentence_piece(), tmp_path, {"x": 0.9}, {"<eot>": 0.9})
    [reply] = ask(model, "trtllm", forced(model, "x", "y"), ignores=ignores)
    assert reply.tokens == model.ids("x", "<eot>")


def test_with_one_token_listed_its_value_is_not_taken_for_the_forced_ones(tmp_path):
    model = Scripted(sentence_piece(), tmp_path, {"x": 0.95, "y": 0.01}, {"x": 0.4, "y": 0.39})
    [reply] = ask(model, "llama", forced(model, "y", "y"), most_listed=1)
    assert reply.logprobs[0] == pytest.approx(math.log(0.05))
    assert (reply.tokens, reply.unread) == (model.ids("x", "x"), (1,))


def test_a_sentence_piece_token_is_known_with_its_space_too():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=sentence_piece())
    assert Names(tokenizer).ids(" A") == (tokenizer.convert_tokens_to_ids("▁A"),)
