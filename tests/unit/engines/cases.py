"""Small cases on the canary's tasks."""

import functools
from pathlib import Path

from moeval import Task, canary
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.gate.case import Case

MODEL = Model(name=canary.NAME)
UNUSED = Path("none")  # a references folder, for a run that reads none


def case(engine, references=UNUSED, *tasks, **fields):
    tasks = tasks or (Task("canary_choice", samples=8),)
    return Case(model=MODEL, engine=engine, tasks=tasks, references=references, **fields)


@functools.cache
def checkpoint():
    return Checkpoint(MODEL)


def answer(engine, *requests):
    with engine.open(checkpoint(), strict=True) as session:
        return session.answer(requests, lambda count: None)
