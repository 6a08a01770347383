"""Probes as the engine under test scores them. One engine cannot measure a noise floor, so that is given."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from moeval import toplists
from moeval.asking import ask
from moeval.engines.protocol import Engine
from moeval.measure import probe_request, reading_of
from moeval.models import Checkpoint
from moeval.references import probes
from moeval.references.evidence import Distances, Probe, Probes
from moeval.report.progress import Progress
from moeval.runs import PATHS, UNKNOWN, Reading
from moeval.tasks.loaded import LoadedTask
from moeval.verdict.distances import LEAST_DOUBT

P99_OVER_MEAN = 10  # about what bfloat16 shows
# Rounding moves the logits' differences by about d / (1 − p), where d is the change in a log-probability.
# The floors measured on the other two scales, for the canary and Granite, lie within these multiples of that.
_ODDS_MULTIPLE, _TOP_MULTIPLE = 2.6, 6.0


def record(
    checkpoint: Checkpoint,
    engine: Engine,
    task: LoadedTask,
    count: int,
    before: Probes | None,
    given: float | None,
    progress: Progress,
) -> Probes | None:
    """The floor is `given`, or else that of the probes `before`. With neither there can be no probes."""
    chosen, _ = probes.candidates(task, count, progress) if before or given is not None else ([], [])
    if not chosen:
        return None
    unrounded = given is None and before is not None and before.healthy_unrounded is not None
    with engine.open(checkpoint, strict=True) as session:
        continued, generated = probes.continue_on(session, chosen, f"{task.name}: probe tokens", progress)
        path = getattr(session, "drift_paths", PATHS)[0]
        requests = [
            (c.question.id, probe_request(c.prompt, c.tokens, path, unrounded=unrounded, listing=True))
            for c in continued
        ]
        replies = ask(session, requests, f"{task.name}: probes", progress)
    readings = [reading_of(question.id, path, reply) for question, reply in zip(chosen, replies, strict=True)]
    # The generated values stand wherever scoring reveals none.
    made = [
        _as_read(Probe(**probe.identity, logprobs=list(reply.logprobs), healthy=0), [reading])
        for probe, reply, reading in zip(continued, generated, readings, strict=True)
    ]
    kept = Probes(
        dtype=engine.precision(checkpoint).dtype,
        asked_for=count,
        healthy_from=[],
        healthy_p99=0,
        coverage=None,
        probes=made,
    )
    return _with_floors(kept, before, given, unrounded=all(reading.unrounded for reading in readings))


def reread(before: Probes, readings: Sequence[Reading], dtype: str, given: float | None) -> Probes:
    """The same probes with these readings' log-probabilities."""
    made = [_as_read(probe, [reading for reading in readings if reading.id == probe.id]) for probe in before.probes]
    kept = before.model_copy(update={"dtype": dtype, "coverage": None, "probes": made})
    return _with_floors(kept, before, given, unrounded=readings[0].unrounded)


def _as_read(probe: Probe, readings: list[Reading]) -> Probe:
    first = readings[0]  # prefill, where the engine has it
    logprobs = [probe.logprobs[i] if i in first.unread else round(value, 6) for i, value in enumerate(first.logprobs)]
    read: dict[str, Any] = {"logprobs": logprobs, "top": None, "rivals": [], "rival_gaps": []}
    if first.top:
        read["top"] = toplists.pack(toplists.as_mappings(first.top), toplists.COMPARED)
        return probe.model_copy(update=read)
    # With no lists, the engine's own picks are all that is known of its alternatives.
    picks = [
        {reading.picks[index] for reading in readings} - {token, UNKNOWN} for index, token in enumerate(probe.tokens)
    ]
    return probe.model_copy(
        update=read | {"rivals": list(map(sorted, picks)), "rival_gaps": [[0.0] * len(p) for p in picks]}
    )


def _with_floors(kept: Probes, before: Probes | None, given: float | None, *, unrounded: bool) -> Probes:
    """Later runs must leave their logits unrounded exactly if this one did."""
    same = before is not None and before.digest == kept.digest
    floors: dict[str, list[Distances | None]] = {}
    about: dict[str, Any]
    if before is None or given is not None:
        floors["usual"] = [Distances(healthy=given or 0)] * len(kept.probes)
        floors["unrounded"] = floors["usual"]
        about = {"healthy_p99": P99_OVER_MEAN * (given or 0), "healthy_from": ["given by the user"]}
    else:
        floors = {"usual": [p.distances for p in before.probes], "unrounded": [p.unrounded for p in before.probes]}
        if not same:
            floors = {name: [_mean(column)] * len(kept.probes) for name, column in floors.items()}
        about = {
            "healthy_p99": before.healthy_p99,
            "healthy_from": before.healthy_from,
            "top_by_rank": before.top_by_rank,
        }
    usual, finer = (_on_every_scale(floors[name], kept.probes) for name in ("usual", "unrounded"))
    made = [
        probe.model_copy(update=dict(floor or {}) | {"unrounded": fine if unrounded else None, "other_recipe": None})
        for probe, floor, fine in zip(kept.probes, usual, finer, strict=True)
    ]
    return kept.model_copy(update=about | {"quantised": None, "probes": made})


def _mean(column: list[Distances | None]) -> Distances | None:
    if None in column:
        return None
    values = {name: [getattr(floor, name) for floor in column] for name in Distances.model_fields}
    return Distances(**{name: fmean(each) for name, each in values.items() if None not in each})


def _on_every_scale(column: list[Distances | None], made: list[Probe]) -> list[Distances | None]:
    """Estimates the floors that were not measured from the one in log-probability."""
    if (typical := _mean(column)) is None:
        return column
    doubts = -np.expm1(np.minimum([probe.logprobs for probe in made], 0))
    in_logits = typical.healthy / max(float(doubts.mean()), LEAST_DOUBT)
    shares = (doubts / (doubts + LEAST_DOUBT)).mean(1).tolist()
    return [
        Distances(
            healthy=floor.healthy,
            healthy_odds=round(_ODDS_MULTIPLE * in_logits * share, 7)
            if floor.healthy_odds is None
            else floor.healthy_odds,
            healthy_top=round(_TOP_MULTIPLE * in_logits, 7) if floor.healthy_top is None else floor.healthy_top,
        )
        for floor, share in zip(filter(None, column), shares, strict=True)
    ]
