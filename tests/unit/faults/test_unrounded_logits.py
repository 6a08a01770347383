from dataclasses import replace

import pytest
import torch

from moeval import Score, Stack, Task, canary, gate
from moeval.case import Case
from moeval.models import Checkpoint, Model

CANARY = Model(name="canary")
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


def test_only_the_request_that_asks_has_its_logits_left_unrounded():
    plain, unrounded = answer(PLAIN, replace(PLAIN, unrounded=True))
    assert (plain.unrounded, unrounded.unrounded) == (False, True)
    assert plain == answer(PLAIN, PLAIN)[0]
    assert plain.logprobs != unrounded.logprobs == pytest.approx(plain.logprobs, abs=0.3)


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


def test_a_fault_smaller_than_the_logits_rounding_is_caught():
    case = Case(CANARY, Stack(), (Task("canary_choice"),), references=canary.REFERENCES, checks=("drift",))
    judged = gate.check(replace(case, fault="window_short=1")).tasks["canary_choice"]
    assert [finding.failed for finding in judged.drift] == [True, True]
