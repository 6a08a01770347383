"""Runs planned tasks on an engine: task → requests → engine → run."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from moeval import provenance
from moeval.case import Case
from moeval.engines.protocol import Generate, Reply, Request, Score, Session, length, share_forward_passes
from moeval.errors import BadInput, EngineError, NotFinite
from moeval.models import Checkpoint
from moeval.references.evidence import Probe
from moeval.report.progress import Progress, counter
from moeval.runs import PATHS, UNSEEN_WEIGHTS, EngineReport, Reading, Run, TaskRun
from moeval.tasks.loaded import LoadedTask, Question
from moeval.tasks.scoring import chance, refuse_lost_marker, score_item


@dataclass(frozen=True)
class Plan:
    """One task's work."""

    task: LoadedTask
    questions: list[Question]
    probes: list[tuple[Probe, Question]] = field(default_factory=list)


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
        tasks = {plan.task.name: _run_task(session, plan, progress) for plan in plans}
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


def ask(session: Session, labelled: Sequence[tuple[str, Request]], stage: str, progress: Progress) -> list[Reply]:
    """The engine's replies. One that is short or not a number is an error, and never a lower score."""
    for label, request in labelled:
        if length(request) > session.max_length:
            raise BadInput(
                f"{label} needs {length(request)} tokens and the engine holds {session.max_length}; "
                "raise max_seq_len if the model allows it, use fewer shots, or truncate with max_prompt_tokens"
            )
    replies = session.answer([request for _, request in labelled], counter(progress, stage, len(labelled)))
    if len(replies) != len(labelled):
        raise EngineError(f"the engine gave {len(replies)} replies to {len(labelled)} requests")
    for (label, request), reply in zip(labelled, replies, strict=True):
        if isinstance(request, Generate) and reply.text is not None and not request.ignore_eos:
            continue
        expected = len(request.tokens) if isinstance(request, Score) else max(1, len(reply.tokens))
        if not len(reply.tokens) == len(reply.logprobs) == expected:
            raise EngineError(f"the engine scored {len(reply.logprobs)} of {expected} tokens of {label}")
        if not all(map(math.isfinite, reply.logprobs)):
            raise NotFinite(label, decode=isinstance(request, Generate) or request.decode)
    return replies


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
        prompt, tokens = question.requests[0].prompt, tuple(probe.tokens)
        scores = [
            Score(prompt, tokens, path == "decode", probe=True, unrounded=bool(probe.unrounded)) for path in paths
        ]
        work.setdefault(probe.id, []).extend(scores)
    labelled = [(item, request) for item, requests in work.items() for request in requests]
    replies = ask(session, labelled, plan.task.name, progress)
    remaining = iter(replies)
    answers = {item: list(itertools.islice(remaining, len(requests))) for item, requests in work.items()}

    refuse_lost_marker(plan.task, [reply.text for reply in replies if reply.text is not None])
    items = [score_item(plan.task, q, answers[q.id][: len(q.requests)]) for q in plan.questions]
    readings = [
        Reading(
            id=probe.id,
            path=path,
            logprobs=list(reply.logprobs),
            picks=list(reply.tokens),
            unread=list(reply.unread),
            unrounded=reply.unrounded,
        )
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
        tokens=_tokens([request for _, request in labelled], replies, plan.task.encoder.tokenizer),
    )


def _tokens(requests: Sequence[Request], replies: Sequence[Reply], tokenizer: Any) -> int:
    leaders = (group[0] for group in share_forward_passes(requests))
    from_text = sum(len(tokenizer.tokenize(reply.text)) for reply in replies if reply.text and not reply.tokens)
    return from_text + sum(len(requests[index].prompt) + len(replies[index].tokens) for index in leaders)
