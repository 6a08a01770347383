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
    model.lm_head.__class__ = torch.nn.Linear


def test_only_the_request_that_asks_has_its_logits_left_unrounded():
    plain, unrounded = answer(PLAIN, replace(PLAIN, unrounded=True))
    assert (plain.unrounded, unrounded.unrounded) == (False, True)
    assert plain == answer(PLAIN, PLAIN)[0]
    assert plain.logprobs != unrounded.logprobs == pytest.approx(plain.logprobs, abs=0.3)


def test_a_head_that_rounds_anyway_is_not_taken_for_one_that_does_not(monkeypatch):
    monkeypatch.setattr(canary, "own_head", own_head, raising=False)
    assert answer(replace(PLAIN, unrounded=True), setup="moeval.canary:own_head") == answer(PLAIN)


def test_a_fault_smaller_than_the_logits_rounding_is_caught():
    case = Case(CANARY, Stack(), (Task("canary_choice"),), references=canary.REFERENCES, checks=("drift",))
    judged = gate.check(replace(case, fault="window_short=1")).tasks["canary_choice"]
    assert [finding.failed for finding in judged.drift] == [True, True]
