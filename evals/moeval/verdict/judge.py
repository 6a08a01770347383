"""Judges one task's run against its reference."""

from collections.abc import Collection, Iterable, Mapping
from statistics import fmean
from typing import Any

from moeval.references.evidence import Evidence, Reference
from moeval.runs import PATHS, TaskRun
from moeval.tasks.subsets import split_id
from moeval.verdict import paired
from moeval.verdict.drift import check_drift, unreadable
from moeval.verdict.results import CHECKS, Change, Check, DriftFinding, Finding, Outcome, TaskResult
from moeval.verdict.score import check_score, wilson_interval


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=list(Outcome).index)


def incomparable(hashes: Mapping[str, str], probe_hashes: Mapping[str, str], evidence: Evidence) -> str | None:
    """Why prompts with these token hashes cannot be judged against `evidence`, if they cannot."""
    if unknown := sorted(item for item in hashes if item not in evidence.by_id):
        return (
            f"the reference holds {len(evidence.by_id)} items and lacks {len(unknown)} of the {len(hashes)} asked for, "
            f"such as {unknown[0]}"
        )
    differing = [item for item, digest in hashes.items() if not digest.startswith(evidence.by_id[item].digest)]
    if probe_hashes and evidence.drift:
        differing += [p.id for p in evidence.drift.probes if not probe_hashes[p.id].startswith(p.digest)]
    if differing:
        return (
            f"{len(set(differing))} prompts have other tokens than the reference's, such as {min(differing)}: "
            "the data, tokenizer, chat template or lm-eval's wording changed"
        )
    return None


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
    row, evidence = reference.row, reference.evidence
    fields["reference"] = reference.location
    if evidence and (reason := incomparable({item.id: item.tokens_hash for item in run.items}, {}, evidence)):
        return TaskResult(outcome=Outcome.NOT_COMPARABLE, notes=[reason], **fields)

    if run.score is not None and "score" in checks and not (by_item and evidence and "paired" in checks):
        fields["score"] = check_score(run.score, len(run.items), _expected(run, reference), row, run.chance)
    if run.items and evidence and "paired" in checks:
        fields |= _pair(run, reference, evidence, paired.ALPHA / tasks_in_case, by_item)
    if evidence and evidence.drift and row.moeval and "drift" in checks:
        paths = [path for path in PATHS if any(reading.path == path for reading in run.readings)] or list(PATHS)
        if reasons := [reason for path in paths if (reason := unreadable(evidence.drift, run.readings, path))]:
            return TaskResult(outcome=Outcome.ERROR, notes=reasons, **fields)
        fields["drift"] = [check_drift(evidence.drift, run.readings, path, row.moeval.drift_multiple) for path in paths]
        fields["coverage"] = evidence.drift.coverage

    findings: list[Finding] = [*filter(None, map(fields.get, ("score", "paired"))), *fields.get("drift", [])]
    outcome = Outcome.of(findings)
    notes = [*_row_notes(reference), *_drift_notes(fields.get("drift", []))]
    if outcome is Outcome.MEASURED:
        why = "a model that guesses would pass this reference too" if findings else "the row supports none of them"
        notes.append(f"no check could have failed: {why}")
    return TaskResult(outcome=outcome, notes=notes, **fields)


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
    if reference.evidence is None:
        return reference.row.accuracy
    stored = reference.evidence.by_id
    return 100 * fmean(stored[item.id].score for item in run.items) + _edit(reference)


def _edit(reference: Reference) -> float:
    """How far the row's number has been moved from its evidence since it was recorded."""
    if reference.evidence is None:
        return 0.0
    gap = reference.row.accuracy - reference.evidence.score
    return gap if abs(gap) > 0.001 else 0.0


def _pair(run: TaskRun, reference: Reference, evidence: Evidence, alpha: float, by_item: bool) -> dict[str, Any]:
    def upright(score: float) -> float:
        return score if reference.row.higher_is_better else 1 - score

    old = {item.id: upright(evidence.by_id[item.id].score) for item in run.items}
    finding = paired.check_paired(old, {item.id: upright(item.score) for item in run.items}, alpha, run.chance / 100)
    if by_item:
        finding = finding.model_copy(update={"failed": bool(finding.lost), "could_fail": any(old.values())})
    changes = [
        Change(
            id=item.id,
            old_score=evidence.by_id[item.id].score,
            new_score=item.score,
            old_text=reference.answers.get(item.id),
            new_text=item.text,
        )
        for item in sorted(run.items, key=lambda item: split_id(item.id))
        if by_item or item.score != evidence.by_id[item.id].score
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
    if edit := _edit(reference):
        notes.append(f"the row's accuracy has been edited, to {edit:+.2f} points from what its evidence holds")
    return notes


def _drift_notes(findings: list[DriftFinding]) -> list[str]:
    notes = []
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
