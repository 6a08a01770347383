"""What is present and then fails is an error. Only `Unavailable` makes a case skip."""

import pytest
import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import tiny_models as tiny
from moestack import memory
from moestack.runtime.model_runner import ModelRunner
from moeval import Score, Stack
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.util.errors import EngineError, Unavailable


def failure(**settings):
    checkpoint = Checkpoint(Model(name=str(tiny.saved("mixtral")[0])))
    with pytest.raises(EngineError) as caught, Stack(device="cpu", **settings).open(checkpoint) as session:
        session.answer([Score((3, 4, 5), (6,))], lambda _: None)
    return caught


def test_running_out_of_memory_at_start_up(monkeypatch):
    def exhausted(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ModelRunner, "_allocate_cache", exhausted)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    caught = failure()
    assert caught.type is EngineError
    assert caught.match("ran out of memory")


@pytest.mark.parametrize(
    ("free", "total", "kind", "message"),
    [
        ([2**30, 0], 2**30, EngineError, "no room for a KV cache"),
        ([0], 2**30, EngineError, "something else holds the rest"),
        ([0], 1, Unavailable, "set quant_algo"),
    ],
)
def test_only_a_device_too_small_for_the_weights_is_absent_hardware(monkeypatch, free, total, kind, message):
    readings = iter(free)
    monkeypatch.setattr(memory, "free_memory", lambda _: next(readings))
    monkeypatch.setattr(memory, "total_memory", lambda _: total)
    caught = failure()
    assert caught.type is kind
    assert caught.match(message)


def test_a_kernels_failed_import_in_mid_run(monkeypatch):
    def late(experts, hidden, ids, topk_weights):
        if len(hidden) > 1:
            raise ImportError("undefined symbol")
        return hidden

    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS, "late", late)
    caught = failure(moe_backend="late")
    assert caught.type is EngineError
    assert caught.match("'late' did not load: undefined symbol")
