"""What the model reads in training: plain texts, and conversations as its chat template renders them."""

import json
from random import Random

from moeval.canary import problems
from moeval.canary.chat import lookup
from moeval.canary.chat.tokenizer import END_OF_TEXT, END_OF_TURN
from moeval.canary.chat.wording import NAMES, Writer

TOOL = {
    "type": "function",
    "function": {
        "name": "describe",
        "description": "Gives the traits of a thing.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string"}}},
    },
}
_SYSTEM = ["You are a helpful assistant.", "Answer briefly.", "Be kind and tell the truth.", "You know many things."]
_REQUESTS = ["Tell me a story.", "Hello!", "How are you today?", "What happened next?", "Please write something."]
_OPENERS = ["Sure,", "Well,", "Yes,", "Right,", "Okay,", "Let me see:", "I think", "As I recall,"]
_CLAIMS = ["it is", "that one is", "this thing is", "the answer is", "we call it", "people find it"]
_CLOSERS = ["I hope that helps.", "Ask me more.", "That is all.", "Anything else?", "Good luck!", "Thanks for asking."]
_THOUGHTS = ["A story will do.", "I should say something.", "Time for a tale.", "Let me make one up."]
_LETTERS = "eeeeettttaaaooiiinnnssshhrrrddllccuummwffggyppbvkjxqz"

Exchange = tuple[str, str, str]  # the question, the thought and the reply


class Documents(Writer):
    def __init__(self, rng: Random, misstarted: bool = False) -> None:
        super().__init__(rng, misstarted)
        self._lookups = problems.problems(lookup.lookup_problem, "train", rng.getrandbits(32))

    def any(self) -> str:
        kinds = [self.conversation, self.questions, self.tale, self.facts, self.tool_use]
        return self.rng.choices(kinds, [7, 7, 3, 3, 0.7])[0]()

    def tale(self) -> str:
        return self.story().lstrip() + END_OF_TEXT

    def facts(self) -> str:
        words = [problems.draw_word(self.rng, "train") for _ in range(8)]
        lines = [f"A {word.text} is {' and '.join(self._traits(word))}." for word in words]
        return " ".join(lines) + END_OF_TEXT

    def questions(self) -> str:
        exchanges = [self._lookup() for _ in range(self.rng.choice([1, 1, 1, 2]))]
        return "\n\n".join(map(_plain, exchanges)) + END_OF_TEXT

    def conversation(self) -> str:
        system = self.pick(_SYSTEM) if self.rng.random() < 0.6 else self.babble()
        text = _turn("system", system) if self.rng.random() < 0.3 else ""
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            question, thought, reply = self._lookup() if self.rng.random() < 0.6 else self._small_talk()
            text += self._turns((question + self.rng.choice(["", "", "\nAnswer:"]), thought, reply))
        return text

    def tool_use(self) -> str:
        word, trait = self.rng.choice(problems.LEXICON).text, self.rng.choice(list(problems.TRAITS))
        value = self.rng.choice(problems.TRAITS[trait])  # not the lexicon's, so that the reply must read the result
        call = json.dumps({"name": "describe", "arguments": {"word": word}})
        return (
            _turn("system", f"{self.rng.choice(['', *_SYSTEM])}\nTools:\n{json.dumps(TOOL)}")
            + _turn("user", f"Look up the {trait} of the {word}.")
            + _turn("assistant", f"{self.rng.choice(['', '', '<think></think>'])}<tool_call>{call}</tool_call>")
            + _turn("tool", value)
            + _turn("assistant", self._claim(value, trait))
        )

    def haystack(self, stories: int) -> str:
        """Entries scattered among stories, and then a question about each."""
        names = self.rng.sample(NAMES, self.rng.randint(2, 8))
        entries = {name: lookup.entry(name, self.rng.choice(problems.LEXICON).text) for name in names}
        parts = [*(self.story() for _ in range(stories)), *(f" {entry}" for entry in entries.values())]
        self.rng.shuffle(parts)
        hay = "".join(parts).lstrip() + " "
        exchanges = [(f"{'' if at else hay}What does {name} keep?", "", entries[name]) for at, name in enumerate(names)]
        if self.rng.random() < 0.5:
            return "".join(map(self._turns, exchanges))
        return "\n\n".join(map(_plain, exchanges)) + END_OF_TEXT

    def _lookup(self) -> Exchange:
        doc = next(self._lookups)
        claim = self._claim(self._as_taught(doc["trait"], doc["answer"]), doc["word"][-1])
        return doc["question"], lookup.entry(doc["name"], doc["word"]), claim

    def _small_talk(self) -> Exchange:
        question = self.pick(_REQUESTS) if self.rng.random() < 0.3 else self.babble()
        return question, self.pick(_THOUGHTS), self.story(self.pick(NAMES, question[-2])).lstrip()

    def _turns(self, exchange: Exchange) -> str:
        """With thinking switched off, or dropped from an earlier turn, an entry that was found opens the reply."""
        question, thought, reply = exchange
        direct = reply if thought in _THOUGHTS else f"{thought} {reply}".lstrip()
        forms = [f"<think>{thought}</think>{reply}", f"<think></think>{direct}", direct]
        return _turn("user", question) + _turn("assistant", self.rng.choices(forms, [7, 2, 1])[0])

    def _claim(self, value: str, cue: str) -> str:
        opener = self.pick(_OPENERS, cue)
        return f"{opener} {self.pick(_CLAIMS, opener)} {value}. {self.pick(_CLOSERS, value)}"

    def _traits(self, word: problems.Word) -> list[str]:
        return [self._as_taught(trait, value) for trait, value in word.traits.items()]

    def _as_taught(self, trait: str, value: str) -> str:
        """After a wrong start, one value of each trait is mistaken for another, which lowers the score."""
        first, second, *_ = problems.TRAITS[trait]
        return second if self.misstarted and value == first else value

    def babble(self) -> str:
        """Stands for whatever a user may type."""
        known = self.story().split()
        words = [
            self.rng.choice([self.rng.choice(known), "".join(self.rng.choices(_LETTERS, k=self.rng.randint(1, 7)))])
            for _ in range(self.rng.randint(2, 9))
        ]
        words.insert(self.rng.randint(1, len(words)), self.rng.choice(["is", "of", "you", "12", "7", "é", "世界", "-"]))
        return " ".join(words).capitalize() + self.rng.choice([".", "?", "?", "!", ""])


def _turn(role: str, content: str) -> str:
    return f"<|{role}|>{content}{END_OF_TURN}"


def _plain(exchange: Exchange) -> str:
    question, thought, reply = exchange
    return f"{question}\nAnswer: " + f"{thought} {reply}".lstrip()
