"""Runs and references made from plain numbers."""

from statistics import fmean

import numpy as np

from moeval.precision import Precision
from moeval.references.evidence import Evidence, Probe, Probes, Reference, to_columns
from moeval.references.rows import Row
from moeval.runs import PATHS, EngineReport, Item, Provenance, Reading, Run, TaskRun
from moeval.tasks.spec import Protocol

PROTOCOL = Protocol(num_fewshot=5)
ENGINE = EngineReport(name="transformers", device="cpu")
PROVENANCE = Provenance(date="2026-01-01T00:00:00+00:00", commit=None, weights="0123", versions={})
ORIGIN = {"format": 1, "source": "transformers", "protocol": {"num_fewshot": 5}}
HEALTHY, LOGPROB, PICK, RIVAL, FAR_RIVAL = 0.01, -0.5, 7, 8, 9


def items(scores, leaf="task"):
    return [
        Item(
            id=f"{leaf}/{row}",
            prompt_hash=f"p{row}",
            tokens_hash=f"{row:08x}" * 8,
            score=score,
            metrics={"acc,none": score},
            finish_reason="stop",
        )
        for row, score in enumerate(scores)
    ]


def task_run(chosen, readings=(), chance=0.0):
    score = 100 * fmean(item.score for item in chosen) if chosen else None
    return TaskRun(protocol=PROTOCOL, score=score, items=chosen, readings=list(readings), chance=chance)


def run(**tasks):
    precision = Precision(dtype="bfloat16")
    return Run(model="m", precision=precision, engine=ENGINE, provenance=PROVENANCE, seconds=1, tasks=tasks)


def probes(count=32, length=64, healthy=HEALTHY, p99=0.1):
    columns = {
        "tokens": [PICK] * length,
        "logprobs": [LOGPROB] * length,
        "rivals": [[RIVAL, FAR_RIVAL]] * length,
        "rival_gaps": [[0.1, 9.0]] * length,
    }
    made = [Probe(id=f"task/{row}", digest=f"{row:08x}", healthy=healthy, **columns) for row in range(count)]
    return Probes(dtype="float32", asked_for=count, healthy_from=[], healthy_p99=p99, coverage=None, probes=made)


def readings(changes, paths=PATHS, picks=None):
    """`changes` is [probe, token]: how far each log-probability fell."""
    picks = np.full(np.shape(changes), PICK) if picks is None else picks
    return [
        Reading(id=f"task/{row}", path=path, logprobs=(LOGPROB - change).tolist(), picks=picks[row].tolist())
        for row, change in enumerate(changes)
        for path in paths
    ]


def moved(ratio=1.0, count=32, length=64):
    return np.full((count, length), HEALTHY * ratio)


def evidence(chosen, drift=None):
    return Evidence(engine=ENGINE, provenance=PROVENANCE, items=to_columns(chosen), drift=drift)


def recorded(scores, drift=None, origin=None, **overrides):
    origin = ORIGIN | {"evidence": "evidence/e.json", "sha256": "0"} | (origin or {})
    row = Row(**{"accuracy": round(100 * fmean(scores), 3), "moeval": origin} | overrides)
    return Reference(row, "task.yaml:2", evidence(items(scores), drift))


def bare(accuracy, **overrides):
    return Reference(Row(accuracy=accuracy, **overrides), "task.yaml:2")


def right(count, total):
    return [1.0] * count + [0.0] * (total - count)
