"""The task's problems: find what someone keeps, then recall a trait of it from the first canary's lexicon.

A quarter of the lexicon is never taught, which keeps the score below 100.
"""

from random import Random

from moeval.canary.chat.wording import NAMES
from moeval.canary.problems import TRAITS, Doc, Split, draw_word

TEST_ITEMS = 1024


def entry(name: str, word: str) -> str:
    return f"{name} keeps the {word}."


def lookup_problem(rng: Random, split: Split) -> Doc:
    kept = {name: draw_word(rng, split) for name in rng.sample(NAMES, rng.randint(2, 10))}
    name, trait = rng.choice(list(kept)), rng.choice(list(TRAITS))
    entries = " ".join(entry(keeper, word.text) for keeper, word in kept.items())
    return {
        "question": f"{entries} What {trait} is the one that {name} has?",
        "name": name,
        "word": kept[name].text,
        "trait": trait,
        "answer": kept[name].traits[trait],
    }


def prompt(doc: Doc) -> str:
    return f"{doc['question']}\nAnswer:"


def worked_answer(doc: Doc) -> str:
    return f"{entry(doc['name'], doc['word'])} Well, it is {doc['answer']}. That is all."
