"""Reading references as TensorRT-LLM's users, and anyone else, write them."""

import re
import shutil
from pathlib import Path

import pytest

from moeval import Stack, Task, canary, gate
from moeval.engines.checkpoint import Model
from moeval.formats.result import Outcome
from moeval.formats.task import TaskProtocol
from moeval.gate.case import Case
from moeval.util.errors import BadInput
from moeval.verdict.judge import judge
from unit.store.keys import key, record, store_with
from unit.verdict.builders import items, right, task_run

TENSORRT_STYLE = """\
# A licence header.
org/model:
  # Measured on eight cards.
  - accuracy: 64.74
  - dtype: bfloat16
    accuracy: 10
  - quant_algo: NVFP4
    kv_cache_quant_algo: FP8
    spec_dec_algo: Eagle3
    accuracy: 63.71  # trailing
  - quant_algo: FP8
    accuracy: 93.3283
    threshold: 91.0
    num_samples: 1319
    gpu: H20
  - quant_algo: MIXED_PRECISION
    extra_acc_spec: format=int4_awq,fp8;bits=5.8
    accuracy: 0
org/other:
- accuracy: 50
org/empty:
org/other:
- accuracy: 66
"""


def judged(reference, correct=854):
    return judge(task_run(items(right(correct, 1319))), reference)


def test_tensorrt_llms_file_gives_its_thresholds(tmp_path):
    store = store_with(tmp_path, TENSORRT_STYLE)
    plain = store.find(key())
    assert plain.location == f"{tmp_path / 'task.yaml'}:4", "of two rows that match, the first wins"
    assert judged(plain).score.threshold == pytest.approx(64.74 - 3.202505)
    assert [judged(plain, correct).outcome for correct in (812, 811)] == [Outcome.PASS, Outcome.REGRESSION]
    assert store.find(key(quant_algo="NVFP4", kv_cache_quant_algo="FP8", spec_dec_algo="EAGLE3")).row.accuracy == 63.71
    assert store.find(key("org/other")).row.accuracy == 66, "PyYAML, and so TensorRT-LLM, keeps a model's last listing"


def test_hidden_rows_and_a_reversed_gate_are_noted(tmp_path):
    text = "org/model:\n- accuracy: 1.5\n"
    text += "org/model:\n- {accuracy: 60, bits: 8, higher_is_better: false}\n- accuracy: 90\n"
    notes = "\n".join(judged(store_with(tmp_path, text).find(key())).notes)
    for expected in (":1: these rows are ignored", ":5 matches too", "a lower score passes"):
        assert expected in notes


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text + "org/model:\n  - accuracy: 5\n", "task.yaml:1: 'org/model' is listed again below"),
        (lambda text: re.sub(r"accuracy: .*", "accuracy: 0.9", text), "0.9 looks like a fraction"),
    ],
)
def test_an_edit_that_would_loosen_a_recorded_row_is_refused(tmp_path, edit, message):
    store = store_with(tmp_path, "")
    record(store, key())
    store.file("task").write_text(edit(store.file("task").read_text()))
    with pytest.raises(BadInput, match=message):
        store.find(key())


def test_evidence_cannot_be_relabelled_as_another_precision(tmp_path):
    shutil.copytree(Path(canary.__file__).parent / "references", tmp_path, dirs_exist_ok=True)
    file = tmp_path / "canary_math.yaml"
    file.write_text(file.read_text().replace("dtype: bfloat16", "dtype: float16"))
    with pytest.raises(BadInput, match="recorded with dtype bfloat16"):
        gate.check(Case(Model(name="canary"), Stack(dtype="float16"), (Task("canary_math"),), references=tmp_path))


def test_an_unknown_key_is_a_note_and_accuracy_0_gates_nothing(tmp_path):
    store = store_with(tmp_path, TENSORRT_STYLE)
    result = judged(store.find(key(quant_algo="FP8")))
    assert result.score.threshold == 91
    assert result.notes[0].endswith("task.yaml:11: unknown key 'gpu' is ignored")
    ungated = store.find(key(quant_algo="MIXED_PRECISION", extra_acc_spec="format=int4_awq,fp8;bits=5.8"))
    assert judged(ungated).outcome is Outcome.MEASURED


