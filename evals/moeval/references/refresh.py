"""Records a case's references by running it."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from moeval import gate
from moeval.case import Case
from moeval.engines.specs import Transformers
from moeval.errors import BadInput
from moeval.measure import Plan, build_questions, measure
from moeval.models import Checkpoint
from moeval.references import probes, replacing
from moeval.references.evidence import Probes, Reference
from moeval.references.replacing import P99_OVER_MEAN, Options, Refreshed
from moeval.references.rows import Source
from moeval.references.store import Store
from moeval.report.progress import Progress, silent
from moeval.runs import Run
from moeval.tasks.loaded import LoadedTask


def refresh(case: Case, options: Options, progress: Progress = silent) -> list[Refreshed]:
    if case.fault is not None:
        raise BadInput("a run with a planted fault can never become a reference")
    if case.engine.settings.get("load_format") == "dummy":
        raise BadInput("random weights (load_format: dummy) can never become a reference")
    if options.healthy_distance is not None and isinstance(case.engine, Transformers):
        raise BadInput("--healthy-distance is for other engines: with transformers it is measured")
    checkpoint, tasks = gate.load(case)
    return [refresh_task(case, checkpoint, task, options, progress) for task in tasks]


def refresh_task(
    case: Case,
    checkpoint: Checkpoint,
    task: LoadedTask,
    options: Options,
    progress: Progress,
    items: Sequence[str] = (),
) -> Refreshed:
    """`items` stand in for those that the task asks for."""
    store, key = Store(case.references), gate.key_of(case, checkpoint, task)
    old = replacing.old_row(store, key)
    questions = build_questions(task, items or gate.choose_items(task, old), progress)
    run = _median_run(case, checkpoint, Plan(task, questions, _old_probes(task, old, progress)), progress)
    row = replacing.review(key, run.tasks[task.name], old, options)
    if row.objection or options.dry_run:
        return row
    drift = _record_probes(case, checkpoint, task, old, options, progress)
    source: Source = "transformers" if run.engine.name == "transformers" else "self-recorded"
    return replacing.write(store, row, run, drift, source, options)


def _old_probes(task: LoadedTask, old: Reference | None, progress: Progress) -> list[Any]:
    """The old row's probes, if their prompts are still the same."""
    stored = old.probes if old else []
    if not all(task.has(probe.id) for probe in stored):
        return []
    built = {question.id: question for question in build_questions(task, [probe.id for probe in stored], progress)}
    pairs = [(probe, task.as_recorded(built[probe.id], probe.digest)) for probe in stored]
    return pairs if all(question.tokens_hash.startswith(probe.digest) for probe, question in pairs) else []


def _median_run(case: Case, checkpoint: Checkpoint, work: Plan, progress: Progress) -> Run:
    """A lucky reference would alarm every night. On a GPU, batch size moves scores, so three sizes are run."""
    runs = [measure(case, checkpoint, [work], progress, strict=True)]
    if isinstance(case.engine, Transformers) and runs[0].engine.device != "cpu":
        for share in (0.75, 0.5):
            size = max(1, int(share * runs[0].engine.settings["max_batch_size"]))
            engine = Transformers(**case.engine.settings | {"max_batch_size": size})
            runs.append(measure(replace(case, engine=engine), checkpoint, [work], progress, strict=True))
    return sorted(runs, key=lambda run: run.tasks[work.task.name].score or 0)[len(runs) // 2]


def _record_probes(
    case: Case, checkpoint: Checkpoint, task: LoadedTask, old: Reference | None, options: Options, progress: Progress
) -> Probes | None:
    before = old.evidence.drift if old and old.evidence else None
    count = options.probes or (before.asked_for if before else probes.LEAST_PROBES)
    if isinstance(case.engine, Transformers):
        return probes.record_trusted(checkpoint, case.engine, task, count, progress)
    unrounded = None
    if options.healthy_distance is not None:
        healthy = (options.healthy_distance, P99_OVER_MEAN * options.healthy_distance, ["given by the user"])
    elif before is not None:
        healthy = (fmean(probe.healthy for probe in before.probes), before.healthy_p99, before.healthy_from)
        unrounded = before.healthy_unrounded
    else:
        return None
    return probes.record_own(checkpoint, case.engine, task, count, healthy, progress, unrounded)
