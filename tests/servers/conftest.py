"""Runs cases on real servers. With SERVERS_RESULTS=FILE, their outcomes and times are written there."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from moeval import Task, canary, gate
from moeval.engines.checkpoint import Model
from moeval.gate.case import Case
from moeval.refresh.baseline import BaselineServer
from moeval.report.terminal import render
from servers import running

_STARTED = time.monotonic()
_cases, _cpu_by_process = [], {}


def cpu_since_last_case():
    """Of this process and the servers, with their starts."""
    before = sum(_cpu_by_process.values())
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            _cpu_by_process[process] = sum(process.cpu_times()[:2])
    return sum(_cpu_by_process.values()) - before


@pytest.fixture
def check(request, record_property):
    def run(server, task=None, *, baseline=None, **fields):
        task, started = task or Task(canary.DEFAULT_TASKS[server.model][-1], samples=32), time.monotonic()
        old = baseline and BaselineServer(baseline.engine.settings["url"])
        case = Case(Model(name=server.model), server.engine, (task,), None, canary.REFERENCES, baseline=old, **fields)
        result = gate.check(case)
        print(render(result))
        [judged] = result.tasks.values()
        record = {
            "test": request.node.name,
            "model": server.model,
            "server": server.words,
            "version": result.engine.settings["revealed"].get("version"),
            "baseline": baseline and baseline.words,
            "checks": list(case.checks),
            "outcome": str(result.outcome),
            "causes": [f"{cause.kind}: {cause.text}" for cause in result.causes],
            "score": judged.measured,
            "drift": {each.phase: round(each.ratio, 2) for each in judged.drift},
            "cache_and_chunks_confirmed": running.confirmed(result, server),
            "tokens": result.tokens,
            "seconds": round(time.monotonic() - started),
            "cpu_seconds": round(cpu_since_last_case()),
        }
        record_property("case", json.dumps(record))
        return result

    return run


def pytest_runtest_logreport(report):
    if report.when == "call":
        own = [json.loads(value) for name, value in report.user_properties if name == "case"]
        _cases.extend(case | {"as_expected": report.passed} for case in own)


def pytest_terminal_summary():
    if path := os.environ.get("SERVERS_RESULTS"):
        whole = {"cores": len(os.sched_getaffinity(0)), "seconds": round(time.monotonic() - _STARTED)}
        whole |= {"cpu_seconds": sum(case["cpu_seconds"] for case in _cases), "cases": _cases}
        Path(path).write_text(json.dumps(whole, indent=1, ensure_ascii=False) + "\n")
