import math
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from moestack.loading.model import load_model
from moestack.runtime.model_runner import ModelRunner
from moeval import Score, Stack, Task, canary, gate
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.gate.case import Case
from moeval.util.errors import NotFinite

CANARY = Model(name="canary")
QUICK = Case(CANARY, Stack(), (Task("canary_choice"),), references=canary.REFERENCES, checks=("drift",))
PLAIN = Score(tuple(range(5, 45)), (7, 8, 9, 10))


def answer(*requests, **settings):
    with Stack(**settings).open(Checkpoint(CANARY)) as session:
        return session.answer(requests, lambda _: None)


def own_head(model):
    weight = model.lm_head.weight.clone()
    model.lm_head = torch.nn.Identity()
    model.lm_head.forward = lambda hidden: hidden @ weight.T


def wrong_in_bfloat16(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 0.97 if logits.itemsize == 2 else logits)


def biased(model):
    model.lm_head.bias = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight[:, 0]))
    model.lm_head.bias.data[11] = 1000


def test_only_the_request_that_asks_gets_float32_logits():
    plain, float32 = answer(PLAIN, replace(PLAIN, unrounded=True))
    assert (plain.unrounded, float32.unrounded) == (False, True)
    assert plain == answer(PLAIN, PLAIN)[0]
    assert plain.logprobs != float32.logprobs == pytest.approx(plain.logprobs, abs=0.3)


@pytest.mark.parametrize(("setup", "healthy"), [(own_head, True), (wrong_in_bfloat16, False)])
def test_a_setups_head_loses_its_rounding_and_keeps_its_errors(setup, healthy, monkeypatch):
    monkeypatch.setattr(canary, "setup", setup, raising=False)
    request = replace(PLAIN, unrounded=True)
    [patched], [plain] = answer(request, setup="moeval.canary:setup"), answer(request)
    assert (patched.logprobs == pytest.approx(plain.logprobs, abs=1e-4)) == healthy


def test_a_setups_change_to_the_head_reaches_both_kinds_of_logits(monkeypatch):
    monkeypatch.setattr(canary, "setup", biased, raising=False)
    replies = answer(PLAIN, replace(PLAIN, unrounded=True), setup="moeval.canary:setup")
    assert [(reply.tokens, reply.unrounded) for reply in replies] == [((11,) * 4, False), ((11,) * 4, True)]


@pytest.mark.parametrize(("factor", "outcome"), [(0.5, "REGRESSION"), (math.nan, NotFinite)])
@pytest.mark.usefixtures("few_probes")
def test_probes_pass_through_the_stacks_own_head(factor, outcome, monkeypatch):
    def spoil(*arguments):
        model = load_model(*arguments)
        model.lm_head.register_forward_hook(lambda _, __, logits: logits * factor)
        return model

    monkeypatch.setattr("moestack.runtime.model_runner.load_model", spoil)
    with pytest.raises(outcome) if outcome is NotFinite else nullcontext():
        assert gate.check(QUICK).outcome == outcome


@pytest.mark.usefixtures("few_probes")
def test_shuffling_the_logits_that_lie_over_a_nat_below_the_best_is_caught(monkeypatch):
    def shuffled(runner, *arguments):
        values = logits(runner, *arguments).clone()
        for row in values:
            low = torch.where(row < row.max() - 1)[0]
            row[low] = row[low.roll(1)]
        return values

    logits = ModelRunner.logits
    monkeypatch.setattr(ModelRunner, "logits", shuffled)
    assert [(f.failed, f.scale) for f in gate.check(QUICK).tasks["canary_choice"].drift] == [(True, "top-k")] * 2


def test_a_fault_smaller_than_the_logits_rounding_is_caught():
    judged = gate.check(replace(QUICK, fault="window_short=1")).tasks["canary_choice"]
    assert [finding.failed for finding in judged.drift] == [True, True]