@pytest.mark.parametrize(
    "missing",
    [key("org/empty"), key("org"), key(dtype="float32"), key(quant_algo="NVFP4"), key(quant_algo="MIXED_PRECISION")],
)
def test_a_row_matches_on_every_field_of_the_key(tmp_path, missing):
    assert store_with(tmp_path, TENSORRT_STYLE).find(missing) is None


def test_a_recorded_row_holds_for_its_protocol_and_comes_before_a_bare_one(tmp_path):
    store = store_with(tmp_path, "")
    record(store, key())
    zero_shot = key(protocol=TaskProtocol(num_fewshot=0))
    assert store.find(zero_shot) is None
    store = store_with(tmp_path, store.file("task").read_text().replace(":\n", ":\n  - accuracy: 70\n", 1))
    assert [store.find(wanted).row.accuracy for wanted in (key(), zero_shot)] == [50, 70]


@pytest.mark.parametrize(
    "text",
    [
        "\ufefforg/model:\r\n\r\n  - accuracy: 90.5\r\n\r\n",
        "---\n'org/model':\n- accuracy: '90.5'\n  dtype: BF16\n  num_samples: \"1319\"",
        "org/model: [{accuracy: 90.5, dtype: auto, quant_algo: null}]",
        "base:\n  - &row {accuracy: 1.5}\norg/model:\n  - <<: *row\n    accuracy: 90.5\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert store_with(tmp_path, text).find(key()).row.accuracy == 90.5


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("- accuracy: 0.90", ":2: .*looks like a fraction"),
        ("- {accuracy: 90, threshold: 0.85}", ":2: .*looks like a fraction"),
        ("- accuracy: 90,5", ":2: accuracy is '90,5'"),
        ("- accuracy: 90%", ":2: accuracy is '90%'"),
        ("- accuracy: .nan", ":2: accuracy"),
        ("- accuracy: true", ":2: accuracy"),
        ("- accuracy: 190", ":2: accuracy"),
        ("- dtype: bfloat16", ":2: 'accuracy' is missing"),
        ("- Accuracy: 90", ":2: .*did you mean 'accuracy'"),
        ("- {accuracy: 90, treshold: 89}", ":2: .*did you mean 'threshold'"),
        ("- {accuracy: 60, quant_alg: FP8}", ":2: .*did you mean 'quant_algo'"),
        ("- accuracy: 90\n    accuracy: 60", ":3: .*duplicate key"),
        ("- 90", ":2: expected a row"),
        ("accuracy: 90", ":1: expected a list of rows"),
        ("- accuracy: [90", ":3: not valid YAML"),
        ("- {accuracy: 90, moeval: {format: '3'}}", "format 3 is newer"),
        ("- {accuracy: 90, moeval: {format: 1, source: published, protocol: {num_fewshot: 5}}}", "needs a citation"),
        ("- {accuracy: 90, moeval: {format: 1, source: transformers, protocol: {num_fewshot: 5}}}", "its evidence"),
    ],
)
def test_an_ambiguous_or_broken_row_is_named_with_its_line(tmp_path, row, message):
    with pytest.raises(BadInput, match=f"task.yaml.*{message}"):
        store_with(tmp_path, f"org/model:\n  {row}\n").find(key())


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))
DEEP_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 2**23 + "\n", "larger than the limit of 8 MB"),
        ("m: " + "[" * 5000, "nested more than 32"),
        (DEEP_ALIASES, "nested more than 32"),
        (ALIAS_BOMB, "over 200,000 values"),
        ("m: &m [*m]", "over 200,000 values"),
        ("m: []".encode("utf-16"), "not UTF-8"),
        ("m: []\n---\nn: []", "not valid YAML"),
        ("- accuracy: 90", "expected model names"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_limits_and_other_refusals(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        store_with(tmp_path, text).find(key())
