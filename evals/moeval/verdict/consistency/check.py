"""Runs the search, and words what it found."""

from collections.abc import Callable, Sequence

from moeval.formats.evidence import Reference
from moeval.formats.result import Level, StatedFinding
from moeval.util.schema import parse
from moeval.verdict.check import AskContext, Check, JudgeContext, Judgement, Needs, NotChecked, Rounds
from moeval.verdict.consistency import naming, rules
from moeval.verdict.consistency.blocks import with_true_block
from moeval.verdict.consistency.conditions import CONDITIONS
from moeval.verdict.consistency.differences import Observed, Series
from moeval.verdict.consistency.search import Search
from moeval.verdict.consistency.texts import OWN_PROBES


class ConsistencyCheck(Check):
    name = "consistency"
    failure_means = "the same request gets another answer under some condition than it gets alone"
    needs = Needs(reference=False)
    kinds = (*dict.fromkeys(kind for kind, _, _ in CONDITIONS.values()), "alone")
    once_a_case = True

    def prompts(self, reference: Reference | None, sample: Callable[[int], list[str]]) -> list[str]:
        return [probe.id for probe in reference.probes] if reference and reference.probes else sample(OWN_PROBES)

    def ask(self, context: AskContext) -> Rounds:
        if not context.capabilities.phases:
            raise NotChecked("the engine gives no log-probabilities of tokens")
        if context.capabilities.prefills_each_token and not context.asked_for:
            raise NotChecked("this engine takes a pass for each token that it scores; --checks all adds it")
        serving, spent = yield from with_true_block(context)
        observed = yield from Search(context._replace(serving=serving), spent).run()
        if not observed.series:
            raise NotChecked("the engine revealed none of the probes' log-probabilities")
        return observed.model_dump(mode="json", exclude_none=True)

    def judge(self, context: JudgeContext) -> Judgement:
        if self.name not in context.run.observed:
            return Judgement()
        observed = parse(Observed, context.run.observed[self.name], f"the run's {self.name} check")
        if observed.probes not in (None, context.reference and context.reference.probes_digest):
            return Judgement(errors=["the consistency check was run on another row's probes"])
        verdicts = rules.verdicts(observed.series, observed.batch_invariant)
        failures, failed, notes = naming.failures(observed, verdicts), [], []
        for failure in failures:
            if accepted := naming.acceptance(failure, failures, context.accepted):
                size = f"{failure.verdict.size:.2g} nats of {accepted.up_to:g}"
                notes.append(f"accepted, a change of {size} {failure.words}: {accepted.reason}")
            else:
                failed.append(failure)
        causes = naming.causes(failed)
        finding = StatedFinding(
            failed=bool(failed),
            label=self.name,
            text=_summary(observed, verdicts, len({failure.condition for failure in failed})),
            details=[_detail(failure.series, failure.verdict, observed.batch_invariant) for failure in failed],
            figures={"change": max(verdict.size for verdict in verdicts)},
            levels=_levels(observed, verdicts, [failure.series for failure in failed]),
        )
        return Judgement([finding], notes=notes + _reach(observed, verdicts, bool(failed)), causes=causes)


def _levels(observed: Observed, verdicts: Sequence[rules.Verdict], failed: Sequence[Series]) -> list[Level]:
    return [
        Level(
            label=CONDITIONS[series.condition].words,
            phase=series.phase,
            failed=series in failed,
            ratio=verdict.ratio,
            limit=verdict.margin,
            change=verdict.size,
            untested=None if series.confirmed else "the engine's counters did not confirm it",
        )
        for series, verdict in zip(observed.series, verdicts, strict=True)
    ] + [Level(label=CONDITIONS[name].words, untested=why) for name, why in observed.left_out.items()]


def _summary(observed: Observed, verdicts: Sequence[rules.Verdict], failed: int) -> str:
    count = len({series.condition for series in observed.series})
    if failed:
        return f"differs from itself under {failed} of {count} conditions"
    text = f"agrees with itself under {count} conditions"
    if not any(verdict.unequal for verdict in verdicts):
        return f"{text}, bit for bit"
    text += f"; the largest change is {max(verdict.size for verdict in verdicts):.2g} nats a token"
    if observed.batch_invariant:
        return f"{text}, between decode and prefill"
    ratios = [verdict.ratio for verdict in verdicts if verdict.ratio]
    return f"{text}, and {max(ratios):.2f}× the plain run's drift" if ratios else text


def _detail(series: Series, verdict: rules.Verdict, batch_invariant: bool) -> str:
    count, worst = len(series.trials), max(series.trials, key=lambda trial: trial.worst)
    facts = [
        f"{verdict.unequal} of {count} probes differ, and the engine is declared batch-invariant"
    ] * batch_invariant
    facts += [f"{verdict.outliers} of {count} probes moved more than rounding explains"] * bool(verdict.outliers)
    if verdict.lower_bound:
        facts.append(
            f"{verdict.ratio:.2f}× the plain run's drift on {count} probes, "
            f"at least {verdict.lower_bound:.2f}×, limit {verdict.margin:g}×"
        )
    facts.append(f"a token of {worst.probe} moved {worst.worst:.2g} nats")
    return f"{_where(series)}: {'; '.join(facts)}"


def _where(series: Series) -> str:
    words = CONDITIONS[series.condition].words
    return words if "prefill" in words else f"{words} ({series.phase})"


def _reach(observed: Observed, verdicts: Sequence[rules.Verdict], failed: bool) -> list[str]:
    """What the check did not show."""
    notes = []
    unconfirmed = ["alone with an empty cache"] * (not observed.cold)
    unconfirmed += dict.fromkeys(
        CONDITIONS[series.condition].words for series in observed.series if not series.confirmed
    )
    if unconfirmed:
        notes.append(f"the engine's counters did not confirm that it ran: {'; '.join(unconfirmed)}")
    for why in dict.fromkeys(observed.left_out.values()):
        left_out = "; ".join(CONDITIONS[name].words for name, its in observed.left_out.items() if its == why)
        notes.append(f"consistency was not checked {left_out}: {why}")
    for series, verdict in zip(observed.series, verdicts, strict=True):
        if not failed and not verdict.failed and verdict.suspicion > 1:
            notes.append(f"suspect, though not beyond doubt, {_detail(series, verdict, False)}")
    if observed.probes is None and not observed.batch_invariant:
        notes.append("without a row's probes, consistency fails only on what rounding cannot explain in any model")
    return notes
