"""What the checks of generated answers read, and what each of their parts reports."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from moeval.formats.causes import Cause
from moeval.formats.requests import Generate, Reply, Tokens
from moeval.formats.result import StatedFinding
from moeval.util.schema import Frozen
from moeval.verdict.check import Round

LISTED = 20  # tokens at each position, which is vLLM's limit
SHOWN = 3  # examples under a failure


class Position(NamedTuple):
    context: Tokens
    token: int
    logprob: float
    top: Mapping[int, float]


class Answer(NamedTuple):
    label: str
    request: Generate
    reply: Reply

    def positions(self) -> Iterator[Position]:
        """Those for which the engine listed alternatives."""
        reply = self.reply
        for at, top in enumerate(reply.top):
            if top:
                yield Position(self.request.prompt + reply.tokens[:at], reply.tokens[at], reply.logprobs[at], top)


class Report(Frozen):
    findings: list[StatedFinding] = []
    causes: list[Cause] = []
    notes: list[str] = []

    @staticmethod
    def of(label: str, text: str, causes: Sequence[Cause], details: Sequence[str], *, could_fail: bool) -> "Report":
        finding = StatedFinding(
            label=label, text=text, failed=bool(causes), could_fail=could_fail or bool(causes), details=list(details)
        )
        return Report(findings=[finding], causes=list(causes))

    @staticmethod
    def joined(reports: Sequence["Report"]) -> "Report":
        return Report(**{name: [x for each in reports for x in getattr(each, name)] for name in Report.model_fields})


def answered(labelled: Iterable[tuple[str, Generate]]) -> Generator[Round, list[Reply], list[Answer]]:
    requests = list(labelled)
    replies = (yield Round(requests)) if requests else []
    return [Answer(*pair, reply) for pair, reply in zip(requests, replies, strict=True)]
