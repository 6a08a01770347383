"""A limit bounds what is read, and is not itself reserved."""

import gzip
import tracemalloc
from pathlib import Path

import pytest

from moeval.formats.run import read_run
from moeval.store import results
from moeval.store.references import Store
from moeval.util.errors import BadInput
from moeval.util.files import read_bytes, rewrite_text
from unit.store.keys import key, record
from unit.verdict.builders import items, run, task_run


def test_small_files_take_little_memory(tmp_path):
    made = run(task=task_run(items([1.0])))
    (tmp_path / "run.json").write_text(made.model_dump_json())
    name, packed = results.pack(made)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / name).write_bytes(packed)
    record(Store(tmp_path), key(), answers={"task/0": "x"})
    tracemalloc.start()
    try:
        assert read_run(tmp_path / "run.json") == results.PytestRun(tmp_path / "session", None).run(name) == made
        assert Store(tmp_path).find(key()).answers == {"task/0": "x"}
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


def test_a_file_may_reach_its_limit_and_a_stream_may_not_pass_it(tmp_path):
    (path := tmp_path / "full").write_bytes(b"x" * 2**20)
    assert read_bytes(path, 2**20) == b"x" * 2**20
    with pytest.raises(BadInput, match="larger than the limit of 1 MB"):
        read_bytes(Path("/dev/zero"), 2**20)


def test_a_nights_run_is_limited_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "MAX_BYTES", 2**20)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/big.json.gz").write_bytes(gzip.compress(b" " * 2**21))
    with pytest.raises(BadInput, match="unpacks to more than the limit of 1 MB"):
        results.PytestRun(tmp_path / "session", None).run("big.json.gz")


def test_a_file_is_not_rewritten_past_the_limit_for_reading_it(tmp_path):
    (path := tmp_path / "kept").write_text("old")
    with pytest.raises(BadInput, match="would be larger than the limit of 1 MB"):
        rewrite_text(path, "x" * 2**21, 2**20)
    assert path.read_text() == "old"
