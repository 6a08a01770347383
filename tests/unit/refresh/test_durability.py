import errno
import itertools
import multiprocessing
import os
import signal
from dataclasses import replace

import pytest

from moeval.formats.precision import Precision
from moeval.formats.row import RowKey
from moeval.formats.run import EngineReport, Item, Provenance, TaskRun
from moeval.formats.task import TaskProtocol
from moeval.refresh import replacing
from moeval.store.references import Store
from moeval.util.errors import BadInput
from unit.verdict import builders

FORK = multiprocessing.get_context("fork")
PROTOCOL, PRECISION = TaskProtocol(num_fewshot=5), Precision(dtype="bfloat16")
WRITES = 3  # evidence, answers, and the row


def key(model):
    return RowKey(task="gsm8k", model=model, precision=PRECISION, checkpoint_dtype="bfloat16", protocol=PROTOCOL)


def reviewed(store, model, right, count=100, reason="to test writing"):
    same = {"prompt_hash": "p", "tokens_hash": "t" * 8, "metrics": {}, "finish_reason": "stop", "text": str(right)}
    items = [Item(id=f"gsm8k/{row}", score=row < right, **same) for row in range(count)]
    measured = TaskRun(protocol=PROTOCOL, score=100 * right / count, items=items)
    made = Provenance(date="2026-01-01", commit=None, weights="w", versions={})
    new = replacing.Recording(measured, EngineReport(name="transformers", device="cpu"), made, None)
    options = replacing.Options(reason)
    return replacing.review(key(model), new, replacing.old_row(store, key(model)), options), options


def record(store, model, right):
    replacing.write(store, *reviewed(store, model, right))


def accuracy(store, model):
    found = store.find(key(model))  # reads the evidence and the answers, and refuses them unless whole
    assert set(found.answers.values()) == {f"{found.row.accuracy:g}"}
    return found.row.accuracy


def files(store):
    return {path: path.read_bytes() for path in store.folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def strike(patch, function, call, blow):
    real, calls = getattr(os, function), itertools.count(1)
    patch.setattr(os, function, lambda *arguments: blow() if next(calls) == call else real(*arguments))


@pytest.fixture
def store(tmp_path):
    made = Store(tmp_path / "references")
    record(made, "bystander", 30)
    record(made, "model", 40)
    return made


@pytest.mark.parametrize(("right", "count", "objection"), [(20, 20, "it lacks 80 of"), (10, 100, "it fails against")])
def test_a_slower_refresh_is_judged_against_the_row_that_was_written_meanwhile(store, right, count, objection):
    slower, options = reviewed(store, "new model", right, count)
    assert slower.objection is None
    record(store, "new model", 60)
    before, refused = files(store), replacing.write(store, slower, options)
    assert refused.objection.startswith(f"the row was replaced meanwhile, and {objection}")
    assert (refused.file, files(store)) == (None, before)


def test_a_slower_refresh_does_not_replace_probes_that_it_never_read(store):
    slower, options = reviewed(store, "model", 40, reason=None)
    replacing.write(store, replace(slower, new=replace(slower.new, drift=builders.probes())), options)
    assert "it has not scored the old row's probes" in replacing.write(store, slower, options).objection
    assert store.find(key("model")).probes


def test_sixteen_refreshes_at_once_lose_no_row(store):
    together = FORK.Barrier(16)

    def refresh(index):
        together.wait()
        record(store, f"model{index}" if index < 12 else "model", 50 + index)

    processes = [FORK.Process(target=refresh, args=(index,)) for index in range(16)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 16
    assert [accuracy(store, f"model{index}") for index in range(12)] == list(range(50, 62))
    assert accuracy(store, "model") in range(62, 66)
    assert accuracy(store, "bystander") == 30
    assert len(files(store)) == 1 + 2 * 14


@pytest.mark.parametrize("function", ["fsync", "replace"])
@pytest.mark.parametrize("call", range(1, WRITES + 1))
def test_a_kill_at_any_write_keeps_the_old_row_and_the_next_refresh_tidies_up(store, function, call):
    def killed():
        strike(pytest.MonkeyPatch(), function, call, lambda: os.kill(os.getpid(), signal.SIGKILL))
        record(store, "model", 60)

    process = FORK.Process(target=killed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert (accuracy(store, "bystander"), accuracy(store, "model")) == (30, 40)
    record(store, "model", 60)
    assert accuracy(store, "model") == 60
    assert len(files(store)) == 1 + 2 * 2


@pytest.mark.parametrize("call", range(1, WRITES + 1))
def test_a_full_disk_leaves_the_folder_as_it_was(store, monkeypatch, call):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = files(store)
    strike(monkeypatch, "fsync", call, full)
    with pytest.raises(BadInput, match="No space left"):
        record(store, "model", 60)
    assert files(store) == before
