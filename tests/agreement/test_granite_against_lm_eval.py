import csv
import json

import datasets
import pytest

import stock_lm_eval
from moeval import GSM8K, MMLU
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.gate.case import data_from_environment
from moeval.tasks.loaded import LoadedTask

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DATA = data_from_environment()
pytestmark = [pytest.mark.nightly, pytest.mark.skipif(DATA is None, reason="needs MOEVAL_DATA in the authors' layout")]
SUBJECTS = ("abstract_algebra", "anatomy", "world_religions")


def like_the_hub(path, name, **_):
    """Reads the authors' files with none of moeval's code."""
    if "gsm8k" in path:
        lines = {split: (DATA / f"gsm8k/{split}.jsonl").read_bytes().splitlines() for split in ("train", "test")}
        return {split: datasets.Dataset.from_list(list(map(json.loads, rows))) for split, rows in lines.items()}
    splits = {}
    for split in ("dev", "test"):
        with (DATA / f"mmlu/{split}/{name}_{split}.csv").open(encoding="utf-8", newline="") as file:
            rows = [{"question": q, "choices": c, "answer": "ABCD".index(a)} for q, *c, a in csv.reader(file)]
        splits[split] = datasets.Dataset.from_list(rows)
    return splits


@pytest.mark.parametrize(
    "task",
    [
        GSM8K(items=["gsm8k/1", "gsm8k/660", "gsm8k/1318"]),
        MMLU(items=[f"mmlu_{s}/{r}" for s in SUBJECTS for r in (0, 7, 50, 99)]),
    ],
    ids=lambda task: task.name,
)
def test_the_stack_agrees_with_a_full_stock_run_in_float32(task):
    largest, stock = stock_lm_eval.assert_stack_agrees(GRANITE, task, task.name, like_the_hub, DATA, num_fewshot=5)
    loaded = LoadedTask(task, DATA, Checkpoint(Model(name=GRANITE)).tokenizer)
    assert len(stock) == sum(loaded.sizes.values())
    assert [q.id for q in loaded.questions(list(stock)) if q.prompt_hash != stock[q.id]["prompt_hash"]] == []
    print(f"{task.name}: {len(stock)} prompt hashes equal; log-likelihoods within {largest:.1e}")
