import datetime
import itertools

import pytest

from moeval.precision import Precision
from moeval.report.nights import Session
from moeval.report.records import Call, Manifest, Record, Status
from moeval.verdict.results import Change, DriftFinding, Outcome, Result, ScoreFinding, TaskResult


class Results:
    """Writes a results folder as pytest would."""

    def __init__(self, folder):
        self.folder, self._clock = folder, itertools.count()

    def session(self, night, cases, *, commit="c0", ended=True, under=".", said="so 41", **fields):
        """`cases` maps a name to its status, or to None if the session never got to it."""
        hour = next(self._clock)
        started = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC) + datetime.timedelta(hours=hour)
        records = [_record(self.id(name), Status(status), said) for name, status in cases.items() if status]
        briefs = {record.id: record.brief() for record in records} if ended else None
        planned = [self.id(name) for name in cases]
        manifest = Manifest(night=night, started=started, commit=commit, cases=planned, briefs=briefs, **fields)
        session = Session(self.folder / under / night / str(hour), manifest)
        session.save()
        for record in records:
            session.store(record, {})
        return session

    @staticmethod
    def id(name):
        return f"test_a.py::TestA::test_it[{name}]"


def _record(case, status, said):
    if status not in (Status.PASS, Status.REGRESSION):
        return Record(id=case, status=status, failed=status is Status.ERROR, cause=f"because {said}", log=said)
    bad = status is Status.REGRESSION
    measured = 70 if bad else 80
    drift = DriftFinding(
        failed=bad,
        path="decode",
        probes=32,
        distance=0.04 if bad else 0.01,
        healthy=0.01,
        ratio=4 if bad else 1,
        lower_bound=3 if bad else 0.8,
        multiple=1.5,
        smallest_ratio=2,
        tail_limit=1,
        tail_probes=[],
        worst=[],
    )
    task = TaskResult(
        outcome=Outcome(status),
        items=1319,
        measured=measured,
        interval=(measured - 2, measured + 2),
        score=ScoreFinding(failed=bad, reference=80, threshold=76.8, smallest_drop=4.8),
        drift=[drift],
        changes=[Change(id="gsm8k/7", old_score=1, new_score=0, old_text="so 42", new_text=said)] * bad,
        notes=[said],
    )
    result = Result(
        model="m", precision=Precision(), engine=None, no_reference=False, outcome=task.outcome, tasks={"gsm8k": task}
    )
    call = Call(result=result, stamp={}, seconds=1, checkpoint_dtype="bfloat16")
    return Record(id=case, status=status, failed=bad, seconds=1, calls=[call])


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "my results")
