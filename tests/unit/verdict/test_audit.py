from types import SimpleNamespace

import pytest

from moeval.formats.audit import Audit, Failure, Tally
from moeval.formats.causes import Accepted, Cause
from moeval.formats.run import TaskRun
from moeval.verdict import selection
from moeval.verdict.audit import AuditCheck
from moeval.verdict.check import JudgeContext, Judgement
from moeval.verdict.drift import DriftCheck
from moeval.verdict.judge import judge

SCALED = Cause(kind="routed_scale", text="scaled", size=0.03)
DEAD = Cause(kind="expert", text="dead")


def judged(*causes, audited=10, up_to=None):
    experts = Tally(audited=audited, wrong=len(causes), failures=[Failure(cause=cause) for cause in causes])
    audit = Audit(rows=99, row_counts=[1], parts={"experts": experts, "attention": Tally(), "router": Tally()})
    accepted = [Accepted(cause="routed_scale", up_to=up_to, reason="on purpose")] if up_to else []
    run = SimpleNamespace(observed={"audit": audit.model_dump(mode="json")})
    return AuditCheck().judge(JudgeContext(run, None, ["audit"], accepted=accepted))


@pytest.mark.parametrize(
    ("causes", "up_to", "left"),
    [([], None, []), ([SCALED], 0.04, []), ([SCALED], 0.02, [SCALED]), ([SCALED, DEAD], 0.04, [DEAD])],
)
def test_only_an_accepted_scale_is_let_through(causes, up_to, left):
    judgement = judged(*causes, up_to=up_to)
    assert (judgement.causes, judgement.stated[0].failed) == (left, bool(left))


def test_what_was_not_audited_is_said_and_cannot_pass():
    [finding] = judged(audited=0).stated
    assert not finding.could_fail
    assert "router: not audited" in finding.text


def test_what_the_audit_saw_comes_before_what_another_check_infers(monkeypatch):
    monkeypatch.setattr(DriftCheck, "judge", lambda *_: Judgement(causes=[SCALED]))
    monkeypatch.setattr(AuditCheck, "judge", lambda *_: Judgement(causes=[DEAD]))
    monkeypatch.setattr(selection, "chosen", lambda *_: [DriftCheck(), AuditCheck()])
    assert judge(TaskRun(protocol={"num_fewshot": 0}, score=None, items=[]), None).causes == [DEAD, SCALED]


def test_wrong_attention_comes_after_the_condition_that_explains_it_and_before_an_expert_that_it_moved(monkeypatch):
    where, why = Cause(kind="attention", text="layer 0"), Cause(kind="cached", text="only with a cached prefix")
    monkeypatch.setattr(DriftCheck, "judge", lambda *_: Judgement(causes=[DEAD, why]))
    monkeypatch.setattr(AuditCheck, "judge", lambda *_: Judgement(causes=[where]))
    monkeypatch.setattr(selection, "chosen", lambda *_: [DriftCheck(), AuditCheck()])
    assert judge(TaskRun(protocol={"num_fewshot": 0}, score=None, items=[]), None).causes == [why, where, DEAD]
