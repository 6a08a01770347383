"""Recording rows, and the evidence behind them."""

import gzip
import hashlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeval.formats.evidence import Evidence
from moeval.formats.task import TaskProtocol
from moeval.store import references as storing
from moeval.store.references import Store
from moeval.util.errors import BadInput, EngineError
from unit.store.keys import key, record, store_with
from unit.verdict.builders import evidence, items

BEFORE = "# header\norg/model:\n-   quant_algo: FP8   # odd spacing\n    accuracy:  '70'\n# about the plain row\n"
AFTER = "\n# about the next model\norg/next:\n    - accuracy: 5.50\n"
KEYS = st.builds(
    key,
    model=st.sampled_from(["org/model", "org/next", "../../up", "1.5", "null", "a: b # c", "模型"]),
    protocol=st.builds(TaskProtocol, num_fewshot=st.just(5), system_prompt=st.sampled_from([None, "x\n\n# y: 'z'\n"])),
    dtype=st.sampled_from(["bfloat16", "float32"]),
)
SCORES = st.lists(st.sampled_from([0.0, 1 / 3, 1.0]), min_size=1, max_size=4)


@settings(derandomize=True, database=None, deadline=None, max_examples=20)
@given(st.lists(st.tuples(KEYS, SCORES, st.text(max_size=8)), min_size=1, max_size=4))
def test_the_store_round_trips(records):
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent) / "my references"
        folder.mkdir()
        original = BEFORE + AFTER.replace("- accuracy", "- quant_algo: FP8\n      accuracy")
        store, latest = store_with(folder, original), {}
        for for_key, scores, text in records:
            latest[for_key] = record(store, for_key, scores, {"task/0": text}, reason=text), text
        for for_key, (stored, text) in latest.items():
            found = store.find(for_key)
            assert found.evidence.model_dump() == stored.model_dump()
            assert (found.row.moeval.reason, found.answers) == (text, {"task/0": text})
        lines = iter(store.file("task").read_text().split("\n"))
        assert all(line in lines for line in original.split("\n")), "every old line is kept, in order"
        used = {folder / store.find(for_key).row.moeval.evidence for for_key in latest}
        assert set(Path(parent).rglob("*.json")) == used


def test_replacing_a_row_keeps_its_overrides_its_comments_and_every_other_line(tmp_path):
    store = store_with(tmp_path, f"{BEFORE}- accuracy: 90  # by hand\n  # why\n  sigma: 20\n{AFTER}")
    record(store, key(), reason="old")
    edited = (
        store.file("task").read_text().replace("    evidence:", "    # noisy\n    drift_multiple: 2.0\n    evidence:")
    )
    record(store_with(tmp_path, edited), key(), [1.0, 1.0])
    text, row = store.file("task").read_text(), store.find(key()).row
    assert (text[: len(BEFORE)], text[-len(AFTER) :]) == (BEFORE, AFTER)
    assert [text.count(comment) for comment in ("# by hand", "# why", "# noisy")] == [1, 1, 1]
    assert (row.accuracy, row.sigma, row.moeval.drift_multiple, row.moeval.reason) == (100, 20, 2, None)


@pytest.mark.parametrize("text", ["# only a comment", "org/model:\n# none yet\nb:\n", "a:\nb:\na:\n", "\ufeffa:\r\n"])
def test_a_first_row_joins_what_is_there(tmp_path, text):
    store = store_with(tmp_path, text)
    record(store, key())
    assert store.find(key()).row.accuracy == 50
    assert set(text.lstrip("\ufeff").splitlines()) <= set(store.file("task").read_text("utf-8-sig").splitlines())


@pytest.mark.parametrize(("mark", "end"), [("", "\r\n"), ("\ufeff", "\n")])
def test_a_file_keeps_its_bom_and_its_line_ends_and_a_link_stays_a_link(tmp_path, mark, end):
    plain, linked, kept = store_with(tmp_path, BEFORE), Store(tmp_path / "linked"), tmp_path / "kept.yaml"
    kept.write_bytes((mark + BEFORE.replace("\n", end)).encode())
    linked.folder.mkdir()
    linked.file("task").symlink_to("../kept.yaml")
    for store in (plain, linked):
        record(store, key())
    assert linked.file("task").is_symlink()
    assert kept.read_bytes() == (mark + plain.file("task").read_text().replace("\n", end)).encode()


