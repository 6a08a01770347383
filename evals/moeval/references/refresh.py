"""Records references. Nothing else writes them."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from moeval import gate
from moeval.case import Case
from moeval.engines.specs import Transformers
from moeval.errors import BadInput, EngineError
from moeval.measure import Plan, build_questions, measure
from moeval.models import Checkpoint
from moeval.references import probes
from moeval.references.evidence import Evidence, Probes, Reference, to_columns
from moeval.references.rows import Key
from moeval.references.store import Store
from moeval.report.progress import Progress, silent
from moeval.runs import Run, TaskRun
from moeval.tasks.loaded import LoadedTask
from moeval.verdict.judge import incomparable, judge
from moeval.verdict.results import CHECKS, Outcome, TaskResult

_P99_OVER_MEAN = 10  # about what bfloat16 shows; used only with a healthy distance given by the user


@dataclass(frozen=True)
class Options:
    reason: str | None = None
    probes: int | None = None
    healthy_distance: float | None = None


@dataclass(frozen=True)
class Refreshed:
    task: str
    against_old: TaskResult
    old_accuracy: float | None
    file: Path | None  # None when the row was left as it was, for want of a reason
    drift: Probes | None


def refresh(case: Case, options: Options, progress: Progress = silent) -> list[Refreshed]:
    if case.fault is not None:
        raise BadInput("a run with a planted fault can never become a reference")
    if case.engine.settings.get("load_format") == "dummy":
        raise BadInput("random weights (load_format: dummy) can never become a reference")
    if options.healthy_distance is not None and isinstance(case.engine, Transformers):
        raise BadInput("--healthy-distance is for other engines: with transformers it is measured")
    checkpoint, tasks = gate.load(case)
    return [_refresh_task(case, checkpoint, task, options, progress) for task in tasks]


def _refresh_task(case: Case, checkpoint: Checkpoint, task: LoadedTask, options: Options, progress: Progress) -> Refreshed:
    store, key = Store(case.references), gate.key_of(case, checkpoint, task)
    try:
        old = store.find(key)
    except EngineError:  # its evidence is lost, which is one reason to refresh a row
        old = store.find(key, with_evidence=False)
    work = Plan(task, build_questions(task, gate.choose_items(task, old), progress), _old_probes(task, old, progress))
    run = _median_run(case, checkpoint, work, progress)
    measured = run.tasks[task.name]
    against_old = _judge_replacement(measured, old)
    old_accuracy = old.row.accuracy if old else None
    if against_old.outcome is Outcome.REGRESSION and not (options.reason or "").strip():
        return Refreshed(task.name, against_old, old_accuracy, None, None)

    drift = _record_probes(case, checkpoint, task, old, options, progress)
    evidence = Evidence(engine=run.engine, provenance=run.provenance, items=to_columns(measured.items), drift=drift)
    answers = {item.id: item.text for item in measured.items if item.text is not None}
    file = store.record(key, _row_fields(key, run, options.reason), evidence, answers)
    return Refreshed(task.name, against_old, old_accuracy, file, drift)


def _old_probes(task: LoadedTask, old: Reference | None, progress: Progress) -> list[Any]:
    """The old row's probes, if their prompts are still the same."""
    stored = old.probes if old else []
    if not all(task.has(probe.id) for probe in stored):
        return []
    built = {question.id: question for question in build_questions(task, [probe.id for probe in stored], progress)}
    same = all(built[probe.id].tokens_hash.startswith(probe.digest) for probe in stored)
    return [(probe, built[probe.id]) for probe in stored] if same else []


def _median_run(case: Case, checkpoint: Checkpoint, work: Plan, progress: Progress) -> Run:
    """A lucky reference would alarm every night. On a GPU, batch size moves scores, so three sizes are run."""
    runs = [measure(case, checkpoint, [work], progress, strict=True)]
    if isinstance(case.engine, Transformers) and runs[0].engine.device != "cpu":
        for share in (0.75, 0.5):
            size = max(1, int(share * runs[0].engine.settings["max_batch_size"]))
            engine = Transformers(**case.engine.settings | {"max_batch_size": size})
            runs.append(measure(replace(case, engine=engine), checkpoint, [work], progress, strict=True))
    return sorted(runs, key=lambda run: run.tasks[work.task.name].score or 0)[len(runs) // 2]


def _judge_replacement(measured: TaskRun, old: Reference | None) -> TaskResult:
    """Judges on the items that both rows hold. With none in common, only the two scores can be compared."""
    if old is None or old.evidence is None:
        return judge(measured, old)
    common = [item for item in measured.items if not incomparable({item.id: item.tokens_hash}, {}, old.evidence)]
    if not common:
        return judge(measured, replace(old, evidence=None))
    on_common = measured.model_copy(update={"items": common, "score": 100 * fmean(item.score for item in common)})
    return judge(on_common, old, checks=CHECKS if measured.readings else ("score", "paired"))


def _record_probes(
    case: Case, checkpoint: Checkpoint, task: LoadedTask, old: Reference | None, options: Options, progress: Progress
) -> Probes | None:
    before = old.evidence.drift if old and old.evidence else None
    count = options.probes or (before.asked_for if before else probes.LEAST_PROBES)
    if isinstance(case.engine, Transformers):
        return probes.record_trusted(checkpoint, case.engine, task, count, progress)
    if options.healthy_distance is not None:
        healthy = (options.healthy_distance, _P99_OVER_MEAN * options.healthy_distance, ["given by the user"])
    elif before is not None:
        healthy = (fmean(probe.healthy for probe in before.probes), before.healthy_p99, before.healthy_from)
    else:
        return None
    return probes.record_own(checkpoint, case.engine, task, count, healthy, progress)


def _row_fields(key: Key, run: Run, reason: str | None) -> dict[str, Any]:
    measured = run.tasks[key.task]
    origin = {
        "format": 1,
        "source": "transformers" if run.engine.name == "transformers" else "self-recorded",
        "protocol": key.protocol.model_dump(exclude_defaults=True),
        "recorded": run.provenance.date[:10],
        **({"reason": reason} if reason else {}),
    }
    return {
        "accuracy": round(measured.score or 0, 3),
        **key.precision.model_dump(exclude_none=True),
        **({"extra_acc_spec": key.extra_acc_spec} if key.extra_acc_spec else {}),
        "num_samples": len(measured.items),
        "moeval": origin,
    }
