"""A server with canary-chat's tokenizer and a model that costs nothing. It takes on one fault or one odd habit."""

import functools
import json
import re
import threading
import unicodedata
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from moeval import Server, Task, gate
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.gate.case import Case
from unit.engines.cases import UNUSED
from unit.engines.fake_server import TRTLLM_FIELDS, listening

MODEL = Model(name="canary-chat")
ENDS, BLOCK, BROKEN = (3, 2), 16, "\N{REPLACEMENT CHARACTER}"
DEFAULTS = {"temperature": 0.8, "top_p": 0.95, "top_k": 0, "min_p": 0.0}
# By name: the check that is run, and the kinds of cause that name it rightly. An `error` must say what is wrong.
FAULTS = {
    "top_k lost in a mixed batch": ("decoding", "top_k"),  # vllm#14301
    "greedy rows sample beside others": ("decoding", "neighbour"),  # vllm-ascend#16396
    "a neighbour's penalty": ("decoding", "neighbour"),  # vllm#5607
    "a neighbour's stop string": ("decoding", "early_end"),
    "one draw for every position": ("decoding", "temperature greedy_bias truncation repetition_penalty"),
    "min_p always on": ("decoding", "truncation"),  # llama.cpp#3841
    "top_k 50 always on": ("decoding", "truncation"),
    "temperature 1 is greedy": ("decoding", "greedy_bias temperature"),  # text-generation-inference#687
    "temperature applied twice": ("decoding", "temperature"),
    "temperature lost under a limit": ("decoding", "temperature"),
    "top_p stuck behind filtered lists": ("decoding", "top_p"),
    "top_p lost beside top_k": ("decoding", "top_p"),
    "top_p drops the crossing token": ("decoding", "truncation"),
    "top_k one too many": ("decoding", "top_k"),
    "the first token is greedy": ("decoding", "greedy_bias"),
    "lists are a position late": ("decoding", "greedy"),
    "a stop must lie in one token": ("decoding", "stop"),  # mlx-knife#68
    "only the first stop counts": ("decoding", "stop"),
    "stops match in the prompt": ("decoding", "early_end"),
    "a stop takes its whole token": ("decoding", "early_end stop"),  # SkyRL#778
    "a rejected draft ends the answer": ("decoding", "early_end"),  # vllm#41493
    "always says stop": ("decoding", "finish_reason"),
    "one token short": ("decoding", "error"),
    "a stream leaks the start of a stop": ("chat", "stream"),  # vllm#3574
    "a stream loses held text": ("chat", "stream"),  # koboldcpp#1031
    "a stream loses its last chunk": ("chat", "stream"),
    "a stream breaks characters": ("chat", "stream"),  # dynamo#12630
    "a chat's stream repeats a chunk": ("chat", "stream"),  # sglang#31598
    "whole text loses spaces": ("chat", "detokenizer"),  # turbo-fieldfare#118
    "chats come back empty": ("chat", "detokenizer stream"),
    "chat ignores stops": ("chat", "stop"),
    "chat ignores an end token": ("chat", "end_token"),
    "chat ignores the sampling fields": ("chat", "chat_sampling"),
    "messages are stripped": ("chat", "template"),
    "text is normalised": ("chat", "template"),
    "long chats lose their first turns": ("chat", "template"),
    "tool arguments are encoded twice": ("chat", "template"),  # d-inference#250
    "tools are escaped to ASCII": ("chat", "template"),
    "a block's hash ignores its parent": ("consistency", "cached"),  # openvino.genai#3722
    "generated blocks are cached wrong": ("consistency", "cached"),  # mini-sglang#142
}
# By name, the checks that it bears on.
HABITS = {
    "plain": ("chat", "decoding", "consistency"),
    "kernels by batch shape": ("chat", "decoding", "consistency"),
    "no token ids": ("chat", "decoding"),
    "refuses unknown fields": ("chat", "decoding"),
    "a gateway drops unknown fields": ("chat", "decoding", "consistency"),
    "one seed for every request": ("chat", "decoding"),  # as llama-server with --seed
    "lists after temperature": ("chat", "decoding"),
    "lists after every filter": ("chat", "decoding"),
    "temperature last": ("chat", "decoding"),
    "ties kept at a limit": ("chat", "decoding"),
    "rounded to two decimals": ("chat", "decoding"),
    "stop strings stay in the text": ("chat", "decoding"),
    "chunks are merged": ("chat",),
    "a reasoning parser strips answers": ("chat",),
}


@functools.cache
def tokenizer():
    return Checkpoint(MODEL).tokenizer


@functools.cache
def spelt(token):
    return tokenizer().decode([token])


