"""Runs and references made from plain numbers."""

from statistics import fmean

import numpy as np

from moeval.formats.evidence import Evidence, Probe, Probes, Reference, to_columns
from moeval.formats.precision import Precision
from moeval.formats.row import Row
from moeval.formats.run import PHASES, EngineReport, Item, Provenance, Run, TaskRun, TokenLogprobs
from moeval.formats.task import TaskProtocol

PROTOCOL = TaskProtocol(num_fewshot=5)
ENGINE = EngineReport(name="transformers", device="cpu")
PROVENANCE = Provenance(date="2026-01-01T00:00:00+00:00", commit=None, weights="0123", versions={})
ORIGIN = {"format": 1, "source": "transformers", "protocol": {"num_fewshot": 5}}
HEALTHY, LOGPROB, CHOSEN, ALTERNATIVE, FAR_ALTERNATIVE = 0.01, -0.5, 7, 8, 9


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


def task_run(chosen, scored=(), chance=0.0):
    score = 100 * fmean(item.score for item in chosen) if chosen else None
    return TaskRun(protocol=PROTOCOL, score=score, items=chosen, token_logprobs=list(scored), chance=chance)


def run(**tasks):
    precision = Precision(dtype="bfloat16")
    return Run(model="m", precision=precision, engine=ENGINE, provenance=PROVENANCE, seconds=1, tasks=tasks)


def probes(count=32, length=64, floor=HEALTHY, p99=0.1):
    columns = {
        "tokens": [CHOSEN] * length,
        "logprobs": [LOGPROB] * length,
        "alternatives": [[ALTERNATIVE, FAR_ALTERNATIVE]] * length,
        "alternative_gaps": [[0.1, 9.0]] * length,
    }
    made = [Probe(id=f"task/{row}", digest=f"{row:08x}", floor_logprob=floor, **columns) for row in range(count)]
    return Probes(dtype="float32", asked_for=count, floor_from=[], floor_p99=p99, coverage=None, probes=made)


def token_logprobs(changes, phases=PHASES, chosen=None):
    """`changes` is [probe, token]: how far each log-probability fell."""
    chosen = np.full(np.shape(changes), CHOSEN) if chosen is None else chosen
    return [
        TokenLogprobs(id=f"task/{row}", phase=phase, logprobs=(LOGPROB - change).tolist(), chosen=chosen[row].tolist())
        for row, change in enumerate(changes)
        for phase in phases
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
