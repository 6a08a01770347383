"""Runs planned tasks on an engine: task → requests → engine → run."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from moeval import provenance, toplists
from moeval.asking import ask, generated_tokens
from moeval.case import Case
from moeval.engines.protocol import Reply, Request, Score, Session, Tokens, share_forward_passes
from moeval.errors import BadInput, EngineError
from moeval.models import Checkpoint
from moeval.references.evidence import Probe
from moeval.report.progress import Progress, counter
from moeval.runs import PATHS, UNSEEN_WEIGHTS, EngineReport, Path, Reading, Run, TaskRun
from moeval.tasks.loaded import LoadedTask, Question
from moeval.tasks.scoring import chance, refuse_lost_marker, score_item


@dataclass(frozen=True)
class Plan:
    """One task's work."""

    task: LoadedTask
    questions: list[Question]
    probes: list[tuple[Probe, Question]] = field(default_factory=list)
    alone_first: bool = True  # whether the probes are scored by themselves before they ride among the items


def build_questions(task: LoadedTask, ids: Sequence[str], progress: Progress) -> list[Question]:
    advance = counter(progress, f"{task.name}: prompts", len(set(ids)))
    questions = []
    for question in task.questions(ids):
        questions.append(question)
        advance(1)
    return questions


def measure(case: Case, checkpoint: Checkpoint, plans: Sequence[Plan], progress: Progress, *, strict: bool) -> Run:
    if case.fault is not None and case.engine.name != "stack":
        raise BadInput("faults are planted in the stack; leave out --fault or use --engine stack")
    with case.engine.open(checkpoint, strict=strict, fault=case.fault) as session:
        started = time.perf_counter()
        tasks = _run_tasks(session, plans, progress)
        seconds, report = time.perf_counter() - started, session.report()
    return Run(
        model=case.model.name,
        precision=case.engine.precision(checkpoint),
        engine=report,
        fault=case.fault,
        provenance=provenance.collect(_weights(report, checkpoint)),
        seconds=seconds,
        tasks=tasks,
    )


def _weights(report: EngineReport, checkpoint: Checkpoint) -> str:
    if report.settings.get("load_format") == "dummy":
        return "random"
    # Another engine's weights need not be the checkpoint's files, which need not be on this machine.
    return checkpoint.fingerprint() if report.name in ("stack", "transformers") else UNSEEN_WEIGHTS


def _run_tasks(session: Session, plans: Sequence[Plan], progress: Progress) -> dict[str, TaskRun]:
    """The probes alone come first, exactly as in a quick check, so whatever fails that fails this."""
    alone = [
        _run_task(session, replace(plan, questions=[]), progress) if plan.probes and plan.alone_first else None
        for plan in plans
    ]
    if any(alone) and any(plan.questions for plan in plans) and hasattr(session, "flush_cache"):
        session.flush_cache()  # or the probes' prompts would not be computed again
    tasks = {}
    for plan, first in zip(plans, alone, strict=True):
        run = first if first and not plan.questions else _run_task(session, plan, progress)
        if first and run is not first:
            run = run.model_copy(
                update={"readings": first.readings + run.readings, "tokens": first.tokens + run.tokens}
            )
        tasks[plan.task.name] = run
    return tasks


def probe_request(prompt: Tokens, tokens: Sequence[int], path: Path, *, unrounded: bool, listing: bool) -> Score:
    top = toplists.ASKED_FOR if listing else 0
    return Score(prompt, tuple(tokens), path == "decode", probe=True, unrounded=unrounded, top=top)


def reading_of(probe_id: str, path: Path, reply: Reply, *, among_items: bool = False) -> Reading:
    return Reading(
        id=probe_id,
        path=path,
        logprobs=list(reply.logprobs),
        picks=list(reply.tokens),
        unread=list(reply.unread),
        unrounded=reply.unrounded,
        top=toplists.pack(getattr(reply, "top", ()), toplists.ASKED_FOR),
        among_items=among_items,
    )


def _run_task(session: Session, plan: Plan, progress: Progress) -> TaskRun:
    paths = getattr(session, "drift_paths", PATHS)
    if plan.probes and not paths:
        raise EngineError(
            f"{plan.task.name}'s reference has drift probes, and this engine gives no log-probabilities of tokens; "
            'leave the check out with --checks score,paired or checks=("score", "paired")'
        )
    # Each probe follows its own item, so it rides in the task's batches and meets what they meet.
    work: dict[str, list[Request]] = {question.id: list(question.requests) for question in plan.questions}
    for probe, question in plan.probes:
        wanted = {"unrounded": bool(probe.unrounded), "listing": bool(probe.top)}
        scores = [probe_request(question.requests[0].prompt, probe.tokens, path, **wanted) for path in paths]
        work.setdefault(probe.id, []).extend(scores)
    labelled = [(item, request) for item, requests in work.items() for request in requests]
    replies = ask(session, labelled, plan.task.name if plan.questions else f"{plan.task.name}: probes", progress)
    tokens = _tokens(labelled, replies, plan.task.encoder.tokenizer)
    remaining = iter(replies)
    answers = {item: list(itertools.islice(remaining, len(requests))) for item, requests in work.items()}

    refuse_lost_marker(plan.task, [reply.text for reply in replies if reply.text is not None])
    items = [score_item(plan.task, q, answers[q.id][: len(q.requests)]) for q in plan.questions]
    readings = [
        reading_of(probe.id, path, reply, among_items=bool(items))
        for probe, _ in plan.probes
        for path, reply in zip(paths, answers[probe.id][-len(paths) :], strict=True)
    ]
    names = [name for name in items[0].metrics if all(name in item.metrics for item in items)] if items else []
    return TaskRun(
        protocol=plan.task.protocol,
        score=100 * fmean(item.score for item in items) if items else None,
        metrics={name: 100 * fmean(item.metrics[name] for item in items) for name in names},
        chance=100 * fmean(chance(plan.task, question) for question in plan.questions) if items else 0,
        items=items,
        readings=readings,
        quantiser=getattr(session, "quantiser", None),
        tokens=tokens,
    )


def _tokens(labelled: Sequence[tuple[str, Request]], replies: Sequence[Reply], tokenizer: Any) -> int:
    leaders = (group[0] for group in share_forward_passes([request for _, request in labelled]))
    return sum(len(labelled[i][1].prompt) + generated_tokens(*labelled[i], replies[i], tokenizer) for i in leaders)
