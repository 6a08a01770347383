"""The command line that reproduces a case, quoted for a shell."""

import json
import re
import shlex
from dataclasses import replace
from typing import Any

from moeval.case import DEFAULT_REFERENCES, Case
from moeval.engines.specs import Transformers
from moeval.settings import flatten
from moeval.tasks.spec import TASK_SETTINGS
from moeval.verdict.results import Outcome, TaskResult

_ITEMS_RERUN = 10


def command(verb: str, case: Case, *extra: str) -> str:
    """Task settings are taken from the case's first task, since the command line gives all tasks the same."""
    first, model = case.tasks[0], case.model
    words = ["moeval", verb, model.name, *(word for task in case.tasks for word in ("--task", task.name))]
    options: dict[str, Any] = {
        "--samples": first.samples,
        "--items": ",".join(item for task in case.tasks for item in task.items or ()),
        "--engine": None if case.engine.name == ("transformers" if verb == "refresh" else "stack") else case.engine.name,
        "--path": model.path,
        "--revision": model.revision,
        "--tokenizer": model.tokenizer,
        "--data": case.data,
        "--references": None if case.references.resolve() == DEFAULT_REFERENCES.resolve() else case.references,
        "--extra-acc-spec": case.extra_acc_spec,
        "--fault": case.fault,
    }
    words += [word for option, value in options.items() if value for word in (option, str(value))]
    settings = flatten(case.engine.settings) | first.model_dump(mode="json", include=set(TASK_SETTINGS), exclude_unset=True)
    words += [word for key, value in settings.items() for word in ("--set", f"{key}={_yaml(value)}")]
    return shlex.join([*words, *extra])


def after(case: Case, result: TaskResult) -> list[str]:
    """What to type next, given the result of a case's only task."""
    [task] = case.tasks
    if result.outcome is Outcome.NOT_COMPARABLE or result.reference is None:
        precision = {key: value for key, value in case.engine.settings.items() if key in ("dtype", "quant_algo")}
        whole = task.model_copy(update={"items": None})
        return [command("refresh", replace(case, engine=Transformers(**precision), tasks=(whole,), fault=None))]
    if result.outcome is not Outcome.REGRESSION:
        return []
    found = []
    if result.paired and result.paired.lost and not task.items:
        lost = task.model_copy(update={"items": tuple(result.paired.lost[:_ITEMS_RERUN]), "samples": None})
        found.append(command("check", replace(case, tasks=(lost,))))
    if case.engine.name == "stack" and any(finding.failed for finding in result.drift):
        whole = task.model_copy(update={"items": None, "samples": None})
        found.append(command("explain", replace(case, tasks=(whole,))))
    return found or [command("check", case)]


def _yaml(value: Any) -> str:
    plain = isinstance(value, str) and re.fullmatch(r"[A-Za-z/][\w./-]*(:\w+)?", value)
    return value if plain and value.lower() not in ("true", "false", "null") else json.dumps(value, separators=(",", ":"))
