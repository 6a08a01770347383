"""One side of a comparison: a run file, or what lm-eval wrote with --log_samples."""

import codecs
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt

from moeval.formats.run import Item, read_run, values_of
from moeval.formats.task import TaskProtocol
from moeval.util.errors import BadInput
from moeval.util.schema import parse

MAX_LINE_BYTES = 64 * 2**20
MAX_LOG_BYTES = 4 * 2**30
UNNAMED = "samples"  # the task of a log whose file was renamed
_LOG_NAME = re.compile(r"samples_(\S+?)(_\d{4}-\d\d-\d\dT.*)?\.jsonl", re.IGNORECASE)


@dataclass(frozen=True)
class Answers:
    items: list[Item]
    protocol: TaskProtocol | None = None
    chance: float = 0.0


@dataclass(frozen=True)
class Side:
    kind: Literal["run", "log"]  # a log has no tokens: its `tokens_hash` covers choices, target and generation settings
    tasks: dict[str, Answers]


class _Sample(BaseModel):
    """One line of a log: an item under one filter."""

    doc_id: NonNegativeInt
    filter: str = "none"
    metrics: list[str] = []
    prompt_hash: str
    target_hash: str
    arguments: dict[str, Any] | list[Any]
    resps: list[Any]


def read_side(path: Path, metric: str | None) -> Side:
    if path.is_dir() or path.suffix.lower() == ".jsonl":
        logs = _logs_in(path) if path.is_dir() else {_task_of(path): path}
        return Side("log", {task: _read_log(file, task, metric) for task, file in logs.items()})
    if path.name.startswith("results_") and any(path.parent.glob("samples_*.jsonl")):
        raise BadInput(f"{path} holds only lm-eval's totals; give its folder, or a samples_*.jsonl file")
    run = read_run(path)
    if run.provenance.weights == "random":
        raise BadInput(f"{path} was run with random weights, whose answers mean nothing")
    tasks = {}
    for name, task in run.tasks.items():
        if not task.items:
            raise BadInput(f"{path} holds no items of {name}")
        items = [_rescored(item, metric, str(path)) for item in task.items] if metric else task.items
        tasks[name] = Answers(items, task.protocol, task.chance)
    return Side("run", tasks)


def _logs_in(folder: Path) -> dict[str, Path]:
    logs: dict[str, Path] = {}
    for file in sorted(file for file in folder.rglob("*") if _LOG_NAME.fullmatch(file.name)):
        if (other := logs.setdefault(_task_of(file), file)) != file:
            raise BadInput(f"{other} and {file} are two logs of one task; give one of them, or a folder with one")
    if not logs:
        raise BadInput(f"{folder} holds no samples_*.jsonl file; run lm-eval with --log_samples")
    return logs


def _task_of(log: Path) -> str:
    return named[1] if (named := _LOG_NAME.fullmatch(log.name)) else UNNAMED


def _read_log(path: Path, task: str, metric: str | None) -> Answers:
    items: dict[int, Item] = {}
    guesses = {}
    for where, fields in _lines(path):
        sample = parse(_Sample, fields, where)
        metric = metric or next(iter(sample.metrics), None)
        if metric is None:
            raise BadInput(f"{where}: the log does not list its metrics; name one with --metric")
        name = metric.partition(",")[0]
        new = _item(task, sample, {f"{name},{sample.filter}": _share(fields, name, where)})
        old = items.get(sample.doc_id, new)
        same = (old.prompt_hash, old.tokens_hash) == (new.prompt_hash, new.tokens_hash)
        if not same or old.metrics | new.metrics != new.metrics | old.metrics:
            raise BadInput(f"{where}: doc_id {sample.doc_id} is listed twice, with different results")
        items[sample.doc_id] = new.model_copy(update={"metrics": old.metrics | new.metrics})
        guesses[sample.doc_id] = 1 / len(sample.resps) if len(sample.resps) > 1 else 0
    if not items:
        raise BadInput(f"{path} holds no samples")
    filters = max(len(item.metrics) for item in items.values())
    if short := [item.id for item in items.values() if len(item.metrics) < filters]:
        raise BadInput(f"{path} is truncated: {short[0]} lacks the line of a filter that other items have")
    scored = [_rescored(item, str(metric), str(path)) for item in items.values()]
    return Answers(scored, chance=100 * fmean(guesses.values()))


def _lines(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        if path.stat().st_size > MAX_LOG_BYTES:
            raise BadInput(f"{path} is larger than the limit of {MAX_LOG_BYTES // 2**20} MB")
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
                if len(line) > MAX_LINE_BYTES:
                    raise BadInput(f"{path}:{number}: longer than the limit of {MAX_LINE_BYTES // 2**20} MB")
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield f"{path}:{number}", json.loads(line.decode("utf-8-sig"))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text") from None
    except (ValueError, RecursionError):
        raise BadInput(f"{path}:{number}: truncated or corrupt: expected one JSON object a line") from None


def _share(fields: dict[str, Any], metric: str, where: str) -> float:
    if metric not in fields:
        raise BadInput(f"{where}: no metric {metric!r}; there is {', '.join(fields.get('metrics', []))}")
    try:
        if 0 <= (value := float(fields[metric])) <= 1:
            return value
    except (TypeError, ValueError):
        pass
    raise BadInput(f"{where}: {metric} is {fields[metric]!r:.40}, not a score from 0 to 1; name another with --metric")


def _item(task: str, sample: _Sample, metrics: dict[str, float]) -> Item:
    asked = json.dumps([sample.arguments, sample.target_hash], sort_keys=True)
    response: Any = sample.resps
    for _ in range(2):  # a list of requests, each with a list of repeats
        response = response[0] if isinstance(response, list) and response else None
    return Item(
        id=f"{task}/{sample.doc_id}",
        prompt_hash=sample.prompt_hash,
        tokens_hash=hashlib.sha256(asked.encode()).hexdigest(),
        score=0,
        metrics=metrics,
        finish_reason="scored",
        text=response if isinstance(response, str) else None,
    )


def _rescored(item: Item, metric: str, where: str) -> Item:
    if not (values := values_of(item.metrics, metric)):
        raise BadInput(f"{where}: {item.id} has no metric {metric!r}; it has {', '.join(item.metrics)}")
    return item.model_copy(update={"score": fmean(values)})
