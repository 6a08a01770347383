"""Turns what a night measured into references, without running anything."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from moeval.errors import BadInput
from moeval.references import replacing
from moeval.references.evidence import Probe, Probes, Reference
from moeval.references.replacing import P99_OVER_MEAN, Options, Refreshed
from moeval.references.rows import Key
from moeval.references.store import Store
from moeval.report.nights import Night, require_nights
from moeval.report.records import Status
from moeval.runs import UNKNOWN, Reading, Run

_ACCEPTABLE = (Status.PASS, Status.MEASURED, Status.REGRESSION)  # not what is waived, nor what ended in an error


class _Candidate(NamedTuple):
    run: Run
    probes: str | None


def accept(results: Path, store: Store, options: Options) -> Iterator[Refreshed]:
    night = require_nights(results)[-1]
    if not (candidates := _candidates(night)):
        raise BadInput(
            f"night {night.name} holds no run that can become a reference; "
            "a case that has no reference runs only with --moeval-no-reference"
        )
    for key, own in candidates.items():
        run, probes = _typical(own, key.task)
        measured, old = run.tasks[key.task], replacing.old_row(store, key)
        if measured.readings and probes != probe_digest(old):
            raise BadInput(f"{store.file(key.task)}: {key.model} has other probes than night {night.name} read")
        row = replacing.review(key, measured, old, options)
        dropped = old.evidence.by_id.keys() - {item.id for item in measured.items} if old and old.evidence else ()
        if dropped and not (row.objection or (options.reason or "").strip()):
            row = replace(row, objection=f"it lacks {len(dropped)} of the old row's items")
        if row.objection or options.dry_run:
            yield row
        else:
            drift = _reread(old, measured.readings, run, options.healthy_distance)
            yield replacing.write(store, row, run, drift, "self-recorded", options)


def keys_of(run: Run, checkpoint_dtype: str, extra_acc_spec: str | None) -> Iterator[Key]:
    for name, task in run.tasks.items():
        yield Key(
            task=name,
            model=run.model,
            precision=run.precision,
            checkpoint_dtype=checkpoint_dtype,
            protocol=task.protocol,
            extra_acc_spec=extra_acc_spec,
        )


def probe_digest(reference: Reference | None) -> str:
    probes = [(probe.id, probe.digest, probe.tokens) for probe in (reference.probes if reference else [])]
    return hashlib.sha256(repr(probes).encode()).hexdigest()[:16]


def _candidates(night: Night) -> dict[Key, list[_Candidate]]:
    found = defaultdict(list)
    for record in night.records():
        session = night.owners[record.id]
        for call in record.calls if record.status in _ACCEPTABLE else []:
            if session and call.run and (run := session.run(call.run)).fault is None:
                for key in keys_of(run, call.checkpoint_dtype, call.extra_acc_spec):
                    if run.tasks[key.task].items:
                        found[key].append(_Candidate(run, call.probes.get(key.task)))
    return found


def _typical(candidates: list[_Candidate], task: str) -> _Candidate:
    """Of the runs that hold the most, the one with the median score: a lucky one would alarm every night."""

    def extent(candidate: _Candidate) -> tuple[int, int]:
        return len(candidate.run.tasks[task].items), len(candidate.run.tasks[task].readings)

    most = max(map(extent, candidates))
    widest = sorted((c for c in candidates if extent(c) == most), key=lambda c: c.run.tasks[task].score or 0)
    return widest[len(widest) // 2]


def _reread(old: Reference | None, readings: list[Reading], run: Run, healthy: float | None) -> Probes | None:
    """The old probes with the night's log-probabilities. A night that did not read them leaves them as they were."""
    before = old.evidence.drift if old and old.evidence else None
    if before is None or not readings:
        return before
    probes = [_as_read(probe, [r for r in readings if r.id == probe.id], healthy) for probe in before.probes]
    given = {} if healthy is None else {"healthy_p99": P99_OVER_MEAN * healthy, "healthy_from": ["given by the user"]}
    return before.model_copy(update={"dtype": run.precision.dtype, "coverage": None, "probes": probes, **given})


def _as_read(probe: Probe, readings: list[Reading], healthy: float | None) -> Probe:
    rivals, gaps = [], []
    for index, (token, listed) in enumerate(zip(probe.tokens, probe.rivals, strict=True)):
        # What the accepted engine picks is no longer a rejected pick.
        picks = sorted({reading.picks[index] for reading in readings} - {token, UNKNOWN}) if listed else []
        rivals.append(picks + listed)
        gaps.append([0.0] * len(picks) + probe.rival_gaps[index])
    first = readings[0]  # prefill, where the engine has it
    logprobs = [probe.logprobs[i] if i in first.unread else round(value, 6) for i, value in enumerate(first.logprobs)]
    read = {"logprobs": logprobs, "rivals": rivals, "rival_gaps": gaps}
    return probe.model_copy(update=read if healthy is None else read | {"healthy": healthy})
