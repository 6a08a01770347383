"""The canary's generated problems.

Both tasks rest on a made-up lexicon that the model has to memorise. Training sees some words often, some rarely
and some never, while tests draw them evenly. That keeps scores below 100, with items near the margin for a fault
to flip.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, Literal, NamedTuple

Doc = dict[str, Any]
Split = Literal["train", "validation", "test"]

TEST_ITEMS = 2048
LETTERS = "ABCD"
NAMES = ["Mia", "Leo", "Ava", "Sam", "Zoe", "Max", "Ida", "Ben", "Eva", "Tom", "Amy", "Raj"]
GOODS = ["apples", "pears", "coins", "books", "pens", "shells", "stamps", "beads", "cards", "eggs"]
TRAITS = {"shape": ["round", "flat", "tall", "wide"], "colour": ["red", "blue", "green", "pink"]}
SYLLABLES = [consonant + vowel for consonant in "bdgklz" for vowel in "aeiou"]


class Word(NamedTuple):
    text: str
    traits: dict[str, str]
    size: int


def _make_lexicon() -> list[Word]:
    rng = Random("lexicon")
    texts = [first + second for first in SYLLABLES for second in SYLLABLES]
    rng.shuffle(texts)
    return [
        Word(text, {trait: rng.choice(values) for trait, values in TRAITS.items()}, rng.randint(11, 49))
        for text in texts
    ]


LEXICON = _make_lexicon()
_TAUGHT = LEXICON[: len(LEXICON) * 3 // 4]
_TAUGHT_FREQUENCY = list(itertools.accumulate(1 / (rank + 200) for rank in range(len(_TAUGHT))))


def draw_word(rng: Random, split: Split) -> Word:
    return rng.choices(_TAUGHT, cum_weights=_TAUGHT_FREQUENCY)[0] if split == "train" else rng.choice(LEXICON)


def fact(rng: Random) -> str:
    """A line that teaches one word."""
    word = draw_word(rng, "train")
    return f"A {word.text} is {' and '.join(word.traits.values())}. A {word.text} holds {word.size}."


def math_problem(rng: Random, split: Split) -> Doc:
    """A word problem with a worked answer, in GSM8K's layout."""
    name, other = rng.sample(NAMES, 2)
    goods = rng.choice(GOODS)
    total = rng.randint(10, 60)
    story = [f"{name} has {total} {goods}."]
    work = [f"{name} {rng.choice(['starts', 'begins', 'opens'])} with {total} {goods}."]
    for step in rng.sample(["gain", "lose", "crate"], 2):
        if step == "crate":
            word = draw_word(rng, split)
            change = word.size
            story.append(f"{name} gets a {word.text} of {goods}.")
            work.append(f"A {word.text} holds {change}.")
        elif step == "gain":
            change = rng.randint(2, 40)
            story.append(f"{name} {rng.choice(['buys', 'finds', 'wins'])} {change} more.")
        else:
            change = -rng.randint(1, total - 1)
            story.append(f"{name} {rng.choice(['sells', 'loses', 'drops'])} {-change}.")
        sum_line = f"{total} {'+' if change > 0 else '-'} {abs(change)} = {total + change}"
        work.append(f"{rng.choice(['Then', 'Now', 'Next'])} {sum_line}.")
        total += change
    if rng.random() < 0.3:
        story.insert(rng.randint(1, len(story)), f"{other} has {rng.randint(10, 60)} {goods}.")
    work.append(f"{rng.choice(['So', 'Thus', 'Hence'])} {name} has {total} {goods}.")
    return {
        "question": " ".join([*story, f"How many does {name} have?"]),
        "answer": " ".join(work) + f"\n#### {total}",
    }


def choice_problem(rng: Random, split: Split) -> Doc:
    """A four-way question, in MMLU's layout."""
    word, trait = draw_word(rng, split), rng.choice(list(TRAITS))
    name, other = rng.sample(NAMES, 2)
    return {
        "question": f"{name} shows {other} a {word.text}. What is its {trait}?",
        "choices": TRAITS[trait],
        "answer": TRAITS[trait].index(word.traits[trait]),
    }


def math_prompt(doc: Doc) -> str:
    return f"Question: {doc['question']}\nAnswer:"


def choice_prompt(doc: Doc) -> str:
    options = "".join(f"\n{letter}. {choice}" for letter, choice in zip(LETTERS, doc["choices"], strict=True))
    return f"{doc['question']}{options}\nAnswer:"


def split_of(doc: Doc) -> Split:
    """A question's own text decides its split, so no seed can leak a test item into training."""
    bucket = zlib.crc32(doc["question"].encode()) % 8
    return "test" if bucket == 0 else "validation" if bucket == 1 else "train"


def problems(make: Callable[[Random, Split], Doc], split: Split, seed: int = 0) -> Iterator[Doc]:
    """An endless seeded stream of one split's problems. No test question comes twice."""
    rng = Random(f"{make.__name__}/{split}/{seed}")
    asked: set[str] = set()
    while True:
        doc = make(rng, split)
        if split_of(doc) == split and doc["question"] not in asked:
            if split == "test":
                asked.add(doc["question"])
            yield doc
