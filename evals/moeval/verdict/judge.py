"""Judges one task's run against its reference."""

from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any

from moeval.references.evidence import Probes, Reference
from moeval.runs import PATHS, TaskRun
from moeval.tasks.subsets import split_id
from moeval.verdict import paired
from moeval.verdict.comparable import incomparable, scored_differently
from moeval.verdict.drift import check_drift, unreadable
from moeval.verdict.results import CHECKS, Change, Check, DriftFinding, Finding, Outcome, TaskResult
from moeval.verdict.score import check_score, wilson_interval


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=list(Outcome).index)


def judge(
    run: TaskRun,
    reference: Reference | None,
    *,
    checks: Collection[Check] = CHECKS,
    tasks_in_case: int = 1,
    by_item: bool = False,
) -> TaskResult:
    """With `by_item`, the items were named one by one: each is shown, and any that is lost fails."""
    fields = _measurement(run)
    if reference is None:
        return TaskResult(outcome=Outcome.MEASURED, notes=["there is no reference"], **fields)
    row = reference.row
    fields["reference"] = reference.location
    if reason := incomparable(run.items, [], reference) or scored_differently(run.items, reference):
        return TaskResult(outcome=Outcome.NOT_COMPARABLE, notes=[reason], **fields)

    if run.score is not None and "score" in checks and not (by_item and reference.items and "paired" in checks):
        fields["score"] = check_score(run.score, len(run.items), _expected(run, reference), row, run.chance)
    if run.items and reference.items and "paired" in checks:
        fields |= _pair(run, reference, paired.ALPHA / tasks_in_case, by_item)
    if (probes := reference.drift) and row.moeval and "drift" in checks:
        paths = [path for path in PATHS if any(reading.path == path for reading in run.readings)] or list(PATHS)
        rounds = [[r for r in run.readings if r.among_items == among] for among in (False, True)]
        rounds = list(filter(None, rounds)) or [[]]
        if reasons := [why for path in paths for readings in rounds if (why := unreadable(probes, readings, path))]:
            return TaskResult(outcome=Outcome.ERROR, notes=list(dict.fromkeys(reasons)), **fields)
        fields["drift"] = [
            _gravest([check_drift(probes, each, path, row.moeval.drift_multiple, run.quantiser) for each in rounds])
            for path in paths
        ]
        fields["coverage"] = probes.coverage

    findings: list[Finding] = [*filter(None, map(fields.get, ("score", "paired"))), *fields.get("drift", [])]
    outcome = Outcome.of(findings)
    notes = [*_row_notes(reference), *_drift_notes(fields.get("drift", []), reference.drift, run.quantiser)]
    if outcome is Outcome.MEASURED:
        why = "a model that guesses would pass this reference too" if findings else "the row supports none of them"
        notes.append(f"no check could have failed: {why}")
    return TaskResult(outcome=outcome, notes=notes, **fields)


def _gravest(findings: list[DriftFinding]) -> DriftFinding:
    """The first that failed, which is the one that `--quick` would show; or else the nearest to failing."""
    nearest = max(findings, key=lambda finding: (len(finding.tail_probes), finding.lower_bound))
    return next((finding for finding in findings if finding.failed), nearest)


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


def _expected(run: TaskRun, reference: Reference) -> float:
    """The reference's score on the run's own items."""
    if not reference.items:
        return reference.row.accuracy
    return 100 * fmean(reference.items[item.id].score for item in run.items) + _edit(reference)


def _edit(reference: Reference) -> float:
    """How far the row's number has been moved from its evidence since it was recorded."""
    if not (reference.evidence and reference.items):
        return 0.0
    gap = reference.row.accuracy - reference.evidence.score
    return gap if abs(gap) > 0.001 else 0.0


def _pair(run: TaskRun, reference: Reference, alpha: float, by_item: bool) -> dict[str, Any]:
    def upright(score: float) -> float:
        return score if reference.row.higher_is_better else 1 - score

    old = {item.id: upright(reference.items[item.id].score) for item in run.items}
    finding = paired.check_paired(old, {item.id: upright(item.score) for item in run.items}, alpha, run.chance / 100)
    if by_item:
        finding = finding.model_copy(update={"failed": bool(finding.lost), "could_fail": any(old.values())})
    changes = [
        Change(
            id=item.id,
            old_score=reference.items[item.id].score,
            new_score=item.score,
            old_text=reference.answers.get(item.id),
            new_text=item.text,
        )
        for item in sorted(run.items, key=lambda item: split_id(item.id))
        if by_item or item.score != reference.items[item.id].score
    ]
    return {"paired": finding, "changes": changes}


def _row_notes(reference: Reference) -> list[str]:
    origin, notes = reference.row.moeval, list(reference.warnings)
    if origin is None:
        notes.append("the row is a bare number: it matches any protocol and gates the score only")
    elif origin.source == "published":
        notes.append(f"the row is a published number, not measured here, and gates the score only: {origin.citation}")
    elif origin.source == "self-recorded":
        notes.append("the row is self-recorded: it shows a change since then, not agreement with transformers")
    if not reference.row.higher_is_better:
        notes.append("the row says `higher_is_better: false`: a lower score passes, and a higher one fails")
    if reference.evidence and not reference.evidence.drift:
        notes.append("the row has no drift probes")
    if origin and origin.source == "transformers" and reference.drift and reference.drift.dtype != "float32":
        notes.append(f"its probes are in {reference.drift.dtype}, which makes the noise floor too low; refresh the row")
    if reference.evidence and not reference.items:
        notes.append("the row holds probes and no items, so answers are not compared one by one")
        notes += [f"its score is a published number: {origin.citation}"] if origin and origin.citation else []
    if edit := _edit(reference):
        notes.append(f"the row's accuracy has been edited, to {edit:+.2f} points from what its evidence holds")
    return notes


def _drift_notes(findings: list[DriftFinding], probes: Probes | None, quantiser: str | None) -> list[str]:
    if not (findings and probes):
        return []
    notes = []
    if lacking := [finding.path for finding in findings if not finding.top_k]:
        why = "the engine lists none" if any(p.top for p in probes.probes) else "a refresh would add them to the row"
        notes.append(f"top-k alternatives were not compared in {' and '.join(lacking)}: {why}")
    if quantised := probes.quantised:
        notes.append(f"quantising moves the reference by {quantised.cost:.4f} nats a token ({quantised.recipe})")
        if quantised.recipe != quantiser:
            notes.append("the engine may quantise otherwise, so the noise floor includes the spread between quantisers")
    if len(findings) == 1:
        [missing] = set(PATHS) - {findings[0].path}
        notes.append(f"drift was not checked in {missing}: the engine gives no log-probabilities there")
    for finding in findings:
        if finding.unread:
            notes.append(f"{finding.unread} probe tokens could not be compared in {finding.path}")
        if finding.tail_probes and not finding.failed:
            notes.append(
                f"in {finding.path}, {finding.tail_probes[0]} is ruined; a second such probe would fail the check"
            )
    return notes
