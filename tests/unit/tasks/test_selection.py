"""Which task, row and items a case comes to."""

import pytest

from moeval import GSM8K, Stack, Task, gate
from moeval.engines.checkpoint import Model
from moeval.gate.case import Case
from moeval.store.references import Store
from moeval.util.errors import BadInput
from moeval.util.progress import silent
from unit.tasks.test_data import authors_layout


def loaded(task, folder):
    case = Case(Model(name="canary"), Stack(), (task,), authors_layout(folder), folder)
    checkpoint, [task] = gate.load(case)
    return case, task, Store(folder).find(gate.key_of(case, checkpoint, task))


@pytest.mark.parametrize(("samples", "more", "wanted"), [(None, "", 1319), (9, "", 9), (None, ", num_samples: 9", 9)])
def test_a_bare_row_is_not_judged_on_fewer_items_than_asked_for(tmp_path, samples, more, wanted):
    (tmp_path / "gsm8k.yaml").write_text(f"canary: [{{accuracy: 90{more}}}]")
    with pytest.raises(BadInput, match=f"judged on {wanted} items, and the data of gsm8k holds 8"):
        gate.plan(*loaded(GSM8K(samples=samples), tmp_path), silent)
    assert len(gate.plan(*loaded(GSM8K(samples=8), tmp_path), silent).questions) == 8


@pytest.mark.parametrize(
    ("name", "metric", "stored"),
    [
        ("mmlu_anatomy", "acc", None),
        ("mmlu_anatomy", "acc,none", None),
        ("gsm8k", "exact_match", None),
        ("gsm8k", "exact_match,strict-match", "exact_match,strict-match"),
    ],
)
def test_naming_the_default_metric_leaves_the_protocol_alone(tmp_path, name, metric, stored):
    _, task, _ = loaded(Task(name, metric=metric), tmp_path)
    assert task.protocol.metric == stored


def test_include_phase_cannot_redefine_a_built_in_task(tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "mine.yaml").write_text("task: gsm8k\ndataset_path: json\n")
    with pytest.raises(BadInput, match="defines 'gsm8k', which is built in"):
        loaded(GSM8K(include_path=own), tmp_path)
    _, other, _ = loaded(Task("mmlu_anatomy", include_path=own), tmp_path)
    assert other.sizes == {"mmlu_anatomy": 5}
