"""Turns what a night measured into references, without running anything."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from moeval.case import DEFAULT_REFERENCES
from moeval.errors import BadInput
from moeval.references import replacing
from moeval.references.evidence import Distances, Probe, Probes, Reference
from moeval.references.replacing import P99_OVER_MEAN, Options, Refreshed
from moeval.references.rows import Key
from moeval.references.store import Store
from moeval.report.nights import Night, require_nights
from moeval.report.records import Record, Status
from moeval.runs import UNKNOWN, Reading, Run

# Best first. Not what is waived, nor what ended in an error.
_ACCEPTABLE = (Status.PASS, Status.MEASURED, Status.REGRESSION)


class _Candidate(NamedTuple):
    record: Record
    run: Run
    probes: str | None


def accept(results: Path, references: Path | None, options: Options) -> Iterator[Refreshed]:
    """Each row goes to the folder that its case read, unless `references` names another."""
    night = require_nights(results)[-1]
    if not (candidates := _candidates(night)):
        raise BadInput(
            f"night {night.name} holds no run that can become a reference; "
            "a case that has no reference runs only with --moeval-no-reference"
        )
    stores = _stores({folder for folder, _ in candidates}, references, night.name)
    for (folder, key), own in candidates.items():
        store, (record, run, probes) = stores[folder], _typical(own, key.task)
        measured, old = run.tasks[key.task], replacing.old_row(store, key)
        if measured.readings and probes != probe_digest(old):
            raise BadInput(f"{store.file(key.task)}: {key.model} has other probes than night {night.name} read")
        row = replace(replacing.review(key, measured, old, options), taken_from=record.id)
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


def _candidates(night: Night) -> dict[tuple[Path, Key], list[_Candidate]]:
    found = defaultdict(list)
    for record in night.records():
        session = night.owners[record.id]
        for call in record.calls if record.status in _ACCEPTABLE else []:
            if session and call.run and (run := session.run(call.run)).fault is None:
                for key in keys_of(run, call.checkpoint_dtype, call.extra_acc_spec):
                    if run.tasks[key.task].items:
                        folder = Path(call.references or DEFAULT_REFERENCES)
                        found[folder, key].append(_Candidate(record, run, call.probes.get(key.task)))
    return found


def _stores(folders: set[Path], given: Path | None, night: str) -> dict[Path, Store]:
    if given and len(folders) > 1:
        raise BadInput(f"night {night} read {', '.join(sorted(map(str, folders)))}; --references cannot stand for all")
    if not given and (absent := sorted(folder for folder in folders - {DEFAULT_REFERENCES} if not folder.is_dir())):
        raise BadInput(f"night {night} read {absent[0]}, which is not here; go where pytest ran, or give --references")
    return {folder: Store(given or folder) for folder in folders}


def _typical(candidates: list[_Candidate], task: str) -> _Candidate:
    """Of the soundest cases' widest runs, the one with the median score: a lucky one would alarm every night."""

    def merit(candidate: _Candidate) -> tuple[int, ...]:
        measured = candidate.run.tasks[task]
        unrounded = any(reading.unrounded for reading in measured.readings)
        return -_ACCEPTABLE.index(candidate.record.status), len(measured.items), len(measured.readings), unrounded

    most = max(map(merit, candidates))
    widest = sorted((c for c in candidates if merit(c) == most), key=lambda c: c.run.tasks[task].score or 0)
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
    # Later runs must leave their logits unrounded exactly if this one did.
    unrounded = (probe.unrounded if healthy is None else Distances(healthy=healthy)) if first.unrounded else None
    read = {"logprobs": logprobs, "rivals": rivals, "rival_gaps": gaps, "unrounded": unrounded}
    # The old distance in log-odds would go on gating beside the given one.
    return probe.model_copy(update=read if healthy is None else read | {"healthy": healthy, "healthy_odds": None})
