"""`moeval explain`: reduces a failing configuration by quick runs, then finds where its output goes wrong."""

import functools
import warnings
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

from moeval import gate
from moeval.diagnose.explain.divergence import Divergence
from moeval.diagnose.explain.locate import locate
from moeval.diagnose.explain.reduce import smallest_failing
from moeval.diagnose.explain.settings import Differences
from moeval.engines.protocol import traits_of
from moeval.engines.stack.faults import Inactive
from moeval.engines.stack.spec import Stack
from moeval.formats.result import Outcome
from moeval.gate import commands
from moeval.gate.case import Case
from moeval.gate.lookup import choose_keys
from moeval.gate.planning import key_of, load, plan
from moeval.store.references import Store
from moeval.util.errors import BadInput, NotFinite
from moeval.util.progress import Progress, silent
from moeval.util.schema import Versioned, stored_as
from moeval.util.settings import Settings


class Explanation(Versioned):
    format: Literal[1] = 1
    failure: str | None  # None when the configuration passes the drift check
    runs: int
    differences: Settings = {}  # from the plain configuration
    culprits: Settings = {}  # empty when the plain configuration fails too
    divergence: Annotated[Divergence | None, stored_as("departure")] = None
    command: str | None = None


class _Failure(NamedTuple):
    summary: str
    suspects: list[str]
    decode: bool


def explain(case: Case, progress: Progress = silent) -> Explanation:
    if not traits_of(case.engine).can_be_opened_up:
        raise BadInput("explain changes the stack's settings and looks inside it; it cannot do that to another engine")
    case = replace(case, checks=("drift",), no_reference=False)
    checkpoint, tasks = load(case)
    differences = Differences(Stack(**case.engine.settings), checkpoint)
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
    as_judged, keys, _ = choose_keys(smallest, checkpoint, {task.name: key_of(smallest, checkpoint, loaded)})
    work = plan(as_judged, loaded, Store(case.references).find(keys[task.name]), progress)
    return Explanation(
        failure=first.summary,
        runs=runs,
        differences=differences.values,
        culprits={key: differences.values[key] for key in culprits},
        divergence=locate(as_judged, checkpoint, work, failure.suspects, failure.decode, progress),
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
    summary = " and ".join(f"{finding.phase} ({finding.ratio:.1f}× the noise floor)" for finding in failed)
    return _Failure(
        f"{name} drifts in {summary}", [moved.probe for moved in failed[0].worst], failed[0].phase == "decode"
    )
