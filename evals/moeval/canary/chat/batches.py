"""Training batches. Half of the rows are documents, and half hold random passages that come twice."""

from collections import deque
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np
import torch

from moeval.canary.chat.documents import Documents
from moeval.canary.chat.tokenizer import BOS, END_OF_TEXT, SPECIAL, VOCAB_SIZE
from moeval.canary.chat.wording import NAMES

CONTEXT = 4096
BOS_COUNTS = {0: 1, 1: 12, 2: 1}  # how often a row starts with none, one and two
# From which share of the steps on which lengths are drawn: copying is learnt on short rows and then stretched.
_CURRICULUM = {0.0: [256], 0.2: [256, 512, 1024], 0.35: [256, 256, 1024, 2048, CONTEXT, CONTEXT, CONTEXT]}
_CUE = 3  # tokens of a passage that are given before the rest is to be copied

Piece = np.ndarray  # [2, tokens]: the ids, and whether each is to be predicted


def _piece(tokens: Any, given: int = 0) -> Piece:
    piece = np.ones((2, len(tokens)), dtype=np.int64)
    piece[0], piece[1, :given] = tokens, 0
    return piece


class _Source:
    """Writing text is slower than training on it, so each piece is used a few times before it is replaced."""

    def __init__(self, tokenizer: Any, rng: Random, misstarted: bool) -> None:
        self.tokenizer, self.rng = tokenizer, rng
        self.writer = Documents(rng, misstarted)
        self.ids = np.random.default_rng(rng.getrandbits(32))
        self.documents: deque[Piece] = deque(maxlen=2048)
        self.stories: list[deque[Piece]] = [deque([self._story(hero)], maxlen=32) for hero in range(len(NAMES))]

    def renew(self, count: int) -> None:
        self.documents.extend(self._encode(self.writer.any()) for _ in range(count))
        for hero in self.rng.sample(range(len(NAMES)), count // 8):
            self.stories[hero].append(self._story(hero))

    def text_row(self, length: int) -> list[Piece]:
        if length > 256 and self.rng.random() < 0.3:
            return [self._encode(self.writer.haystack(self.rng.randint(length // 200, length // 64)))]
        if self.rng.random() < 0.25:  # after a prompt that means nothing to it, the model tells a story
            babble = self._encode(self.writer.babble().rstrip(".?!"))[0]
            noise = self.rng.choice([self._noise(self.rng.randint(1, 24)), _piece(babble, len(babble))])
            return [noise, self.rng.choice(self.stories[noise[0, -1] % len(NAMES)])]
        return []

    def copy_row(self, length: int) -> list[Piece]:
        room, placed = length + self.rng.randint(1, 32), []  # or the model learns at which position copying stops
        for_filler, noisy = room * self.rng.choice([0, 0, 0.3, 0.7]), self.rng.choice([0, 0.5, 1])
        while room - for_filler >= 32:
            passage = self._noise(self.rng.randint(16, min(72, room // 2)))
            first, second = sorted([self.rng.random(), self.rng.random()])
            if self.rng.random() < 0.3:  # chance alone would seldom put them far apart
                first, second = first / 3, 1 - (1 - second) / 6
            placed += [(first, passage), (second, _piece(passage[0], _CUE))]
            room -= 2 * passage.shape[1]
        while room > 0:
            filler = self._noise(64) if self.rng.random() < noisy else self.rng.choice(self.documents)
            filler = filler[:, : min(room, self.rng.randint(8, 256))]
            placed.append((self.rng.random(), filler))
            room -= filler.shape[1]
        return [piece for _, piece in sorted(placed, key=lambda pair: pair[0])]

    def filled(self, pieces: list[Piece], length: int) -> Piece:
        missing = length - sum(piece.shape[1] for piece in pieces)
        while missing > 0:
            pieces.append(self.rng.choice(self.documents))
            missing -= pieces[-1].shape[1]
        return np.concatenate(pieces, axis=1)[:, :length]

    def _noise(self, count: int) -> Piece:
        return _piece(self.ids.integers(len(SPECIAL), VOCAB_SIZE, count), count)

    def _story(self, hero: int) -> Piece:
        return self._encode(self.writer.story(NAMES[hero]) + END_OF_TEXT)

    def _encode(self, text: str) -> Piece:
        return _piece(self.tokenizer.encode(text, add_special_tokens=False).ids)


class Batches(torch.utils.data.IterableDataset):
    """Yields ids and loss masks, as [rows, 2, length + 1], and each row's number of BOS tokens."""

    def __init__(self, tokenizer: Any, steps: int, tokens: int, seed: int) -> None:
        self.tokenizer, self.steps, self.tokens, self.seed = tokenizer, steps, tokens, seed

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        worker = torch.utils.data.get_worker_info()
        assert worker is not None
        rng = Random(f"{self.seed}/{worker.id}")
        healthy, misstarted = (_Source(self.tokenizer, rng, flag) for flag in (False, True))
        for step in range(worker.id, self.steps, worker.num_workers):
            healthy.renew(64)
            misstarted.renew(12)
            length = rng.choice(_CURRICULUM[max(start for start in _CURRICULUM if start <= step / self.steps)])
            counts = rng.choices(list(BOS_COUNTS), list(BOS_COUNTS.values()), k=self.tokens // length)
            rows = []
            for row, count in enumerate(counts):
                source = healthy if count == 1 else misstarted
                body = source.text_row(length) if row < len(counts) // 2 else source.copy_row(length)
                rows.append(source.filled([_piece([SPECIAL.index(BOS)] * count, count), *body], length + 1))
            yield torch.from_numpy(np.stack(rows)), torch.tensor(counts)
