"""Models that say what a test tells them to, on tokenizers whose names for tokens collide."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from moeval.engines.checkpoint import Checkpoint, Model

_ENDS = ["<eos>", "<eot>"]


def byte_level():
    """As Granite's: the byte 0xA7 is a token, and so is the character §, which is 0xA7 in latin-1."""
    pieces = [*_ENDS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Â§"]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [("Â", "§")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


def sentence_piece():
    """As Llama's: "▁A" and "A" both decode to "A"."""
    pieces = [*_ENDS, "▁", *"12345,:abcdefghijklmnopqrstuvwxyzABCD", "▁A", "▁B", "▁C", "▁D"]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


class Scripted:
    """After `prompt`, each position has the probabilities that `script` gives it, by piece."""

    def __init__(self, tokenizer, folder, *script):
        self.TOKENIZER, self.script = tokenizer, script
        self.ENDS = self.ids(*_ENDS)
        self.prompt = self.ids("1") * 40
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_ENDS[0]).save_pretrained(folder)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": self.ENDS}))
        self.checkpoint = Checkpoint(Model(name="scripted", path=folder))

    def ids(self, *pieces):
        return tuple(map(self.TOKENIZER.token_to_id, pieces))

    def decode(self, tokens):
        return self.TOKENIZER.decode(list(tokens), skip_special_tokens=False)

    def logprobs(self, context, noise=0.0):
        at = len(context) - len(self.prompt)
        given = self.script[at] if 0 <= at < len(self.script) else {"2": 0.9}
        row = np.full(self.TOKENIZER.get_vocab_size(), -30.0)
        row[list(self.ids(*"abcdefghijklmnopqrstuvwxyz"))] = -10 - np.arange(26) / 10
        row[list(self.ids(*given))] = np.log(list(given.values()))
        return row
