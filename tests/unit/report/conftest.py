import datetime
import itertools

import pytest

from moeval.formats.precision import Precision
from moeval.formats.result import Change, DriftFinding, Outcome, Result, ScoreFinding, TaskResult
from moeval.formats.session import Call, Manifest, Record
from moeval.store.results import PytestRun


class Results:
    """Writes a results folder as pytest would."""

    def __init__(self, folder):
        self.folder, self._clock = folder, itertools.count()

    def session(self, night, cases, *, commit="c0", ended=True, under=".", said="so 41", **fields):
        """`cases` maps a name to its status, or to None if the session never got to it."""
        hour = next(self._clock)
        started = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC) + datetime.timedelta(hours=hour)
        records = [_record(self.id(name), Outcome(status), said) for name, status in cases.items() if status]
        summaries = {record.id: record.summary() for record in records} if ended else None
        planned = [self.id(name) for name in cases]
        manifest = Manifest(night=night, started=started, commit=commit, cases=planned, summaries=summaries, **fields)
        session = PytestRun(self.folder / under / night / str(hour), manifest)
        session.save()
        for record in records:
            session.store(record, {})
        return session

    @staticmethod
    def id(name):
        return f"test_a.py::TestA::test_it[{name}]"


def _record(case, status, said):
    if status not in (Outcome.PASS, Outcome.REGRESSION):
        return Record(id=case, status=status, failed=status is Outcome.ERROR, cause=f"because {said}", log=said)
    bad = status is Outcome.REGRESSION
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
    call = Call(result=result, cache_key={}, seconds=1, checkpoint_dtype="bfloat16")
    return Record(id=case, status=status, failed=bad, seconds=1, calls=[call])


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "my results")
