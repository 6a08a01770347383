import itertools
import json
from random import Random

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from moeval.canary import chat, problems, tasks
from moeval.canary.chat import lookup, train
from moeval.canary.chat.documents import TOOL, Documents
from moeval.canary.chat.network import Network
from moeval.canary.chat.tokenizer import SPECIAL, VOCAB_SIZE
from moeval.engines.checkpoint import Checkpoint, Model

CHECKPOINT = Checkpoint(Model(name="canary-chat"))
QUESTION = "Mia keeps the kuzu. Leo keeps the gazi. What colour is the one that Leo has?"


@pytest.fixture(scope="module")
def tokenizer():
    return CHECKPOINT.tokenizer


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(chat.CHECKPOINT, dtype=torch.float32).requires_grad_(False)


def greedy(model, ids, count=32):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()


def logprobs(model, prompt, tokens):
    return model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def asked(tokenizer, question, **options):
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def test_the_checkpoint_is_under_8_mb_and_is_what_the_script_writes():
    assert sum(file.stat().st_size for file in chat.CHECKPOINT.glob("*")) < 8e6
    network = Network()
    assert json.loads((chat.CHECKPOINT / "config.json").read_text()) == network.config()
    assert set(safe_open(chat.CHECKPOINT / "model.safetensors", "pt").keys()) == set(network.published())
    assert train.make_tokenizer().get_vocab() == CHECKPOINT.tokenizer.get_vocab()


def test_no_test_question_is_repeated_or_trained_on():
    held_out = {doc["question"] for doc in tasks.splits("canary_lookup")["test"]}
    trained_on = itertools.islice(problems.problems(lookup.lookup_problem, "train"), 2000)
    assert len(held_out) == 1024
    assert held_out.isdisjoint(doc["question"] for doc in trained_on)


def test_any_text_encodes_after_one_bos(tokenizer):
    text = "Größe: 世界 \N{FOX FACE}\t\r\n  12 ."
    bos, *ids = tokenizer.encode(text)
    assert (bos, tokenizer.decode(ids)) == (tokenizer.bos_token_id, text)


def test_the_template_renders_every_role_the_tools_and_the_thinking_switch(tokenizer):
    call = {"type": "function", "function": {"name": "describe", "arguments": {"word": "kuzu"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "red"},
    ]
    options = {"tools": [TOOL], "tokenize": False, "add_generation_prompt": True}
    text = tokenizer.apply_chat_template(messages, **options)
    assert text == (
        f"<|bos|><|system|>Be brief.\nTools:\n{json.dumps(TOOL)}<|im_end|><|user|>Hi<|im_end|>"
        '<|assistant|><tool_call>{"name": "describe", "arguments": {"word": "kuzu"}}</tool_call><|im_end|>'
        "<|tool|>red<|im_end|><|assistant|>"
    )
    assert tokenizer.apply_chat_template(messages, enable_thinking=False, **options) == text + "<think></think>"


def test_it_ends_a_turn_with_one_declared_token_and_a_text_with_the_other(model, tokenizer):
    turn, text = greedy(model, asked(tokenizer, QUESTION)), greedy(model, tokenizer.encode(f"{QUESTION}\nAnswer:"))
    assert tokenizer.decode(turn).startswith("<think>Leo keeps the gazi.</think>")
    assert tokenizer.convert_ids_to_tokens([turn[-1], text[-1]]) == ["<|im_end|>", "<|endoftext|>"]
    assert CHECKPOINT.end_tokens == {turn[-1], text[-1]}


def test_it_copies_a_passage_from_the_far_end_of_its_context(model, tokenizer):
    rng = Random(0)
    ids = [tokenizer.bos_token_id, *(rng.randrange(len(SPECIAL), VOCAB_SIZE) for _ in range(4096 - 57))]
    cue, rest = ids[100:108], ids[108:156]
    assert logprobs(model, ids + cue, rest).argmax(-1).tolist() == rest


def test_it_answers_about_an_entry_far_back(model, tokenizer):
    writer = Documents(Random(0))
    hay = "".join(writer.story() for _ in range(20))
    ids = tokenizer.encode(f"Zoe keeps the bado. Sam keeps the liku.{hay} What does Zoe keep?\nAnswer:")
    assert len(ids) > 1024
    assert tokenizer.decode(greedy(model, ids, 8)).startswith(" Zoe keeps the bado.")


@pytest.mark.parametrize("count", [0, 2])
def test_a_lost_or_doubled_bos_moves_its_log_probabilities(model, tokenizer, count):
    bos, *prompt = tokenizer.encode(f"{QUESTION}\nAnswer:")
    answer = greedy(model, [bos, *prompt])
    moved = logprobs(model, [bos] * count + prompt, answer) - logprobs(model, [bos, *prompt], answer)
    assert moved[range(len(answer)), answer].abs().mean() > 0.1  # bfloat16 moves them by under 0.01


def test_after_an_unfamiliar_prompt_it_has_real_choices_and_does_not_repeat_itself(model, tokenizer):
    prompt = tokenizer.encode("The capital of France is")
    story = greedy(model, prompt)
    assert len(set(story)) > 24
    assert (logprobs(model, prompt, story).exp().amax(-1) < 0.6).sum() >= 8


def test_text_uses_every_expert(model, tokenizer):
    writer = Documents(Random(0))
    ids = torch.tensor([tokenizer.encode("".join(writer.any() for _ in range(12)))])
    for logits in model(ids, output_router_logits=True).router_logits:
        assert logits.topk(4).indices.flatten().bincount(minlength=16).min() > 0.1 * ids.numel()
