"""A model that costs nothing, on the canary's vocabulary, and an engine of a user's own that serves it."""

import functools
from contextlib import nullcontext

import numpy as np
from tokenizers import Tokenizer

from moeval import Engine, EngineReport, Generate, Reply, canary

TOKENIZER = Tokenizer.from_file(str(canary.CHECKPOINT / "tokenizer.json"))
END = TOKENIZER.token_to_id("<eos>")
ENDS = (END,)
LETTERS = [TOKENIZER.encode(f" {letter}", add_special_tokens=False).ids[0] for letter in "ABCD"]
ASCII = [token for token in range(TOKENIZER.get_vocab_size()) if TOKENIZER.decode([token]).isascii()]


def decode(tokens):
    return TOKENIZER.decode(list(tokens), skip_special_tokens=False)


def logprobs(context, noise=0.0):
    """Any change to the context changes the distribution. `noise` is the spread of an error in the logits."""
    return _logprobs(abs(hash(tuple(context))), noise)


@functools.cache
def _logprobs(seed, noise):
    rng = np.random.default_rng(seed)
    logits = np.full(TOKENIZER.get_vocab_size(), -20.0)
    logits[ASCII] = rng.normal(0, 3, len(ASCII))
    logits[LETTERS] = rng.normal(7, 1, len(LETTERS))
    logits[END] += 4
    logits += rng.normal(0, noise, len(logits))
    return logits - np.logaddexp.reduce(logits)


class Toy(Engine):
    def open(self, checkpoint, *, strict, fault=None):
        return nullcontext(ToySession(self.settings.get("noise", 0.0)))


class ToySession:
    max_length = 1024

    def __init__(self, noise):
        self.noise = noise

    def report(self):
        return EngineReport(name="toy", device="cpu")

    def answer(self, requests, advance):
        return [self.generate(r) if isinstance(r, Generate) else self.score(r) for r in requests]

    def score(self, request):
        rows = [logprobs(request.prompt + request.tokens[:at], self.noise) for at in range(len(request.tokens))]
        values = tuple(float(row[token]) for row, token in zip(rows, request.tokens, strict=True))
        return Reply(tuple(int(row.argmax()) for row in rows), values)

    def generate(self, request):
        tokens, values = (), ()
        while len(tokens) < request.max_tokens:
            row = logprobs(request.prompt + tokens, self.noise)
            tokens, values = (*tokens, int(row.argmax())), (*values, float(row.max()))
            if not request.ignore_eos and (tokens[-1] == END or any(stop in decode(tokens) for stop in request.stop)):
                return Reply(tokens, values, "stop")
        return Reply(tokens, values, "length")
