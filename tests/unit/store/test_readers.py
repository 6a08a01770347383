"""A reader beside a writer gets one row whole."""

import sys

import pytest

from moeval.store import references as storing
from moeval.store.references import Store
from unit.store.keys import key, record

OLD, NEW = ([1.0, 0.0], {"task/0": "old"}), ([1.0], {"task/0": "new"})


def interrupted(work, step, interruption):
    """Runs `interruption` before the `step`th line that `work` runs in the store or in its file access."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if event == "line":
            lines += 1
            if lines == step:
                interruption()
        return trace if frame.f_globals.get("__name__") in ("moeval.store.references", "moeval.util.files") else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return work(), lines
    finally:
        sys.settrace(before)


def held(reference):
    return reference.evidence.items["task"].scores, reference.answers


@pytest.mark.parametrize("writes", [[NEW], [NEW, OLD]], ids=["replaced", "replaced and put back"])
def test_a_row_replaced_at_any_moment_of_a_lookup_is_read_whole(tmp_path, monkeypatch, writes):
    monkeypatch.setattr("os.fsync", lambda _: None)
    store = Store(tmp_path)
    record(store, key(), *OLD)
    _, steps = interrupted(lambda: store.find(key()), 0, None)
    for step in range(1, steps + 1, len(writes)):
        found, _ = interrupted(lambda: store.find(key()), step, lambda: [record(store, key(), *new) for new in writes])
        assert held(found) in (OLD, NEW)
        assert found.row.accuracy == found.evidence.score
        record(store, key(), *OLD)


def test_a_lookup_creates_no_file(tmp_path):
    record(Store(tmp_path), key(), *OLD)
    (tmp_path / ".task.lock").unlink(missing_ok=True)
    before = set(tmp_path.rglob("*"))
    assert held(Store(tmp_path).find(key())) == OLD
    assert set(tmp_path.rglob("*")) == before


def test_a_writer_that_waited_for_the_lock_keeps_its_evidence(tmp_path, monkeypatch):
    store, lock = Store(tmp_path), storing.FileLock
    record(store, key(), *OLD)

    def overtaken(path):
        monkeypatch.undo()
        record(store, key(), *NEW)
        return lock(path)

    monkeypatch.setattr(storing, "FileLock", overtaken)
    record(store, key(), *OLD)
    assert held(store.find(key())) == OLD
