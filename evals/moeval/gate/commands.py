"""The command line that reproduces a case, quoted for a shell."""

import json
import re
import shlex
from dataclasses import replace
from typing import Any

from moeval.engines.built_in import ENGINES
from moeval.engines.checkpoint import Checkpoint
from moeval.engines.protocol import Engine, traits_of
from moeval.engines.transformers.spec import Transformers
from moeval.formats.result import Outcome, TaskResult
from moeval.formats.task import TASK_SETTINGS
from moeval.gate.case import DEFAULT_REFERENCES, Case
from moeval.util.settings import flatten
from moeval.verdict import selection

_ITEMS_RERUN = 10


def command(verb: str, case: Case, *extra: str) -> str:
    """Task settings are taken from the case's first task, since the command line gives all tasks the same."""
    first, model, engine = case.tasks[0], case.model, _engine_name(case.engine)
    words = ["moeval", verb, model.name, *(word for task in case.tasks for word in ("--task", task.name))]
    options: dict[str, Any] = {
        "--samples": first.samples,
        "--items": ",".join(item for task in case.tasks for item in task.items or ()),
        "--engine": None if engine == ("transformers" if verb == "refresh" else "stack") else engine,
        "--path": model.path,
        "--revision": model.revision,
        "--tokenizer": model.tokenizer,
        "--data": case.data,
        "--references": None if case.references.resolve() == DEFAULT_REFERENCES.resolve() else case.references,
        "--extra-acc-spec": case.extra_acc_spec,
        "--fault": case.fault,
        "--checks": ",".join(case.checks) if verb == "check" and case.checks != (selection.DEFAULT,) else None,
    }
    words += [word for option, value in options.items() if value for word in (option, str(value))]
    settings = flatten(case.engine.settings) | first.model_dump(
        mode="json", include=set(TASK_SETTINGS), exclude_unset=True
    )
    words += [word for key, value in settings.items() for word in ("--set", f"{key}={_yaml(value)}")]
    return shlex.join([*words, *extra])


def after(case: Case, checkpoint: Checkpoint, result: TaskResult) -> list[str]:
    """What to type next, given the result of a case's only task."""
    [task] = case.tasks
    if result.outcome is Outcome.NOT_COMPARABLE or result.reference is None:
        whole = task.model_copy(update={"items": None})
        recorder = _recorder(case.engine, checkpoint)
        return [command("refresh", replace(case, engine=recorder, tasks=(whole,), fault=None))]
    if result.outcome is not Outcome.REGRESSION:
        return []
    found = []
    if result.paired and result.paired.lost and not (task.items or task.temperature):
        lost = task.model_copy(update={"items": tuple(result.paired.lost[:_ITEMS_RERUN]), "samples": None})
        found.append(command("check", replace(case, tasks=(lost,))))
    if traits_of(case.engine).can_be_opened_up and any(finding.failed for finding in result.drift):
        whole = task.model_copy(update={"items": None, "samples": None})
        found.append(command("explain", replace(case, tasks=(whole,))))
    return found or [command("check", case)]


def _recorder(engine: Engine, checkpoint: Checkpoint) -> Engine:
    """transformers, unless it cannot run the engine's precision: its row would then never match."""
    if (reference := Transformers.matching(engine.precision(checkpoint), checkpoint)) is None:
        return engine
    by_default = {"dtype": checkpoint.dtype, "quant_algo": checkpoint.quant_algo}
    return Transformers(**{k: v for k, v in reference.settings.items() if k in engine.settings or v != by_default[k]})


def _engine_name(engine: Engine) -> str:
    kind = type(engine)
    return engine.name if ENGINES.get(engine.name) is kind else f"{kind.__module__}:{kind.__qualname__}"


def _yaml(value: Any) -> str:
    plain = isinstance(value, str) and re.fullmatch(r"[A-Za-z/][\w./-]*(:\w+)?", value)
    return (
        value
        if plain and value.lower() not in ("true", "false", "null")
        else json.dumps(value, separators=(",", ":"), default=str)
    )
