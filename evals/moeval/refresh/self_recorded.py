"""Probes as the engine under test scores them. One engine cannot measure a noise floor, so that is given."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from moeval.engines.checkpoint import Checkpoint
from moeval.engines.protocol import Engine, capabilities_of
from moeval.formats import top_k
from moeval.formats.evidence import NoiseFloor, Probe, Probes
from moeval.formats.run import UNKNOWN, TokenLogprobs
from moeval.gate.asking import ask
from moeval.refresh import probes
from moeval.tasks.loaded import LoadedTask
from moeval.util.progress import Progress
from moeval.verdict.distances import LEAST_DOUBT
from moeval.verdict.drift import logprobs_of, probe_request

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
    float32_logits = given is None and before is not None and before.mean_float32_floor is not None
    with engine.open(checkpoint, strict=True) as session:
        continued, generated = probes.continue_on(session, chosen, f"{task.name}: probe tokens", progress)
        phase = capabilities_of(session).phases[0]
        requests = [
            (c.question.id, probe_request(c.prompt, c.tokens, phase, float32_logits, listing=True)) for c in continued
        ]
        replies = ask(session, requests, f"{task.name}: probes", progress)
    token_logprobs = [logprobs_of(question.id, phase, reply) for question, reply in zip(chosen, replies, strict=True)]
    # The generated values stand wherever scoring reveals none.
    made = [
        _as_scored(Probe(**probe.identity, logprobs=list(reply.logprobs), floor_logprob=0), [scored])
        for probe, reply, scored in zip(continued, generated, token_logprobs, strict=True)
    ]
    kept = Probes(
        dtype=engine.precision(checkpoint).dtype,
        asked_for=count,
        floor_from=[],
        floor_p99=0,
        coverage=None,
        probes=made,
    )
    return _with_floors(kept, before, given, float32_logits=all(scored.float32_logits for scored in token_logprobs))


def rescored(before: Probes, token_logprobs: Sequence[TokenLogprobs], dtype: str, given: float | None) -> Probes:
    """The same probes with these log-probabilities."""
    made = [
        _as_scored(probe, [scored for scored in token_logprobs if scored.id == probe.id]) for probe in before.probes
    ]
    kept = before.model_copy(update={"dtype": dtype, "coverage": None, "probes": made})
    return _with_floors(kept, before, given, float32_logits=token_logprobs[0].float32_logits)


def _as_scored(probe: Probe, token_logprobs: list[TokenLogprobs]) -> Probe:
    first = token_logprobs[0]  # prefill, where the engine has it
    logprobs = [probe.logprobs[i] if i in first.missing else round(value, 6) for i, value in enumerate(first.logprobs)]
    update: dict[str, Any] = {"logprobs": logprobs, "top": None, "alternatives": [], "alternative_gaps": []}
    if first.top:
        update["top"] = top_k.pack(top_k.as_mappings(first.top), top_k.COMPARED)
        return probe.model_copy(update=update)
    # With no lists, the engine's chosen tokens are all that is known of its alternatives.
    chosen = [
        {scored.chosen[index] for scored in token_logprobs} - {token, UNKNOWN}
        for index, token in enumerate(probe.tokens)
    ]
    return probe.model_copy(
        update=update
        | {"alternatives": list(map(sorted, chosen)), "alternative_gaps": [[0.0] * len(p) for p in chosen]}
    )


def _with_floors(kept: Probes, before: Probes | None, given: float | None, *, float32_logits: bool) -> Probes:
    """Later runs must keep their logits in float32 exactly if this one did."""
    same = before is not None and before.digest == kept.digest
    floors: dict[str, list[NoiseFloor | None]] = {}
    about: dict[str, Any]
    if before is None or given is not None:
        floors["usual"] = [NoiseFloor(floor_logprob=given or 0)] * len(kept.probes)
        floors["float32"] = floors["usual"]
        about = {"floor_p99": P99_OVER_MEAN * (given or 0), "floor_from": ["given by the user"]}
    else:
        floors = {"usual": [p.noise_floor for p in before.probes], "float32": [p.float32_floor for p in before.probes]}
        if not same:
            floors = {name: [_mean(column)] * len(kept.probes) for name, column in floors.items()}
        about = {
            "floor_p99": before.floor_p99,
            "floor_from": before.floor_from,
            "top_by_rank": before.top_by_rank,
        }
    usual, finer = (_on_every_scale(floors[name], kept.probes) for name in ("usual", "float32"))
    made = [
        probe.model_copy(
            update=dict(floor or {}) | {"float32_floor": fine if float32_logits else None, "other_recipe": None}
        )
        for probe, floor, fine in zip(kept.probes, usual, finer, strict=True)
    ]
    return kept.model_copy(update=about | {"quantised": None, "probes": made})


def _mean(column: list[NoiseFloor | None]) -> NoiseFloor | None:
    if None in column:
        return None
    values = {name: [getattr(floor, name) for floor in column] for name in NoiseFloor.model_fields}
    return NoiseFloor(**{name: fmean(each) for name, each in values.items() if None not in each})


def _on_every_scale(column: list[NoiseFloor | None], made: list[Probe]) -> list[NoiseFloor | None]:
    """Estimates the floors that were not measured from the one in log-probability."""
    if (typical := _mean(column)) is None:
        return column
    doubts = -np.expm1(np.minimum([probe.logprobs for probe in made], 0))
    in_logits = typical.floor_logprob / max(float(doubts.mean()), LEAST_DOUBT)
    shares = (doubts / (doubts + LEAST_DOUBT)).mean(1).tolist()
    estimates = (
        {
            "floor_log_odds": round(_ODDS_MULTIPLE * in_logits * share, 7),
            "floor_top_k": round(_TOP_MULTIPLE * in_logits, 7),
        }
        for share in shares
    )
    measured = (floor.model_dump(by_alias=False, exclude_none=True) for floor in filter(None, column))
    return [NoiseFloor(**estimated | known) for estimated, known in zip(estimates, measured, strict=True)]
