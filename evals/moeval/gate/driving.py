"""Runs planned tasks on an engine: the items, and each check's rounds of requests."""

import itertools
import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from moeval.engines.checkpoint import Checkpoint
from moeval.engines.protocol import Session, capabilities_of, traits_of, weights_of
from moeval.formats.capabilities import Capabilities
from moeval.formats.requests import Reply, Request, share_forward_passes
from moeval.formats.run import Run, TaskRun
from moeval.gate import provenance
from moeval.gate.asking import ask, generated_tokens
from moeval.gate.case import Case
from moeval.gate.planning import TaskPlan
from moeval.tasks.scoring import chance, refuse_lost_marker, score_item
from moeval.util.errors import BadInput
from moeval.util.progress import Progress
from moeval.verdict.check import AskContext, Check, Round


def measure(case: Case, checkpoint: Checkpoint, plans: Sequence[TaskPlan], progress: Progress, *, strict: bool) -> Run:
    traits = traits_of(case.engine)
    if case.fault is not None and not traits.can_be_opened_up:
        raise BadInput("faults are injected into the stack; leave out --fault or use --engine stack")
    with case.engine.open(checkpoint, strict=strict, fault=case.fault) as session:
        started, capabilities = time.perf_counter(), capabilities_of(session)
        # Every round that needs no items comes first, in the order of a quick check, which ends there.
        drivers = [_TaskDriver(session, capabilities, plan, progress) for plan in plans]
        if capabilities.flushes_cache and any(plan.questions for plan in plans):
            session.flush_cache()  # type: ignore[attr-defined]  # or prompts seen so far would not be computed again
        tasks = {driver.plan.task.name: driver.finish() for driver in drivers}
        seconds, report = time.perf_counter() - started, session.report()
        weights = "random" if traits.random_weights else weights_of(session, report, checkpoint)
    return Run(
        model=case.model.name,
        precision=case.engine.precision(checkpoint),
        engine=report,
        fault=case.fault,
        provenance=provenance.collect(weights),
        seconds=seconds,
        tasks=tasks,
    )


class _TaskDriver:
    """Making one runs each check up to its round among the items."""

    def __init__(self, session: Session, capabilities: Capabilities, plan: TaskPlan, progress: Progress) -> None:
        self.session, self.plan, self.progress = session, plan, progress
        self.tokens = 0
        self._kept: dict[str, Any] = {"quantiser": capabilities.quantiser, "observed": {}}
        prompts = {item: question.requests[0].prompt for item, question in plan.prompts.items()}
        context = AskContext(
            task=plan.task.name,
            reference=plan.reference,
            prompts=prompts,
            capabilities=capabilities,
            items_run=bool(plan.questions),
            reviewing=plan.reviewing,
            max_length=session.max_length,
        )
        self._rounds = {check: check.ask(context) for check in plan.checks}
        self._waiting = {check: round_ for check in plan.checks if (round_ := self._advance(check, None))}

    def finish(self) -> TaskRun:
        task, questions = self.plan.task, self.plan.questions
        own = [(question.id, request) for question in questions for request in question.requests]
        labelled = [*own, *(pair for round_ in self._waiting.values() for pair in round_.requests)]
        # A check's request follows the item that its prompt is from, so it meets what the task's batches meet.
        places = {item: place for place, item in enumerate(dict.fromkeys(item for item, _ in labelled))}
        order = sorted(range(len(labelled)), key=lambda index: places[labelled[index][0]])
        answered = dict(zip(order, self._ask([labelled[index] for index in order], task.name), strict=True))
        replies = (answered[index] for index in range(len(labelled)))

        refuse_lost_marker(task, [text for index in range(len(own)) if (text := answered[index].text) is not None])
        items = [score_item(task, q, list(itertools.islice(replies, len(q.requests)))) for q in questions]
        for check, round_ in self._waiting.items():
            if self._advance(check, list(itertools.islice(replies, len(round_.requests)))):
                raise RuntimeError(f"check {check.name!r} has a second round among the items, which run once")
        names = [name for name in items[0].metrics if all(name in item.metrics for item in items)] if items else []
        return TaskRun(
            protocol=task.protocol,
            score=100 * fmean(item.score for item in items) if items else None,
            metrics={name: 100 * fmean(item.metrics[name] for item in items) for name in names},
            chance=100 * fmean(chance(task, question) for question in questions) if items else 0,
            items=items,
            tokens=self.tokens,
            **self._kept,
        )

    def _advance(self, check: Check, replies: Any) -> Round | None:
        """Runs the check's rounds until one is among the items, or it is done."""
        while True:
            try:
                round_ = self._rounds[check].send(replies)
            except StopIteration as done:
                kept = dict(check.kept(done.value))
                self._kept |= kept | {"observed": self._kept["observed"] | kept.get("observed", {})}
                return None
            if round_.among_items:
                return round_
            replies = self._ask(round_.requests, f"{self.plan.task.name}: {check.name}")

    def _ask(self, labelled: Sequence[tuple[str, Request]], stage: str) -> list[Reply]:
        replies = ask(self.session, labelled, stage, self.progress) if labelled else []
        for leader, *_ in share_forward_passes([request for _, request in labelled]):
            (label, request), tokenizer = labelled[leader], self.plan.task.encoder.tokenizer
            self.tokens += len(request.prompt) + generated_tokens(label, request, replies[leader], tokenizer)
        return replies
