"""Measures a case, and judges it against its references."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from moeval.case import Case
from moeval.errors import BadInput
from moeval.measure import Plan, build_questions, measure
from moeval.models import Checkpoint
from moeval.references.evidence import Reference
from moeval.references.lookup import choose_keys
from moeval.references.rows import Key, Row
from moeval.references.store import Store
from moeval.report import commands
from moeval.report.progress import Progress, silent
from moeval.runs import UNSEEN_WEIGHTS, Run
from moeval.tasks.loaded import LoadedTask
from moeval.verdict.comparable import incomparable
from moeval.verdict.judge import judge, worst
from moeval.verdict.results import Outcome, Result, TaskResult


def run(case: Case, progress: Progress = silent) -> Run:
    """Measure, with no verdict. A backend that this machine lacks falls back."""
    checkpoint, tasks = load(case)
    plans = [Plan(task, build_questions(task, choose_items(task, None), progress)) for task in tasks]
    return measure(case, checkpoint, plans, progress, strict=False)


def check(case: Case, progress: Progress = silent, keep: Callable[[Run], object] = lambda run: None) -> Result:
    if case.engine.settings.get("load_format") == "dummy":
        raise BadInput("random weights (load_format: dummy) cannot be judged; time them with `moeval run`")
    checkpoint, tasks = load(case)
    store = Store(case.references)
    case, keys, notes = choose_keys(case, checkpoint, {task.name: key_of(case, checkpoint, task) for task in tasks})
    references = {name: store.find(key) for name, key in keys.items()}
    missing = {name: notes[name] + _other_protocol(store, keys[name]) for name in keys if references[name] is None}
    # Whatever can be refused is refused before the model loads, since that is where the time goes.
    if refused := _without_reference(case, checkpoint, missing):
        return _result(case, checkpoint, refused, None)
    plans = [plan(case, task, references[task.name], progress) for task in tasks]
    if refused := {p.task.name: why for p in plans if (why := _not_comparable(p, references[p.task.name]))}:
        return _result(case, checkpoint, refused, None)

    measured = measure(case, checkpoint, plans, progress, strict=True)
    keep(measured)
    results = {}
    for task in case.tasks:
        reference = references[task.name]
        result = judge(
            measured.tasks[task.name],
            reference,
            checks=case.checks,
            tasks_in_case=len(case.tasks),
            by_item=task.items is not None,
        )
        result.notes.extend(missing.get(task.name, notes[task.name]))
        results[task.name] = _annotate(result, reference, measured, checkpoint.tokenizer)
    return _result(case, checkpoint, results, measured)


def load(case: Case) -> tuple[Checkpoint, list[LoadedTask]]:
    if case.references.is_file():
        raise BadInput(f"references: {case.references} is a file; give the folder that holds it")
    tokenizer = case.engine.settings.get("tokenizer") or case.model.tokenizer
    checkpoint = Checkpoint(case.model.model_copy(update={"tokenizer": tokenizer}))
    case.engine.precision(checkpoint)  # a bad model is named before any data is read
    return checkpoint, [LoadedTask(task, case.data, checkpoint.tokenizer) for task in case.tasks]


def key_of(case: Case, checkpoint: Checkpoint, task: LoadedTask) -> Key:
    return Key(
        task=task.name,
        model=case.model.name,
        precision=case.engine.precision(checkpoint),
        checkpoint_dtype=checkpoint.dtype,
        protocol=task.protocol,
        extra_acc_spec=case.extra_acc_spec,
    )


def choose_items(task: LoadedTask, reference: Reference | None) -> list[str]:
    """The items asked for, or else the row's, or else the task's default."""
    if task.task.items:
        return list(task.task.items)
    if task.task.samples or reference is None:
        return task.subset(task.task.samples)
    return list(reference.items) or task.subset(reference.row.num_samples)


def plan(case: Case, task: LoadedTask, reference: Reference | None, progress: Progress) -> Plan:
    probes = reference.probes if reference and "drift" in case.checks else []
    if case.quick and not probes:
        raise BadInput(f"the drift check alone needs probes, and {task.name} has no reference with any; refresh it")
    if reference and not reference.items and not task.task.items:
        _refuse_short_data(task, reference)
    items = set() if case.quick else set(choose_items(task, reference))
    built = {q.id: q for q in build_questions(task, [*items, *(probe.id for probe in probes)], progress)}
    stored = reference.items if reference else {}
    questions = [
        task.as_recorded(q, stored[q.id].digest) if q.id in stored else q for q in built.values() if q.id in items
    ]
    return Plan(task, questions, [(probe, task.as_recorded(built[probe.id], probe.digest)) for probe in probes])


def _refuse_short_data(task: LoadedTask, reference: Reference) -> None:
    """Fewer items lower the threshold, and a row without evidence has no digests to notice them by."""
    wanted = task.task.samples or reference.row.num_samples or task.default_samples
    if wanted > (held := sum(task.sizes.values())):
        raise BadInput(
            f"{reference.location} is to be judged on {wanted} items, and the data of {task.name} holds {held}; "
            "restore the data, or ask for fewer samples"
        )


class _AnyProtocol(Key):
    """Takes every row for a bare one, which matches any protocol."""

    def find(self, rows: list[Row]) -> int | None:
        return super().find([row.model_copy(update={"moeval": None}) for row in rows])


def _other_protocol(store: Store, key: Key) -> list[str]:
    """A note on the first row that `key` misses by its protocol alone, if there is one."""
    near = store.find(_AnyProtocol(**dict(key)), with_evidence=False)
    if near is None or near.row.moeval is None:
        return []
    ours = dict(key.protocol)
    differences = [f"{k} is {v!r} there and {ours[k]!r} here" for k, v in near.row.moeval.protocol if v != ours[k]]
    return [f"{near.location} differs only in protocol: {'; '.join(differences)}"]


def _without_reference(case: Case, checkpoint: Checkpoint, missing: dict[str, list[str]]) -> dict[str, TaskResult]:
    if case.no_reference:
        return {}
    wanted = f"{case.model.name} in {case.engine.precision(checkpoint)} under this protocol"
    return {
        name: TaskResult(
            outcome=Outcome.MEASURED,
            notes=[f"{Store(case.references).file(name)} has no reference for {wanted}; nothing was run", *notes],
        )
        for name, notes in missing.items()
    }


def _not_comparable(work: Plan, reference: Reference | None) -> TaskResult | None:
    if reference is None:
        return None
    reason = incomparable(work.questions, [question for _, question in work.probes], reference)
    return TaskResult(outcome=Outcome.NOT_COMPARABLE, reference=reference.location, notes=[reason]) if reason else None


def _annotate(result: TaskResult, reference: Reference | None, measured: Run, tokenizer: Any) -> TaskResult:
    """Adds what the verdict cannot know: the text of tokens, and where the weights came from."""
    for finding in result.drift:
        for moved in finding.worst:
            pick = [] if moved.rejected_pick is None else [[moved.rejected_pick]]
            moved.text.extend(tokenizer.decode(part) for part in [moved.tokens[:-1], moved.tokens[-1:], *pick])
    evidence = reference.evidence if reference else None
    if evidence and len({evidence.provenance.weights, measured.provenance.weights} - {UNSEEN_WEIGHTS}) > 1:
        result.notes.append("the weight files differ from those that the reference was recorded with")
    return result


def _result(case: Case, checkpoint: Checkpoint, tasks: dict[str, TaskResult], measured: Run | None) -> Result:
    precision = case.engine.precision(checkpoint)
    next_commands = []
    for task in case.tasks:
        if task.name in tasks:
            next_commands += commands.after(replace(case, tasks=(task,)), checkpoint, tasks[task.name])
    return Result(
        model=case.model.name,
        precision=precision,
        engine=measured.engine if measured else None,
        no_reference=case.no_reference,
        outcome=worst(result.outcome for result in tasks.values()),
        tasks=tasks,
        tokens=sum(task.tokens for task in measured.tasks.values()) if measured else 0,
        seconds=measured.seconds if measured else 0.0,
        next_commands=next_commands,
    )
