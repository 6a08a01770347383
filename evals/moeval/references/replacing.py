"""Judges a new run against the row that it would replace, and writes the row."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock

from moeval.errors import BadInput, EngineError
from moeval.references.evidence import Evidence, Probes, Reference, to_columns
from moeval.references.rows import Key, Source
from moeval.references.store import Store
from moeval.runs import Run, TaskRun
from moeval.verdict.judge import incomparable, judge
from moeval.verdict.results import CHECKS, Outcome, TaskResult

P99_OVER_MEAN = 10  # about what bfloat16 shows; used only with a healthy distance given by the user
LARGEST_HEALTHY_DISTANCE = 0.2  # nats; past it, the drift check would pass most faults


@dataclass(frozen=True)
class Options:
    reason: str | None = None
    probes: int | None = None
    healthy_distance: float | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.healthy_distance is not None and not self.healthy_distance <= LARGEST_HEALTHY_DISTANCE:
            raise BadInput(
                f"--healthy-distance is at most {LARGEST_HEALTHY_DISTANCE} nats; bfloat16 is often near 0.01"
            )


@dataclass(frozen=True)
class Refreshed:
    key: Key
    measured: TaskRun
    against_old: TaskResult
    old_accuracy: float | None
    objection: str | None  # why the row stays as it was, for want of a reason
    file: Path | None = None  # None until the row is written
    drift: Probes | None = None
    taken_from: str | None = None  # the node id of the case, if a night's run was accepted


def old_row(store: Store, key: Key) -> Reference | None:
    try:
        return store.find(key)
    except EngineError:  # its evidence is lost, which is one reason to refresh a row
        return store.find(key, with_evidence=False)


def review(key: Key, measured: TaskRun, old: Reference | None, options: Options) -> Refreshed:
    against_old = _judge(measured, old)
    findings = filter(None, [against_old.score, against_old.paired, *against_old.drift])
    failed = against_old.outcome is Outcome.ERROR or any(finding.failed for finding in findings)
    objection = None
    if not (options.reason or "").strip():
        if failed:
            objection = "it fails against the old row"
        elif old and (dropped := _dropped(measured, old)) > 0:
            objection = f"it lacks {dropped} of the old row's items"
    return Refreshed(key, measured, against_old, old.row.accuracy if old else None, objection)


def write(store: Store, row: Refreshed, run: Run, drift: Probes | None, source: Source, options: Options) -> Refreshed:
    items = row.measured.items
    evidence = Evidence(engine=run.engine, provenance=run.provenance, items=to_columns(items), drift=drift)
    answers = {item.id: item.text for item in items if item.text is not None}
    try:
        store.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(store.folder / ".refresh.lock"):
            file = _record(store, row.key, _fields(row, run, source, options.reason), evidence, answers)
    except OSError as error:
        raise BadInput(f"cannot write in {store.folder}: {error.strerror}") from None
    return replace(row, file=file, drift=drift)


def _record(store: Store, key: Key, fields: dict[str, Any], evidence: Evidence, answers: dict[str, str]) -> Path:
    """Under the folder's lock, so a temporary file can only be a killed refresh's, and a new file only ours."""
    for abandoned in store.folder.rglob(f".*.{'[0-9a-f]' * 32}.tmp"):
        abandoned.unlink()
    folder = store.folder / "evidence" / key.task
    before = set(folder.glob("*"))
    try:
        return store.record(key, fields, evidence, answers)
    except BadInput:  # the row was not written
        for orphan in set(folder.glob("*")) - before:
            orphan.unlink()
        raise


def _dropped(measured: TaskRun, old: Reference) -> int:
    if old.evidence is None:
        return (old.row.num_samples or 0) - len(measured.items)
    return len(old.evidence.by_id.keys() - {item.id for item in measured.items})


def _judge(measured: TaskRun, old: Reference | None) -> TaskResult:
    """Judges on the items that both rows hold. With none in common, the two scores and the old probes remain."""
    if old is None or old.evidence is None:
        return judge(measured, old)
    common = [item for item in measured.items if not incomparable({item.id: item.tokens_hash}, {}, old.evidence)]
    score = 100 * fmean(item.score for item in common) if common else None
    shared = measured.model_copy(update={"items": common, "score": score})
    on_shared = judge(shared, old, checks=CHECKS if measured.readings else ("score", "paired"))
    if common or on_shared.outcome is Outcome.ERROR:
        return on_shared
    by_score = judge(measured, replace(old, evidence=None))
    outcome = Outcome.of([*filter(None, [by_score.score]), *on_shared.drift])
    return by_score.model_copy(update={"drift": on_shared.drift, "outcome": outcome})


def _fields(row: Refreshed, run: Run, source: Source, reason: str | None) -> dict[str, Any]:
    key = row.key
    origin = {
        "format": 1,
        "source": source,
        "protocol": key.protocol.model_dump(exclude_defaults=True),
        "recorded": run.provenance.date[:10],
        **({"reason": reason} if reason else {}),
    }
    return {
        "accuracy": round(row.measured.score or 0, 3),
        **key.precision.model_dump(exclude_none=True),
        **({"extra_acc_spec": key.extra_acc_spec} if key.extra_acc_spec else {}),
        "num_samples": len(row.measured.items),
        "moeval": origin,
    }
