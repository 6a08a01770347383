"""Counts one rank's audited rows, and keeps its first failures."""

import torch

from moeval.formats.audit import PARTS, Failure, Part, Tally

_FAILURES_KEPT = 3  # of each kind; a scale may be accepted up to a size, so every one of those is kept


class Tallies:
    def __init__(self, rank: int | None, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.parts = dict.fromkeys(PARTS, Tally())

    def count(self, part: Part, ratios: torch.Tensor) -> int:
        """The number of rows that are wrong."""
        values = ratios.cpu().numpy()
        wrong = int((values > 1).sum())
        self.parts[part] += Tally(audited=len(values), wrong=wrong, worst=float(values[values <= 1].max(initial=0)))
        return wrong

    def wants(self, part: Part, kind: str) -> bool:
        return sum(each.cause.kind == kind for each in self.parts[part].failures) < _FAILURES_KEPT

    def fail(self, part: Part, failure: Failure) -> None:
        if self.rank is not None:
            where = {"text": f"rank {self.rank}, {failure.cause.text}", "rank": self.rank, "ranks": self.ranks}
            failure = failure.model_copy(update={"cause": failure.cause.model_copy(update=where)})
        self.parts[part] += Tally(failures=[failure])
