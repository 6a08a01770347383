"""Applies test lists, waives and the shard to what pytest collected."""

from collections.abc import Callable, Generator
from typing import Any

import pytest

from moeval.formats.result import Outcome
from moeval.formats.session import Record
from moeval.report.terminal import printable
from moeval.suite import gpus, shards
from moeval.suite.base import is_case
from moeval.suite.lists import Entry
from moeval.suite.worker_config import worker_config_of
from moeval.util.errors import suggestion

MINUTES = pytest.StashKey[float]()  # on an item
WAIVED = pytest.StashKey[bool]()  # on an item
ELSEWHERE = pytest.StashKey[list[str]]()  # on the config: the other shards' cases
JUDGED_ELSEWHERE = pytest.StashKey[bool]()  # on the config: whether any of those is neither waived nor expected to fail
_SKIPPED_FILES = pytest.StashKey[list[str]]()  # on the config


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Nothing tells whether a file that skips as a whole holds cases, so it gets a record as if it were one."""
    report = yield
    if report.skipped:
        worker_config, name = worker_config_of(collector.config), collector.nodeid
        collector.config.stash.setdefault(_SKIPPED_FILES, []).append(name)
        if not worker_config.listed or any(entry.names(name) for entry in worker_config.listed):
            waives = (e.skip for e in worker_config.waived if e.names(name) and e.holds_on(gpus.visible()))
            waive = next(filter(None, waives), None)
            status, cause = Outcome.WAIVED if waive else Outcome.SKIPPED, report.longrepr[2].removeprefix("Skipped: ")
            record = Record(id=name, status=status, failed=False, cause=printable(waive or cause))
            report.moeval_record = record.model_dump_json()
    return report


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    """Entries are matched before -k and -m narrow the tests, and the shard is cut after."""
    worker_config = worker_config_of(config)
    named = [
        (entry, [item for item in items if entry.names(item.nodeid)])
        for entry in worker_config.listed + worker_config.waived
    ]
    skipped = config.stash.get(_SKIPPED_FILES, [])
    excusing = [entry for entry in worker_config.waived if any(map(entry.names, skipped))]
    if unmatched := [entry for entry, found in named if not found and entry not in excusing]:
        _refuse(config, unmatched, items)
    present = gpus.visible() if any(entry.only_on for entry in worker_config.waived) else []
    for entry, found in named:
        for item in found if entry.holds_on(present) else []:
            _mark(item, entry)
    if worker_config.listed:
        listed = {item for _, found in named[: len(worker_config.listed)] for item in found}
        _keep(config, items, listed.__contains__)
    yield
    if config.option.moeval_shard:
        index, count = config.option.moeval_shard
        ours = shards.split([item.nodeid for item in items], worker_config.past_seconds, count)[index - 1]
        others = [item for item in items if is_case(item) and item.nodeid not in ours]
        config.stash[ELSEWHERE] = [item.nodeid for item in others]
        judged = any(WAIVED not in item.stash and not item.get_closest_marker("xfail") for item in others)
        # A worker of an empty shard sends no report that could carry it.
        config.stash[JUDGED_ELSEWHERE] = getattr(config, "workeroutput", {})["moeval_judged_elsewhere"] = judged
        _keep(config, items, lambda item: item.nodeid in ours)


def _refuse(config: pytest.Config, entries: list[Entry], items: list[pytest.Item]) -> None:
    """As a collection error, which unlike an exception reaches the user from an xdist worker too."""
    known = [item.nodeid for item in items]
    for entry in entries:
        message = printable(f"{entry.where}: {entry.test!r} matches no collected test{suggestion(entry.test, known)}")
        config.hook.pytest_collectreport(report=pytest.CollectReport(entry.where, "failed", message, []))
    items.clear()


def _mark(item: pytest.Item, entry: Entry) -> None:
    if entry.skip:
        item.stash[WAIVED] = True
        item.add_marker(pytest.mark.skip(reason=printable(entry.skip)))
    if entry.xfail:
        item.add_marker(pytest.mark.xfail(reason=printable(entry.xfail)))
    if entry.minutes:
        item.stash[MINUTES] = entry.minutes


def _keep(config: pytest.Config, items: list[pytest.Item], wanted: Callable[[pytest.Item], bool]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
