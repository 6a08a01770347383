"""`moeval explain`: reduces a failing configuration by quick runs, then finds where its output goes wrong."""

import functools
import warnings
from dataclasses import replace
from typing import Literal, NamedTuple

from moeval import gate
from moeval.case import Case
from moeval.engines.faults import Inactive
from moeval.engines.specs import Stack
from moeval.errors import BadInput, NotFinite
from moeval.explain.departure import Departure
from moeval.explain.locate import locate
from moeval.explain.reduce import smallest_failing
from moeval.explain.settings import Differences
from moeval.references.lookup import choose_keys
from moeval.references.store import Store
from moeval.report import commands
from moeval.report.progress import Progress, silent
from moeval.schema import Frozen
from moeval.settings import Settings
from moeval.verdict.results import Outcome


class Explanation(Frozen):
    format: Literal[1] = 1
    failure: str | None  # None when the configuration passes the drift check
    runs: int
    differences: Settings = {}  # from the plain configuration
    culprits: Settings = {}  # empty when the plain configuration fails too
    departure: Departure | None = None
    command: str | None = None


class _Failure(NamedTuple):
    summary: str
    suspects: list[str]
    decode: bool


def explain(case: Case, progress: Progress = silent) -> Explanation:
    if not isinstance(asked := case.engine, Stack):
        raise BadInput("explain changes the stack's settings and looks inside it; it cannot do that to another engine")
    case = replace(case, checks=("drift",), no_reference=False)
    checkpoint, tasks = gate.load(case)
    differences = Differences(asked, checkpoint)
    runs = 0
    for task, loaded in zip(case.tasks, tasks, strict=True):  # noqa: B007
        runs += 1
        if first := _failure(replace(case, tasks=(task,)), progress):
            break
    else:
        return Explanation(failure=None, runs=runs)
    failures = {tuple(differences.values): first}

    def variant(keys: tuple[str, ...]) -> Case | None:
        stack = differences.stack(keys)
        return replace(case, engine=stack, tasks=(task,)) if stack else None

    @functools.cache
    def fails(keys: tuple[str, ...]) -> bool:
        nonlocal runs
        if keys not in failures and (trial := variant(keys)):
            runs += 1
            if failure := _failure(trial, progress):
                failures[keys] = failure
        return keys in failures

    with warnings.catch_warnings(action="ignore", category=Inactive):  # switching a trigger off is the point
        culprits = () if fails(()) else smallest_failing(list(differences.values), fails)
    smallest, failure = variant(culprits) or replace(case, tasks=(task,)), failures[culprits]
    as_judged, keys, _ = choose_keys(smallest, checkpoint, {task.name: gate.key_of(smallest, checkpoint, loaded)})
    plan = gate.plan(as_judged, loaded, Store(case.references).find(keys[task.name]), progress)
    return Explanation(
        failure=first.summary,
        runs=runs,
        differences=differences.values,
        culprits={key: differences.values[key] for key in culprits},
        departure=locate(as_judged, checkpoint, plan, failure.suspects, failure.decode, progress),
        command=commands.command("check", smallest),
    )


def _failure(case: Case, progress: Progress) -> _Failure | None:
    [name] = [task.name for task in case.tasks]
    try:
        result = gate.check(case, progress).tasks[name]
    except NotFinite as error:
        return _Failure(f"{name}: {error}", [error.item], error.decode)
    if result.outcome not in (Outcome.PASS, Outcome.REGRESSION):
        raise BadInput(f"{name} cannot be judged: {'; '.join(result.notes)}")
    if not (failed := [finding for finding in result.drift if finding.failed]):
        return None
    summary = " and ".join(f"{finding.path} ({finding.ratio:.1f}× healthy)" for finding in failed)
    return _Failure(
        f"{name} drifts in {summary}", [moved.probe for moved in failed[0].worst], failed[0].path == "decode"
    )
