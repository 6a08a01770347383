"""A full run of stock lm-eval, in which its `hf` model answers only some items and the rest get a dummy."""

from unittest import mock

import datasets
import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from moeval import Stack, gate
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.gate.case import Case


class OnlySome(HFLM):
    wanted = frozenset()

    def _some(self, answer, requests, dummy):
        chosen = [request for request in requests if f"{request.task_name}/{request.doc_id}" in self.wanted]
        answers = dict(zip(map(id, chosen), answer(chosen, disable_tqdm=True), strict=True))
        return [answers.get(id(request), dummy) for request in requests]

    def generate_until(self, requests):
        return self._some(super().generate_until, requests, "")

    def loglikelihood(self, requests):
        return self._some(super().loglikelihood, requests, (0.0, False))


def samples(model, task, wanted, load_dataset, **options):
    """lm-eval's logged samples, by item id."""
    stock = OnlySome(str(Checkpoint(Model(name=model)).folder), dtype="float32", device="cpu", batch_size=1)
    stock.wanted = frozenset(wanted)
    manager = TaskManager(include_defaults=isinstance(task, str))  # indexing them all takes long
    with mock.patch.object(datasets, "load_dataset", load_dataset):
        logged = lm_eval.simple_evaluate(stock, tasks=[task], task_manager=manager, bootstrap_iters=0, **options)[
            "samples"
        ]
    return {f"{leaf}/{sample['doc_id']}": sample for leaf, rows in logged.items() for sample in rows}


def assert_stack_agrees(model, task, stock_task, load_dataset, data=None, **options):
    """Returns the largest difference in a log-likelihood, and the stock samples."""
    items = (
        gate.run(Case(Model(name=model), Stack(dtype="float32", device="cpu"), (task,), data)).tasks[task.name].items
    )
    stock, largest = samples(model, stock_task, [item.id for item in items], load_dataset, **options), 0.0
    assert len(items) == (task.samples or len(task.items))
    for item in items:
        responses = [response[0] for response in stock[item.id]["resps"]]
        assert item.prompt_hash == stock[item.id]["prompt_hash"]
        if item.choices is None:
            assert [item.text] == responses
        else:
            expected = [likelihood for likelihood, _ in responses]
            assert item.choices == pytest.approx(expected, abs=0.001)
            largest = max(largest, *(abs(a - b) for a, b in zip(item.choices, expected, strict=True)))
    return largest, stock
