"""The hooks of a process that runs cases: pytest itself, or an xdist worker."""

import functools
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil
import pytest

from moeval.case import Case
from moeval.errors import MoevalError, Unavailable, Unreachable
from moeval.report.text import printable
from moeval.suite import gpus, work
from moeval.suite.base import is_case
from moeval.suite.fixture import Gate
from moeval.suite.isolation import Isolation, value_of
from moeval.suite.leases import lease
from moeval.verdict.results import Result


@dataclass
class Attempt:
    """What one test has done so far."""

    calls: int = 0
    seconds: float = 0.0
    results: list[Result] = field(default_factory=list)


class Runner:
    def __init__(self, config: pytest.Config) -> None:
        self._option = config.option
        self._attempt = Attempt()
        self._gpus = functools.cache(gpus.visible)
        workers = getattr(config, "workerinput", {}).get("workercount")
        threads = {"OMP_NUM_THREADS": str(max(1, _cores() // workers))} if workers else {}
        self._isolation = Isolation(work.PRELOAD, threads)
        config.add_cleanup(self._isolation.close)

    def gate_for(self, item: pytest.Function) -> Gate:
        return Gate(item, functools.partial(self._judge, item))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._attempt = Attempt()
        with _as_pytest_outcomes():
            if is_case(item) and (need := gpus.need_of(item)) and (lacking := need.lacking(self._gpus())):
                raise Unavailable(lacking)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if not is_case(item):
            return (yield)
        with _as_pytest_outcomes():
            yield
            if not self._attempt.calls:
                raise MoevalError("this accuracy test never called gate.check, so it judged nothing")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if is_case(item) and isinstance(report.longrepr, tuple):  # a skip: point at the test, not at the plugin
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, report.longrepr[2])
        return report

    def _judge(self, item: pytest.Item, case: Case) -> Result:
        attempt, need = self._attempt, gpus.need_of(item)
        attempt.calls += 1
        call = functools.partial(work.check, case, need is not None, None)
        if self._option.moeval_in_process:
            return call()
        minutes = self._option.moeval_timeout
        with self._devices(case, need) as environment:
            ending = self._isolation.run(call, 60 * minutes - attempt.seconds, environment)
        attempt.seconds += ending.seconds
        item.add_report_section("call", "moeval log", "\n".join(map(printable, ending.log.splitlines())))
        return value_of(ending, minutes)

    @contextmanager
    def _devices(self, case: Case, need: gpus.Need | None) -> Iterator[dict[str, str]]:
        """A case with no marker would take a GPU if it saw one, so it leases one too."""
        if need is None and (case.engine.name == "server" or case.engine.settings.get("device") == "cpu"):
            yield {"CUDA_VISIBLE_DEVICES": ""}
        elif not self._gpus():
            yield {}
        else:
            with lease(self._gpus(), need or gpus.Need(), self._option.moeval_cases_per_gpu or 1) as leased:
                yield {"CUDA_VISIBLE_DEVICES": ",".join(gpu.selector for gpu in leased)}


@contextmanager
def _as_pytest_outcomes() -> Iterator[None]:
    try:
        yield
    except (Unreachable, Unavailable) as error:
        raise pytest.skip.Exception(printable(str(error))) from None
    except MoevalError as error:
        raise pytest.fail.Exception(f"ERROR  {printable(str(error))}", pytrace=False) from None


def _cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical
