import datasets
import pytest

import stock_lm_eval
from moeval import Task
from moeval.canary import tasks as canary_tasks

ROWS = 60  # of the stock run, whose shots for the last item depend on all before it


@pytest.mark.parametrize(
    ("name", "settings"),
    [("canary_math", {}), ("canary_choice", {}), ("canary_math", {"apply_chat_template": True, "num_fewshot": 2})],
)
def test_the_stack_agrees_with_stock_lm_eval_in_float32(name, settings):
    def load_dataset(**_):
        return {
            split: datasets.Dataset.from_list(docs[: ROWS + 4]) for split, docs in canary_tasks.splits(name).items()
        }

    task = Task(name, items=[f"{name}/{row}" for row in (ROWS - 1, 0, 17, 18)], **settings)
    stock_lm_eval.assert_stack_agrees("canary", task, canary_tasks.config(name), load_dataset, **settings)