@pytest.mark.parametrize(
    "text", ["a: &rows\n  - accuracy: 9\norg/model: *rows\n", "org/model:\n  - &r\n    accuracy: 9\nb:\n  - *r\n"]
)
def test_a_row_shared_with_another_model_is_left_alone(tmp_path, text):
    store = store_with(tmp_path, text)
    with pytest.raises(BadInput, match="without changing others"):
        record(store, key())
    assert store.file("task").read_text() == text


def test_writers_at_once_lose_no_row(tmp_path):
    keys = [key(f"model-{number}") for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda for_key: record(Store(tmp_path), for_key), keys))
    assert all(Store(tmp_path).find(for_key) for for_key in keys)


def test_a_failed_write_leaves_the_old_row_whole(tmp_path, monkeypatch):
    store = Store(tmp_path)
    old = record(store, key())

    def disk_full(*_):
        raise BadInput("no space left")

    monkeypatch.setattr(storing, "rewrite_text", disk_full)
    with pytest.raises(BadInput):
        record(store, key(), [1.0])
    assert store.find(key()).evidence.items == old.items


@pytest.fixture
def stored(tmp_path):
    store = Store(tmp_path)
    record(store, key(), answers={"task/0": "x" * 2**20})
    return store, tmp_path / store.find(key()).row.moeval.evidence


def test_lost_evidence_is_an_error_and_never_a_bare_row(stored):
    store, path = stored
    path.unlink()
    with pytest.raises(EngineError, match="is lost"):
        store.find(key())


def test_evidence_may_gain_a_final_newline_and_no_other_change(stored):
    store, path = stored
    content = path.read_bytes()
    path.write_bytes(content + b"\r\n")
    assert store.find(key()).evidence
    for damaged in (content[:-9], content.replace(b"[1.0,0.0]", b"[0.0,0.0]")):
        path.write_bytes(damaged)
        with pytest.raises(BadInput, match="truncated, corrupt or edited"):
            store.find(key())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.update(format=99), "format 99 is newer"),
        (lambda data: data.update(items={}, drift=None), "items"),
        (lambda data: data["items"]["task"]["scores"].pop(), "differ in length"),
        (lambda data: data["items"]["task"].update(digests=["", ""]), "digests"),
        (lambda data: data["drift"].update(probes=[]), "probes"),
        (lambda data: data["drift"]["probes"][0]["logprobs"].pop(), "differ in length"),
    ],
)
def test_evidence_with_a_matching_digest_is_still_validated(stored, damage, message):
    store, path = stored
    data, old = json.loads(path.read_bytes()), hashlib.sha256(path.read_bytes()).hexdigest()
    damage(data)
    path.write_text(json.dumps(data))
    store_with(store.folder, store.file("task").read_text().replace(old, hashlib.sha256(path.read_bytes()).hexdigest()))
    with pytest.raises(BadInput, match=message):
        store.find(key())


def test_answers_are_optional_limited_and_checked(stored, monkeypatch):
    store, path = stored
    answers = path.with_suffix(".answers.json.gz")
    monkeypatch.setattr(storing, "MAX_ANSWERS_BYTES", 2**20)
    damaged = {"limit of 1 MB": answers.read_bytes(), "truncated": b"\x1f\x8b", "corrupt": gzip.compress(b"{")}
    for message, content in damaged.items():
        answers.write_bytes(content)
        with pytest.raises(BadInput, match=message):
            store.find(key())
    answers.unlink()
    assert store.find(key()).answers == {}


@pytest.mark.parametrize("outside", ["../kept.json", "evidence/../../kept.json", "{parent}/kept.json", "evidence/link"])
def test_no_evidence_phase_leads_outside(tmp_path, outside):
    (kept := tmp_path / "kept.json").write_text("{}")
    store = Store(tmp_path / "references")
    record(store, key())
    (store.folder / "evidence/link").symlink_to(kept)
    text = store.file("task").read_text()
    store_with(store.folder, text.replace(store.find(key()).row.moeval.evidence, outside.format(parent=tmp_path)))
    for use in (store.find, lambda for_key: record(store, for_key)):
        with pytest.raises(BadInput, match="leads outside"):
            use(key())
    assert kept.exists()


def test_all_of_mmlu_takes_under_500_kb(pytestconfig):
    [granites] = pytestconfig.rootpath.glob("references/evidence/mmlu/*.json")
    real_probes = Evidence.model_validate_json(granites.read_bytes()).drift
    every_item = [item for leaf in range(57) for item in items([1.0] * 247, f"mmlu_a_long_subject_name_{leaf}")]
    marked = [item.model_copy(update={"gold_hash": "abcdef"}) for item in every_item]
    assert real_probes.probes[0].top
    assert len(evidence(marked, real_probes).model_dump_json()) < 500_000
