import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from moeval.tasks.encoding import Encoder

KINDS = {
    "byte-level BPE": (models.BPE, trainers.BpeTrainer, pre_tokenizers.ByteLevel()),
    "BPE across spaces": (models.BPE, trainers.BpeTrainer, pre_tokenizers.Metaspace(split=False)),
    "unigram": (models.Unigram, trainers.UnigramTrainer, pre_tokenizers.Metaspace()),
}


def words(chance, count):
    return "".join(chance.choices(["a", "ab", "ba ", " ", "\n", "abc ", "1", "é", "====="], k=count))


def trained(kind, template):
    model, trainer, splitter = KINDS[kind]
    tokenizer, chance = Tokenizer(model()), random.Random(0)
    tokenizer.pre_tokenizer = splitter
    settings = trainer(vocab_size=120, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([words(chance, 60) for _ in range(60)], settings)
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>"])
def test_prompts_that_share_an_opening_get_the_tokens_that_each_would_get_alone(kind, template):
    encoder, chance = Encoder(trained(kind, template), None), random.Random(1)
    # A long run of one character is cut into tokens from its start, so its end cannot be encoded without the rest.
    openings = [words(chance, 200), "<s>" + words(chance, 200), *(words(chance, 99) + "=" * n for n in (301, 302)), ""]
    for opening in openings:
        texts = [opening + words(chance, chance.randrange(30)) for _ in range(20)]
        assert encoder.encode_prompts(texts) == [encoder.encode([text])[0] for text in texts]


def test_unrelated_prompts_get_one_bos_each_whether_or_not_their_text_has_it():
    encoder, chance = Encoder(trained("byte-level BPE", "<s> $A"), None), random.Random(2)
    texts = [chance.choice(["<s>", "", "", ""]) + words(chance, 9) for _ in range(300)]
    encoded = encoder.encode_prompts(texts)
    assert encoded == [encoder.encode([text])[0] for text in texts]
    assert {tokens.count(0) for tokens in encoded} == {1}
