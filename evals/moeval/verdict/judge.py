"""Judges one task's run by the checks that were chosen."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from moeval.formats.causes import Accepted, Cause
from moeval.formats.evidence import Reference
from moeval.formats.result import Outcome, TaskResult
from moeval.formats.run import TaskRun
from moeval.verdict import accepting, selection
from moeval.verdict.check import Check, JudgeContext
from moeval.verdict.comparable import incomparable, scored_differently, unchecked_key
from moeval.verdict.score import wilson_interval


def judge(
    run: TaskRun,
    reference: Reference | None,
    *,
    checks: Collection[str] | None = None,
    tasks_in_case: int = 1,
    by_item: bool = False,
    decode: Callable[[list[int]], str] | None = None,
    accept: Sequence[Accepted] = (),
    memo: dict[Any, Any] | None = None,
) -> TaskResult:
    fields = _measurement(run) | {"reference": reference and reference.location, "not_checked": run.not_checked}
    if reference and (reason := incomparable(run.items, [], reference) or scored_differently(run.items, reference)):
        return TaskResult(outcome=Outcome.NOT_COMPARABLE, notes=[reason], **fields)
    chosen = selection.chosen([selection.DEFAULT] if checks is None else checks, reference)
    accepted = list({each.cause: each for each in (*accepting.of_row(reference), *accept)}.values())
    names = [check.name for check in chosen]
    context = JudgeContext(run, reference, names, tasks_in_case, by_item, decode, accepted, memo=memo)
    usable = [check for check in chosen if check.name not in run.not_checked]
    judgements = [check.judge(context) for check in usable]
    for judgement in judgements:
        fields |= judgement.fields
    named = [(check, cause) for check, each in zip(usable, judgements, strict=True) for cause in each.causes]
    fields["causes"] = _in_order(named)
    fields["failed_checks"] = [check.name for check, each in zip(usable, judgements, strict=True) if each.failed]
    result = TaskResult(outcome=Outcome.ERROR, stated=[f for each in judgements for f in each.stated], **fields)
    if errors := [error for judgement in judgements for error in judgement.errors]:
        return result.model_copy(update={"notes": errors})

    # Without a reference a check can show that an engine is wrong, and not that it is right. So it passes a task only
    # if there is a row and nothing else was asked for.
    decides = reference is not None and not any(check.needs.reference for check in chosen)
    pairs = () if decides else zip(usable, judgements, strict=True)
    alone = [finding for check, each in pairs if not check.needs.reference for finding in each.stated]
    outcome = Outcome.of([finding for finding in result.findings if finding.failed or finding not in alone])
    notes = _row_notes(reference) if reference else ["there is no reference"]
    if reference and unchecked_key(run.items, reference):
        notes.append("the row has no digests of its gold answers, so a small change to the answer key would go unseen")
    notes += [f"accepted: {each.cause} up to {each.up_to:g}, because: {each.reason}" for each in accepted]
    notes += [note for judgement in judgements for note in judgement.notes]
    if reference and outcome is Outcome.MEASURED:
        by_row = [finding for finding in result.findings if finding not in alone]
        why = "a model that guesses would pass this reference too" if by_row else "the row supports none of them"
        why = "the engine could not be put to the test" if decides else why
        notes.append(f"no check{' of the reference' * bool(alone)} could have failed: {why}")
    return result.model_copy(update={"outcome": outcome, "notes": notes})


def _measurement(run: TaskRun) -> dict[str, Any]:
    if run.score is None:
        return {}
    return {
        "items": len(run.items),
        "measured": run.score,
        "interval": wilson_interval(run.score, len(run.items)),
        "metrics": run.metrics,
        "truncated": sum(item.truncated for item in run.items),
        "cut_off": sum(item.finish_reason == "length" for item in run.items),
    }


def _row_notes(reference: Reference) -> list[str]:
    origin, notes = reference.row.moeval, list(reference.warnings)
    if not reference.stored:
        return notes
    if origin is None:
        notes.append("the row is a bare number: it matches any protocol and gates the score only")
    elif origin.source == "published":
        notes.append(f"the row is a published number, not measured here, and gates the score only: {origin.citation}")
    elif origin.source == "self-recorded":
        what = "the row's score is" if reference.drift and reference.drift.coverage else "the row is"
        notes.append(f"{what} self-recorded: it shows a change since then, not agreement with transformers")
    if not reference.row.higher_is_better:
        notes.append("the row says `higher_is_better: false`: a lower score passes, and a higher one fails")
    if reference.evidence and not reference.evidence.drift:
        notes.append("the row has no drift probes")
    if origin and origin.source == "transformers" and reference.drift and reference.drift.dtype != "float32":
        notes.append(f"its probes are in {reference.drift.dtype}, which makes the noise floor too low; refresh the row")
    if reference.evidence and not reference.items:
        unjudged = "answers are not compared one by one" if reference.row.accuracy else "the score is not gated"
        notes.append(f"the row holds probes and no items, so {unjudged}")
        notes += [f"its score is a published number: {origin.citation}"] if origin and origin.citation else []
    if edit := reference.edited_by:
        notes.append(f"the row's accuracy has been edited, to {edit:+.2f} points from what its evidence holds")
    return notes


def _in_order(named: Sequence[tuple[Check, Cause]]) -> list[Cause]:
    """Where attention was seen to be wrong, an expert whose tokens moved further than others' is only a symptom."""
    symptom = "expert" if any(cause.kind == "attention" for _, cause in named) else None
    ranked = sorted(named, key=lambda pair: (not pair[0].leads(pair[1]), pair[1].kind == symptom))
    return [cause for _, cause in ranked]
