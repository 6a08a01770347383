"""Runs planned tasks on an engine: task → requests → engine → run."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from moeval import provenance
from moeval.case import Case
from moeval.engines.protocol import Reply, Request, Score, Session, length, share_forward_passes
from moeval.errors import BadInput, EngineError
from moeval.models import Checkpoint
from moeval.references.evidence import Probe
from moeval.report.progress import Progress, counter
from moeval.runs import Reading, Run, TaskRun
from moeval.tasks.loaded import LoadedTask, Question
from moeval.tasks.scoring import chance, score_item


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
    with case.engine.open(checkpoint, strict=strict, fault=case.fault) as session:
        started = time.perf_counter()
        tasks = {plan.task.name: _run_task(session, plan, progress) for plan in plans}
        seconds, report = time.perf_counter() - started, session.report()
    random_weights = report.settings.get("load_format") == "dummy"
    return Run(
        model=case.model.name,
        precision=case.engine.precision(checkpoint),
        engine=report,
        fault=case.fault,
        provenance=provenance.collect("random" if random_weights else checkpoint.fingerprint()),
        seconds=seconds,
        tasks=tasks,
    )


def ask(session: Session, labelled: Sequence[tuple[str, Request]], stage: str, progress: Progress) -> list[Reply]:
    """The engine's replies. One that is short or not a number is an error, and never a lower score."""
    for label, request in labelled:
        if length(request) > session.max_length:
            raise BadInput(
                f"{label} needs {length(request)} tokens and the engine holds {session.max_length}; "
                "raise max_seq_len if the model allows it, or use fewer shots"
            )
    replies = session.answer([request for _, request in labelled], counter(progress, stage, len(labelled)))
    if len(replies) != len(labelled):
        raise EngineError(f"the engine gave {len(replies)} replies to {len(labelled)} requests")
    for (label, request), reply in zip(labelled, replies, strict=True):
        expected = len(request.tokens) if isinstance(request, Score) else max(1, len(reply.tokens))
        if not len(reply.tokens) == len(reply.logprobs) == expected:
            raise EngineError(f"the engine scored {len(reply.logprobs)} of {expected} tokens of {label}")
        if not all(map(math.isfinite, reply.logprobs)):
            raise EngineError(f"the engine gave a NaN or infinite log-probability on {label}")
    return replies


def _run_task(session: Session, plan: Plan, progress: Progress) -> TaskRun:
    # Each probe follows its own item, so it rides in the task's batches and meets what they meet.
    work: dict[str, list[Request]] = {question.id: list(question.requests) for question in plan.questions}
    for probe, question in plan.probes:
        scores = [Score(question.requests[0].prompt, tuple(probe.tokens), decode) for decode in (False, True)]
        work.setdefault(probe.id, []).extend(scores)
    labelled = [(item, request) for item, requests in work.items() for request in requests]
    replies = ask(session, labelled, plan.task.name, progress)
    remaining = iter(replies)
    answers = {item: list(itertools.islice(remaining, len(requests))) for item, requests in work.items()}

    items = [score_item(plan.task, q, answers[q.id][: len(q.requests)]) for q in plan.questions]
    readings = [
        Reading(id=probe.id, path=path, logprobs=list(reply.logprobs), picks=list(reply.tokens))
        for probe, _ in plan.probes
        for path, reply in zip(("prefill", "decode"), answers[probe.id][-2:], strict=True)
    ]
    names = [name for name in items[0].metrics if all(name in item.metrics for item in items)] if items else []
    return TaskRun(
        protocol=plan.task.protocol,
        score=100 * fmean(item.score for item in items) if items else None,
        metrics={name: 100 * fmean(item.metrics[name] for item in items) for name in names},
        chance=100 * fmean(chance(plan.task, question) for question in plan.questions) if items else 0,
        items=items,
        readings=readings,
        tokens=_tokens([request for _, request in labelled], replies),
    )


def _tokens(requests: Sequence[Request], replies: Sequence[Reply]) -> int:
    leaders = (group[0] for group in share_forward_passes(requests))
    return sum(len(requests[index].prompt) + len(replies[index].tokens) for index in leaders)
