"""Learns what tests ask of the gate, by running them with a gate that only takes notes."""

import io
from collections.abc import Generator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pytest

from moeval.formats.precision import Precision
from moeval.formats.result import Outcome, Result, TaskResult
from moeval.gate.case import Case
from moeval.suite import gpus
from moeval.suite.base import RUNNER, is_case
from moeval.suite.fixture import Gate
from moeval.util.errors import BadInput, Unavailable, first_line


class Unseen(NamedTuple):
    """A test that may need rows that were not collected."""

    test: str
    model: str | None  # None if it could be any
    why: str
    skipped: bool = False
    unreachable: bool = False


@dataclass
class Collected:
    cases: list[tuple[str, Case]] = field(default_factory=list)  # with the node id of the test that asks
    unseen: list[Unseen] = field(default_factory=list)


def collect(pytest_arguments: Sequence[str], *, recording: bool = False) -> Collected:
    collector, output = _Collector(recording), io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        status = pytest.main(list(pytest_arguments), plugins=[collector])
    if collector.interrupted:
        raise KeyboardInterrupt
    if collector.broken or status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        said = [line for line in output.getvalue().splitlines() if "error" in line.lower()] or [f"status {status}"]
        raise BadInput(f"pytest could not collect the tests: {collector.broken or said[-1].strip()}")
    if not (collector.collected.cases or collector.collected.unseen):
        raise BadInput("pytest selected no test of an AccuracySuite")
    return collector.collected


class _Collector:
    def __init__(self, recording: bool) -> None:
        self.__name__ = RUNNER  # the name that pytest registers it under, so it takes the real runner's place
        self._recording = recording
        self.collected = Collected()
        self.broken: str | None = None
        self.interrupted = False

    def gate_for(self, item: pytest.Function) -> Gate:
        def note(case: Case) -> Result:
            self.collected.cases.append((item.nodeid, case))
            outcome, tasks = Outcome.MEASURED, (task.name for task in case.tasks)
            empty = dict.fromkeys(tasks, TaskResult(outcome=outcome))
            model = case.model.name
            return Result(
                model=model, precision=Precision(), engine=None, no_reference=True, outcome=outcome, tasks=empty
            )

        return Gate(item, note)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """The night's own arguments can be passed as they are: it all stays in this process, and writes nothing."""
        vars(config.option).update(numprocesses=0, dist="no", tx=[], xmlpath=None)
        vars(config.option).update(moeval_out=None, moeval_resume=False, moeval_strict=False)
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.broken = f"{report.nodeid}: {report.longreprtext.splitlines()[-1].removeprefix('E').strip()}"
        elif isinstance(report.longrepr, tuple):
            why = f"skipped: {report.longrepr[2].removeprefix('Skipped: ')}"
            self.collected.unseen.append(Unseen(report.nodeid, None, why, skipped=True))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = filter(is_case, items)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Of a `gpu` marker, recording needs only the memory, which is the model's. The rest is the engine's."""
        memory_gb = requested.memory_gb if self._recording and (requested := gpus.request_of(item)) else 0
        try:
            if memory_gb:
                gpus.require(gpus.GpuRequest(memory_gb=memory_gb), gpus.visible())
        except Unavailable as lacking:
            pytest.skip(str(lacking))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Function, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo:
            skipped = call.excinfo.errisinstance(pytest.skip.Exception)
            why = f"{'skipped' if skipped else 'stopped'}: {first_line(call.excinfo.value)}"
            self.collected.unseen.append(Unseen(item.nodeid, getattr(item.cls, "model", None), why, skipped))
            report.outcome = "skipped"  # an assertion on a result that is not real is no failure
            report.longrepr = (str(item.path), 1, why)
        return report

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = self.broken is None  # pytest ends a broken collection the same way
