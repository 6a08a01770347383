"""The acceptance check. A broken drafter changes no answer, so only the length of what is accepted shows it."""

import hashlib
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from moeval.formats.causes import Cause
from moeval.formats.evidence import Reference
from moeval.formats.requests import Generate
from moeval.formats.result import StatedFinding
from moeval.formats.serving import Counters
from moeval.formats.speculation import AcceptanceLength
from moeval.util.schema import Frozen, parse
from moeval.verdict.check import AskContext, Check, JudgeContext, Judgement, Needs, NotChecked, Round, Rounds

ALPHA = 1e-4
KEPT = 0.9  # of the row's gain over plain decoding; a smaller loss is no failure
_GROUPS, _TOGETHER, _TOKENS = 16, 2, 64
_STRANGERS = 1.25  # a server that generated this many times our tokens had other clients


class Observed(Frozen):
    measured: AcceptanceLength
    draft_tokens: int
    probes_drafted: bool


class AcceptanceCheck(Check):
    name = "acceptance"
    failure_means = "fewer of the drafter's tokens are accepted than should be"
    needs = Needs(reference=False)
    kinds = ("drafter",)

    def prompts(self, reference: Reference | None, sample: Callable[[int], list[str]]) -> list[str]:
        probes = list(dict.fromkeys(probe.id for probe in reference.probes)) if reference else []
        self._items = probes[: _GROUPS * _TOGETHER] or sample(_GROUPS * _TOGETHER)
        return self._items

    def ask(self, context: AskContext) -> Rounds:
        algorithm = context.precision.spec_dec_algo
        drafter = " on ".join(filter(None, [algorithm, context.serving.drafter]))
        # One task of a case is gated, so that the false-alarm rate is the case's: the first whose row has a value.
        gated = _held(context.reference, drafter) and context.memo.setdefault(self.name, context.task) == context.task
        if not (context.first or gated):
            return None
        if not algorithm:
            if context.asked_for:
                raise NotChecked("the case has no speculative decoding")
            return None
        first = before = context.counters()
        if "accepted_tokens" not in first:
            raise NotChecked("the engine does not count accepted drafts, so its probes may have met none")
        tokens = min(_TOKENS, context.max_length // 2)
        prompts = [(item, context.prompts[item][tokens - context.max_length :]) for item in sorted(self._items)]
        lengths = []
        for group in filter(None, (prompts[start::_GROUPS] for start in range(_GROUPS))):
            yield Round([(item, Generate(prompt, tokens)) for item, prompt in group])
            after = context.counters()
            lengths.append(_length(before, after, len(group)))
            before = after
        measured = AcceptanceLength(
            drafter=drafter,
            length=round(fmean(lengths), 2),
            prompts=hashlib.sha256(repr([tokens, *(list(prompt) for _, prompt in prompts)]).encode()).hexdigest()[:12],
            by_group=tuple(lengths),
        )
        drafted = after["draft_tokens"] - first["draft_tokens"]
        observed = Observed(measured=measured, draft_tokens=drafted, probes_drafted=bool(first.get("probe_drafts")))
        return observed.model_dump(mode="json")

    def judge(self, context: JudgeContext) -> Judgement:
        if (kept := context.run.observed.get(self.name)) is None:
            return Judgement()
        observed = parse(Observed, kept, "the run's acceptance length")
        now, row = observed.measured, _held(context.reference, observed.measured.drafter)
        text, figures = f"{now.length:.2f} tokens a decode step", {"length": now.length}
        notes = [] if observed.probes_drafted else ["no probe went through draft and verify with a draft accepted"]
        if row is None or (row.prompts, len(row.by_group)) != (now.prompts, len(now.by_group)):
            why = "the row's is for other prompts" if row else f"there is no row's value for {now.drafter}"
            notes.append(f"acceptance length is not gated: {why}; `moeval refresh --acceptance` records it")
            text += ", with no reference"
            finding = StatedFinding(label=self.name, failed=False, could_fail=False, text=text, figures=figures)
            return Judgement([finding], notes=notes)
        allowed = max((each.up_to for each in context.accepted if each.cause == "drafter"), default=0.0)
        failed = has_fallen([length + allowed for length in now.by_group], row.by_group)
        could_fail = has_fallen([1 + allowed] * len(row.by_group), row.by_group)
        text += f", reference {row.length:.2f}" + ("" if could_fail else "; accepting no draft would pass too")
        figures["reference"] = row.length
        finding = StatedFinding(label=self.name, failed=failed, could_fail=could_fail, text=text, figures=figures)
        what = "the drafter's tokens are accepted less often" if observed.draft_tokens else "no drafts are made"
        cause = Cause(
            kind="drafter",
            text=f"{what}: acceptance length fell from {row.length:.2f} to {now.length:.2f}, which costs speed",
            size=round(row.length - now.length, 2),
        )
        return Judgement([finding], notes=notes, causes=[cause] * failed)


def has_fallen(now: Sequence[float], before: Sequence[float]) -> bool:
    """Wilcoxon's exact signed-rank test, one-sided. Ties count for the engine, and a lower length never rescues it."""
    margins = np.array(now) - (1 + KEPT * (np.array(before) - 1))
    statistic = int(np.triu(margins[:, None] + margins >= 0).sum())
    chances = np.ones(1)
    for rank in range(1, len(margins) + 1):
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    return bool(chances[: statistic + 1].sum() <= ALPHA)


def _held(reference: Reference | None, drafter: str) -> AcceptanceLength | None:
    return (
        next((each for each in reference.row.acceptance_length if each.drafter == drafter), None) if reference else None
    )


def _length(before: Counters, after: Counters, requests: int) -> float:
    grown = {name: after[name] - before[name] for name in after.keys() & before.keys()}
    if "accepted_tokens" not in grown or grown["accepted_tokens"] < 0:
        raise NotChecked("the engine's counters were lost or reset meanwhile")
    tokens = grown["answer_tokens"]
    if grown.get("decoded_tokens", 0) > _STRANGERS * (tokens + 2 * requests):
        raise NotChecked("the server's counters include other clients' tokens")
    return round(max(tokens, 1) / max(tokens - grown["accepted_tokens"], 1), 2)
