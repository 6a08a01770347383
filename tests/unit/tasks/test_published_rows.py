from pathlib import Path

import pytest

from moeval import Stack, Task, gate
from moeval.engines.checkpoint import Model
from moeval.gate.case import Case
from moeval.store.references import Store
from moeval.util import settings
from unit.tasks.test_data import authors_layout

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(("leaf", "task", "accuracy"), [("mmlu_anatomy", "mmlu", 71.296), ("gsm8k", "gsm8k", 90)])
def test_gemmas_configuration_selects_its_published_rows(tmp_path, leaf, task, accuracy):
    case = Case(Model(name="canary"), Stack(), (Task(leaf),), authors_layout(tmp_path))
    case = case.with_defaults(settings.from_file(ROOT / "tests/accuracy/configs/gemma4_moe.yaml"))
    checkpoint, [loaded] = gate.load(case)
    key = gate.key_of(case, checkpoint, loaded).model_copy(update={"task": task, "model": "google/gemma-4-26B-A4B-it"})
    row = Store(ROOT / "references").find(key).row
    assert (row.accuracy, row.moeval.source) == (accuracy, "published")