@functools.cache
def table():
    """Rows of logits that fall with rank. An end token leads one row in 40."""
    rng = np.random.default_rng(0)
    words = [token for token in range(8, 1020) if re.fullmatch(" [A-Za-z]+", spelt(token))]
    rows = np.full((509, len(tokenizer())), -30.0)
    for at, row in enumerate(rows):
        row[rng.permutation(words)] = -rng.uniform(1.3, 2.5) * np.log(np.arange(len(words)) + 1.0)
        row[ENDS[at // 40 % 2]] = -6 if at % 40 else 3
    return np.round(rows * 16) / 16


def logits_after(context):
    """Any change of the context picks another row. Text that is not ASCII is copied, as real models copy it."""
    row = table()[hash(context) % len(table())]
    if any(BROKEN in spelt(token) for token in context[-24:]):
        for at in range(len(context) - 4, 0, -1):
            if context[at : at + 3] == context[-3:]:
                return row + 42 * (np.arange(len(row)) == context[at + 3])
    return row


def normalised(logits):
    return logits - np.log(np.exp(logits - logits.max()).sum()) - logits.max()


@dataclass
class Zoo:
    quirk: str = "plain"
    seed: int = 0
    key = tamper = None
    recent: deque = field(default_factory=lambda: deque(maxlen=3))  # stands for the rest of the batch
    blocks: dict = field(default_factory=dict)

    def __post_init__(self):
        self.rng, self.lock = np.random.default_rng(self.seed), threading.Lock()

    def has(self, *quirks):
        assert {*FAULTS, *HABITS}.issuperset(quirks)
        return self.quirk in quirks

    def get(self, path):
        return 200, {"data": [{"id": "zoo", "max_model_len": 4096}]}

    def post(self, path, body):
        known = {*TRTLLM_FIELDS, "messages", "tools", "top_logprobs", "chat_template_kwargs", "logit_bias"}
        if self.has("refuses unknown fields") and set(body) - known - {"stream_options"}:
            return 400, {"message": "Extra inputs are not permitted"}
        if self.has("a gateway drops unknown fields"):
            body = {name: value for name, value in body.items() if name in known}
        if not path.startswith("/v1"):
            return 404, {}
        with self.lock:
            answer = Answer(self, body)
            self.recent.append(body)
        return 200, answer.streamed() if body.get("stream") else answer.whole()

    def prompt(self, body):
        if "messages" not in body:
            return tuple(self.encoded(body["prompt"], True) if isinstance(body["prompt"], str) else body["prompt"])
        messages = json.loads(json.dumps(body["messages"]))
        for message in messages:
            if self.has("messages are stripped"):
                message["content"] = message["content"].strip()
            for call in message.get("tool_calls", ()) if self.has("tool arguments are encoded twice") else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        options = {"tools": body.get("tools"), "add_generation_prompt": True} | body.get("chat_template_kwargs", {})
        text = tokenizer().apply_chat_template(messages, tokenize=False, **options)
        for tool in body.get("tools", ()) if self.has("tools are escaped to ASCII") else ():
            text = text.replace(json.dumps(tool, ensure_ascii=False), json.dumps(tool))
        if len(tokens := self.encoded(text, False)) > 2048 and self.has("long chats lose their first turns"):
            return self.prompt(body | {"messages": messages[2:]})
        return tuple(tokens)

    def encoded(self, text, special):
        text = unicodedata.normalize("NFKC", text) if self.has("text is normalised") else text
        return tokenizer().encode(text, add_special_tokens=special)

    def _keys(self, tokens, salt):
        for end in range(BLOCK, len(tokens), BLOCK):
            start = end - BLOCK if self.has("a block's hash ignores its parent") else 0
            yield end, (salt, end, hash(tokens[start:end]))

    def reused(self, prompt, salt):
        """The count of cached tokens, and whether any of them is wrong."""
        count, wrong = 0, False
        for end, key in self._keys(prompt, salt):
            if key not in self.blocks:
                break
            count, wrong = end, wrong or self.blocks[key] != hash(prompt[:end])
        return count, wrong

    def keep(self, prompt, tokens, salt):
        for end, key in self._keys(prompt + tokens, salt):
            spoilt = end > len(prompt) and self.has("generated blocks are cached wrong")
            self.blocks.setdefault(key, None if spoilt else hash((prompt + tokens)[:end]))


class Answer:
    def __init__(self, zoo, body):
        self.zoo, self.has, self.body, self.chat = zoo, zoo.has, body, "messages" in body
        self.prompt, self.tokens, self.lists, self.reason = zoo.prompt(body), (), [], "length"
        self.listed = (body.get("top_logprobs") if self.chat else body.get("logprobs")) or 0
        self.cached, self.spoilt = zoo.reused(self.prompt, body.get("cache_salt"))
        self.rng = np.random.default_rng(0) if self.has("one seed for every request") else zoo.rng
        self.frozen, self.asked, self.stops = self.rng.gumbel(size=len(tokenizer())), self._settings(), self._stops()
        ends = ENDS[:1] if self.chat and self.has("chat ignores an end token") else ENDS
        while self.reason == "length" and len(self.tokens) < self._most():
            self._step()
            drafted_end = self.has("a rejected draft ends the answer") and self.tokens[1:] and self.tokens[-1] % 50 == 0
            if self.tokens[-1] in ends or self._stopped() or drafted_end:
                self.reason = "stop"
        self.reason = "stop" if self.has("always says stop") else self.reason
        zoo.keep(self.prompt, self.tokens, body.get("cache_salt"))

    def _most(self):
        return self.body["max_tokens"] - (self.has("one token short") and self.body["max_tokens"] > 8)

    def _settings(self):
        others, has = self.zoo.recent, self.has
        asked = DEFAULTS | self.body | (DEFAULTS if self.chat and has("chat ignores the sampling fields") else {})
        sampled = [other for other in others if other.get("temperature")]
        limited = asked["top_k"] > 0 or asked["top_p"] < 1
        for applies, change in (
            (has("top_k lost in a mixed batch") and any(o.get("top_k", 0) < 1 for o in sampled), {"top_k": 0}),
            (has("greedy rows sample beside others") and sampled and not asked["temperature"], DEFAULTS),
            (has("a neighbour's penalty") and any(o.get("presence_penalty") for o in others), {"presence_penalty": 2}),
            (has("min_p always on"), {"min_p": 0.05}),
            (has("top_k 50 always on") and asked["top_k"] < 1, {"top_k": 50}),
            (has("temperature 1 is greedy") and asked["temperature"] == 1 and not limited, {"temperature": 0}),
            (has("temperature applied twice"), {"temperature": asked["temperature"] ** 2}),
            (has("temperature lost under a limit") and asked["temperature"] and asked["top_k"] > 0, {"temperature": 1}),
            (has("top_p stuck behind filtered lists"), {"top_p": 0.95}),
            (has("top_p lost beside top_k") and asked["top_k"] > 0, {"top_p": 1}),
            (has("top_k one too many") and asked["top_k"] > 1, {"top_k": asked["top_k"] + 1}),
        ):
            asked |= change if applies else {}
        return asked

    def _stops(self):
        stops = list(self.body.get("stop", ()))
        if self.has("a neighbour's stop string") and not stops:
            return [stop for other in self.zoo.recent for stop in other.get("stop", ())]
        if self.chat and self.has("chat ignores stops"):
            return []
        return stops[:1] if self.has("only the first stop counts") else stops

    def _stopped(self):
        seen = self.tokens[-1:] if self.has("a stop must lie in one token") else self.tokens
        seen = self.prompt[-8:] + seen if self.has("stops match in the prompt") else seen
        return bool(self.stops) and any(stop in tokenizer().decode(seen) for stop in self.stops)

    def _step(self):
        context = self.prompt + self.tokens
        logits = logits_after(context)
        if spread := 0.03 * self.has("kernels by batch shape") + self.spoilt:
            logits = logits + spread * self.zoo.rng.standard_normal(len(logits))
        shown, logits = normalised(logits), self._biased(logits, context)
        if not (heat := self.asked["temperature"]) or (self.has("the first token is greedy") and not self.tokens):
            token = int(logits.argmax())
        else:
            kept = np.where(self._kept(logits if self.has("temperature last") else logits / heat), logits / heat, -1e4)
            noise = self.frozen if self.has("one draw for every position") else self.rng.gumbel(size=len(kept))
            token = int((kept + noise).argmax())
            shown = normalised(logits / heat) if self.has("lists after temperature") else shown
            shown = (
                normalised(kept) if self.has("lists after every filter", "top_p stuck behind filtered lists") else shown
            )
        if self.has("lists are a position late") and self.tokens:
            shown = normalised(logits_after(context[:-1]))
        shown = shown.round(2) if self.has("rounded to two decimals") else shown
        top = sorted(np.argpartition(-shown, self.listed)[: self.listed].tolist(), key=lambda each: -shown[each])
        self.tokens += (token,)
        self.lists.append([(each, shown[each]) for each in (token, *top)])

    def _biased(self, logits, context):
        logits, asked = logits.copy(), self.asked
        logits[list(set(context))] -= asked.get("presence_penalty", 0)
        for token, count in Counter(self.tokens).items() if asked.get("frequency_penalty") else ():
            logits[token] -= count * asked["frequency_penalty"]
        for token, bias in asked.get("logit_bias", {}).items():
            logits[int(token)] += bias
        return logits

    def _kept(self, logits):
        top_k, top_p, kept = max(self.asked["top_k"], 0), self.asked["top_p"], np.zeros(len(logits), bool)
        if top_p == 1 and not top_k and not self.asked["min_p"]:
            return ~kept
        order = np.argsort(-logits)[: top_k or None]
        chances = np.exp(normalised(logits[order]))
        count = np.searchsorted(chances.cumsum(), top_p) + (not self.has("top_p drops the crossing token"))
        count = min(max(count, 1) if top_p < 1 else len(order), (chances >= self.asked["min_p"] * chances[0]).sum())
        kept[order[:count]] = True
        return logits >= logits[order[count - 1]] if self.has("ties kept at a limit") else kept

    def _text(self, count):
        """What the first `count` tokens spell, up to any stop string."""
        tokens = self.tokens[:count]
        text = tokenizer().decode(tokens, skip_special_tokens=self.body.get("skip_special_tokens", True))
        if self.reason != "stop" or not (found := [(text.index(s), s) for s in self.stops if s in text]):
            return text
        at, stop = min(found)
        if self.has("a stop takes its whole token"):
            return next(t for n in range(count, -1, -1) if len(t := tokenizer().decode(tokens[:n])) <= at)
        return text[: at + len(stop) * self.has("stop strings stay in the text")]

    def _choice(self, text, read, key):
        ids = self.body.get("return_token_ids") and not self.has("no token ids")
        by_id = self.body.get("return_tokens_as_token_ids") and not self.has("no token ids")
        name = "token_id:{}".format if by_id else spelt
        choice = {key: {"content": "" if self.has("chats come back empty") else text}} if self.chat else {"text": text}
        if self.chat and self.has("a reasoning parser strips answers"):
            choice = {key: {"reasoning_content": text if key == "delta" else text.strip(), "content": None}}
        choice |= {"token_ids": self.tokens[read], "prompt_token_ids": self.prompt} if ids else {}
        if self.body.get("logprobs") and self.chat:
            rows = [[{"token": name(token), "logprob": value} for token, value in row] for row in self.lists[read]]
            choice["logprobs"] = {"content": [own | {"top_logprobs": top} for own, *top in rows]}
        elif self.body.get("logprobs"):
            choice["logprobs"] = {
                "tokens": [name(token) for token in self.tokens[read]],
                "token_logprobs": [row[0][1] for row in self.lists[read]],
                "top_logprobs": [{name(token): value for token, value in row} for row in self.lists[read]],
            }
        return choice

    def _usage(self):
        counts = {"prompt_tokens": len(self.prompt), "completion_tokens": len(self.tokens)}
        return counts | {"prompt_tokens_details": {"cached_tokens": self.cached}}

    def whole(self):
        text = self._text(len(self.tokens))
        text = text.replace(" t", "t").replace(" s", "s") if self.has("whole text loses spaces") else text
        choice = self._choice(text, slice(None), "message") | {"finish_reason": self.reason}
        return {"choices": [choice], "usage": self._usage()}

    def streamed(self):
        choices, sent, total = [], 0, len(self.tokens)
        for start in range(0, total, step := 3 if self.has("chunks are merged") else 1):
            text, last = self._text(start + step), start + step >= total
            text = text if last or self.has("a stream breaks characters") else text.rstrip(BROKEN)
            held = max((n for stop in self.stops for n in range(len(stop)) if text.endswith(stop[:n])), default=0)
            held *= not (self.has("a stream leaks the start of a stop") or last)
            held += len(text) - sent if last and self._ends_in_a_partial_stop(text) else 0
            piece = text[sent : len(text) - held]
            sent += len(piece)
            piece *= 1 + (self.chat and start == 5 and self.has("a chat's stream repeats a chunk"))
            choices.append(self._choice(piece, slice(start, start + step), "delta"))
        choices = choices[:-1] if self.has("a stream loses its last chunk") else choices
        choices.append(self._choice("", slice(0), "delta") | {"finish_reason": self.reason})
        events = [{"choices": [choice]} for choice in choices]
        events += [{"choices": [], "usage": self._usage()}] * ("stream_options" in self.body)
        return "".join(f": ping\n\ndata: {event}\n\n" for event in [*map(json.dumps, events), "[DONE]"]).encode()

    def _ends_in_a_partial_stop(self, text):
        partial = any(text.endswith(stop[:n]) for stop in self.stops for n in range(1, len(stop)))
        return partial and self.has("a stream loses held text")


def checked(quirk, check, seed=0, concurrency=4, zoo=Zoo, **settings):
    with listening(zoo(quirk, seed)) as url:
        engine, tasks = (
            Server(url=url, concurrency=concurrency, echo=False, **settings),
            (Task("canary_lookup", samples=1),),
        )
        return gate.check(Case(MODEL, engine, tasks, references=UNUSED, no_reference=True, checks=(check,)))
