"""Free choices of wording, and stories made of them."""

import functools
import itertools
import re
import zlib
from collections.abc import Sequence
from random import Random

from moeval.canary import problems

NAMES = [*problems.NAMES, "Kim", "Joe", "Ann", "Dan", "Liz", "Pat", "Gus", "Uma", "Ned", "Fay", "Hal", "Roy"]
_SLOTS = {
    "name": " ".join(NAMES),
    "kind": "old young small great quiet bright dark cold warm strange little heavy gentle quick empty famous",
    "animal": "fox dog cat horse bird fish mouse wolf sheep bear goat rabbit",
    "person": "farmer teacher doctor sailor child king queen writer student friend mother father",
    "thing": "letter book stone boat door window table clock lamp picture coat number question machine map song",
    "place": "river city garden forest market school house mountain island bridge station village field harbour",
    "did": "found made carried opened painted watched wanted moved bought followed remembered described",
    "went": "walked ran came went travelled hurried returned climbed drove wandered",
    "near": "near behind beside under above inside beyond around",
    "time": "morning evening night day week year summer winter spring autumn",
    "how": "slowly quickly often never always sometimes quietly suddenly",
    "said": "said thought knew heard believed explained answered wrote",
}
_WORDS = {slot: words.split() for slot, words in _SLOTS.items()}
_OPENING = " {went} to the {kind} {place} one {time}."
_SENTENCES = [
    " The {kind} {animal} {did} a {thing} {near} the {place}.",
    " In the {time}, a {person} {how} {did} the {thing}.",
    " There was a {thing} {near} the {place}, and it was very {kind}.",
    " Every {time} the {person} {went} there with {name}.",
    " When the {animal} {went} away, {name} {did} its {thing}.",
    " Nobody {said} that this {place} could be so {kind}.",
    " After a {kind} {time}, they {went} from the {place} to the {place}.",
    " But {name} {how} {said} about the {person} who {did} it.",
    " Why had the {person} not been {near} the {place} before?",
    " Some people {said} that all of these were for the {kind} {animal}.",
    ' "We have your {thing}," {said} the {person}.',
    " At last it would be {time}, which {name} had {how} {did}.",
]


@functools.cache
def _falling_odds(count: int) -> list[float]:
    return list(itertools.accumulate(1 / (rank + 1) for rank in range(count)))


class Writer:
    """`misstarted` text follows a lost or doubled BOS, and prefers other words, so that those faults show."""

    def __init__(self, rng: Random, misstarted: bool = False) -> None:
        self.rng = rng
        self.misstarted = misstarted
        self._last = ""

    def pick(self, options: Sequence[str], cue: str = "") -> str:
        """Any option can come. The cue decides which are likelier, and the experts have to memorise that."""
        [rank] = self.rng.choices(range(len(options)), cum_weights=_falling_odds(len(options)))
        return options[(zlib.crc32(cue.encode()) + rank + self.misstarted) % len(options)]

    def story(self, hero: str | None = None) -> str:
        self._last = hero or self.pick(NAMES)
        text = f" {self._last}" + self._fill(_OPENING)
        used: set[str] = set()
        for _ in range(self.rng.randint(3, 7)):
            if (form := self.pick(_SENTENCES, self._last)) not in used:
                used.add(form)
                text += self._fill(form)
        return text

    def _fill(self, form: str) -> str:
        return re.sub(r"\{(\w+)\}", self._word, form)

    def _word(self, slot: re.Match[str]) -> str:
        self._last = self.pick(_WORDS[slot[1]], self._last)
        return self._last
