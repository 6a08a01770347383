"""Judges the replies that the other below_noise benchmarks have kept, and writes the result files.

python benchmarks/below_noise_report.py trials    every trial's verdict
python benchmarks/below_noise_report.py budget    false alarms when whole probes of healthy runs are resampled
"""

import json
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields, replace
from typing import Any

import numpy as np
import typer

from below_noise_runs import RESULTS, Saved, saved, write
from moeval.formats.checkpoint_probes import CheckpointProbes
from moeval.formats.run import PHASES
from moeval.verdict.below_noise import phase
from moeval.verdict.below_noise.moves import Moves, moves_of

_AT_ONCE = 50

app = typer.Typer(add_completion=False)


@app.command()
def trials() -> None:
    write("below_noise", [each.judged() for each in saved()])


def drawn_rows(probes: CheckpointProbes, rng: np.random.Generator) -> np.ndarray:
    """Each probe gives way to one drawn from those of its size that hold the same signatures."""
    alike: dict[tuple[Any, ...], list[np.ndarray]] = {}
    for probe in probes.header.texts.probes:
        holds = (probe.rows.start in signature.rows for signature in probes.signatures)
        alike.setdefault((bool(probe.length), *holds), []).append(np.arange(probe.rows.start, probe.rows.stop))
    rows = np.arange(len(probes.tokens))
    for group in map(np.array, alike.values()):
        rows[group] = group[rng.integers(len(group), size=len(group))]
    return rows


def resampled(moves: Moves, rows: np.ndarray) -> Moves:
    by_run = {"healthy": moves.healthy[:, rows], "own": moves.own[:, rows], "probe": moves.probe}
    return Moves(**{f.name: getattr(moves, f.name)[rows] for f in fields(moves) if f.name not in by_run}, **by_run)


def alarms(each: Saved, seed: int) -> Counter[str]:
    stored, rng, counts = each.reference.calibrated, np.random.default_rng(seed), Counter[str]()
    by_phase = ([s for s in each.run.checkpoint_logprobs if s.phase == name] for name in PHASES)
    phases, whole = [moves_of(stored, scored, each.run.quantiser) for scored in by_phase if scored], stored.probes
    for _ in range(_AT_ONCE):
        rows = drawn_rows(whole, rng)
        short = rows[: len(whole.routes)]
        signatures = [s._replace(changes=s.changes[np.searchsorted(s.rows, rows[s.rows])]) for s in whole.signatures]
        probes = replace(whole, routes=whole.routes[short], shares=whole.shares[short], signatures=signatures)
        measured = [phase.measure(resampled(moves, rows), probes, 1.5) for moves in phases]
        failed = {
            "causes": any(estimate.failed for own in measured for estimate in own.estimates),
            "experts": any(own.scan and own.scan.failed for own in measured),
            "length": any(own.lengths and own.lengths.failing_from for own in measured),
        }
        counts.update(failed | {"any": any(failed.values()), "cases": 1})
    return Counter({name: int(count) for name, count in counts.items()})


@app.command()
def budget(names: list[str], cases: int = 1000, workers: int = 1, model: str = "") -> None:
    """NAMES are those of healthy trials, such as vLLM. Other trials' rows stay in the result file."""
    chosen = [each for each in saved() if not each.faulty and each.name in names and each.key.model.endswith(model)]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [[pool.submit(alarms, each, seed) for seed in range(cases // _AT_ONCE)] for each in chosen]
        kept = json.loads((RESULTS / "below_noise_budget.json").read_text())
        rows = {(row["model"], row["name"]): row for row in kept}
        for each, own in zip(chosen, futures, strict=True):
            total = sum((future.result() for future in own), Counter[str]())
            counts = {name: total[name] for name in ("cases", "causes", "experts", "length", "any")}
            rows[each.key.model, each.name] = row = {"model": each.key.model, "name": each.name, **counts}
            print(row, flush=True)
            write("below_noise_budget", [rows[key] for key in sorted(rows)])


if __name__ == "__main__":
    app()
