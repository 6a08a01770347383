"""Records a case's references by running it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from moeval import gate, provenance
from moeval.case import Case
from moeval.engines.specs import Transformers, TransformersConfig
from moeval.engines.trusted import loading
from moeval.errors import BadInput
from moeval.measure import Plan, build_questions, measure
from moeval.models import Checkpoint
from moeval.references import calibration, probes, replacing, self_recorded
from moeval.references.evidence import Probe, Probes, Reference
from moeval.references.probes import Continued
from moeval.references.replacing import Options, Recording, Refreshed
from moeval.references.rows import Key
from moeval.references.store import Store
from moeval.report.progress import Progress, silent
from moeval.runs import EngineReport, Run, TaskRun
from moeval.tasks.loaded import LoadedTask, Question


def refresh(case: Case, options: Options, progress: Progress = silent) -> list[Refreshed]:
    if case.fault is not None:
        raise BadInput("a run with a planted fault can never become a reference")
    if case.engine.settings.get("load_format") == "dummy":
        raise BadInput("random weights (load_format: dummy) can never become a reference")
    if options.healthy_distance is not None and (options.probes_only or isinstance(case.engine, Transformers)):
        raise BadInput("--healthy-distance is for other engines' own probes: with transformers it is measured")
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
    if not options.dry_run:
        store.require_writable(task.name)
    old, engine = replacing.old_row(store, key), case.engine
    count = options.probes or (old.drift.asked_for if old and old.drift else probes.LEAST_PROBES)
    too_large = isinstance(engine, Transformers) and not loading.fits(checkpoint, engine.config(checkpoint))
    if too_large and not options.probes_only:
        warnings.warn(f"the model does not fit on the device, so {task.name}'s items are not run", stacklevel=1)
    if too_large or options.probes_only:
        recording = _probes_alone(case, checkpoint, task, key, old, count, progress)
        row = replacing.review(key, recording, old, options)
        return row if row.objection or options.dry_run else replacing.write(store, row, options)

    questions = build_questions(task, items or gate.choose_items(task, old), progress)
    work = Plan(task, questions, _old_probes(task, old, progress), alone_first=False)
    run = _median_run(case, checkpoint, work, progress)
    measured = run.tasks[task.name]
    recording = Recording(measured, run.engine, run.provenance, old.drift.digest if old and old.drift else None)
    row = replacing.review(key, recording, old, options)
    if row.objection or options.dry_run:
        return row
    if isinstance(engine, Transformers):
        continued = probes.generate(checkpoint, engine, task, count, progress)
        config = engine.config(checkpoint)
        drift = calibration.record(checkpoint, config, continued, count, task.name, progress) if continued else None
    elif old and row.keeps_probes:
        drift = old.drift
    else:
        before = old.drift if old else None
        drift = self_recorded.record(checkpoint, engine, task, count, before, options.healthy_distance, progress)
    return replacing.write(store, replace(row, new=replace(recording, drift=drift)), options)


def _probes_alone(
    case: Case,
    checkpoint: Checkpoint,
    task: LoadedTask,
    key: Key,
    old: Reference | None,
    count: int,
    progress: Progress,
) -> Recording:
    """The case's engine gives only the tokens, and is not needed if the old row's still serve."""
    config, made = _reference_config(case, checkpoint, key), provenance.collect(checkpoint.fingerprint())
    before = old.drift if old and old.evidence and old.evidence.provenance.weights == made.weights else None
    kept = _old_probes(task, old, progress) if before and before.asked_for == count else []
    continued = [Continued(question, tuple(probe.tokens)) for probe, question in kept]
    if not (continued := continued or probes.generate(checkpoint, case.engine, task, count, progress)):
        raise BadInput(f"{task.name} has fewer than {probes.LEAST_PROBES} items, which is too few for probes")
    drift: Probes = calibration.record(checkpoint, config, continued, count, task.name, progress)
    report = EngineReport(
        name="transformers", device=loading.resolve(config, checkpoint).device, settings=config.model_dump()
    )
    return Recording(TaskRun(protocol=task.protocol, score=None, items=[]), report, made, None, drift)


def _reference_config(case: Case, checkpoint: Checkpoint, key: Key) -> TransformersConfig:
    on_device = {
        name: value for name, value in case.engine.settings.items() if name == "device" and value in ("cpu", "cuda")
    }
    if (reference := Transformers.matching(key.precision, checkpoint)) is None:
        raise BadInput(
            f"transformers cannot run {key.precision}, so it cannot score its probes; leave out --probes-only"
        )
    return reference.with_defaults(on_device).config(checkpoint)


def _old_probes(task: LoadedTask, old: Reference | None, progress: Progress) -> list[tuple[Probe, Question]]:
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
