from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from moeval import Transformers
from moeval.engines.transformers.session import ReferenceSession
from moeval.formats.evidence import Evidence
from moeval.store.results import PytestRun, find_nights
from moeval.util.errors import BadInput
from moeval.util.yamlfile import read_yaml

SUITE = """
from moeval import AccuracySuite, Task, Transformers

class TestCanary(AccuracySuite):
    model = "canary"

    def test_wide(self, gate):
        gate.check(Transformers(dtype="float32"), Task("canary_choice", samples=16))

    def test_narrow(self, gate):
        gate.check(Transformers(dtype="float32"), Task("canary_choice", samples=8))
"""
ROW = ["canary", "--task", "canary_choice", "--samples", "16", "--set", "dtype=float32"]


@contextmanager
def shifted():
    """Stands for a change of kernel that moves every log-probability."""
    answer = ReferenceSession.answer

    def moved(self, requests, advance):
        return [replace(r, logprobs=tuple(v - 0.3 for v in r.logprobs)) for r in answer(self, requests, advance)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ReferenceSession, "answer", moved)
        yield


def night(name, *options):
    pytest.main(["--moeval-in-process", "--moeval-out=results", f"--moeval-night={name}", *options])
    return [record.status for record in find_nights(Path("results", name))[0].records()]


@pytest.mark.slow
def test_a_changed_night_becomes_the_reference_only_with_a_reason(repository, refresh, monkeypatch):
    (repository / "test_suite.py").write_text(SUITE)
    file = repository / "references" / "canary_choice.yaml"
    refresh(*ROW)
    recorded = file.read_text()
    fewer = refresh(*ROW, "--samples", "4")
    assert (fewer.exit_code, "it lacks 12 of the old row's items" in fewer.output) == (1, True)
    assert night("narrow", "-k", "narrow") == ["PASS"]
    with shifted():
        assert night("changed") == ["REGRESSION"] * 2

    with monkeypatch.context() as patch:
        patch.delattr(Transformers, "open")  # nothing may run
        shrinking, failing = refresh("--from", "results/narrow"), refresh("--from", "results")
        assert (shrinking.exit_code, failing.exit_code) == (1, 1)
        assert "it lacks 8 of the old row's items" in shrinking.output
        assert "it fails against the old row" in failing.output
        assert "taken from test_suite.py::TestCanary::test_wide" in failing.output
        assert refresh("--from", "results", "--reason", "new kernel", "--dry-run").exit_code == 0
        assert file.read_text() == recorded
        assert refresh("--from", "results", "--reason", "new kernel").exit_code == 0
    [row] = read_yaml(file)["canary"]
    assert (row["num_samples"], row["moeval"]["source"], row["moeval"]["reason"]) == (16, "self-recorded", "new kernel")
    with shifted():
        assert night("after", "-k", "wide") == ["PASS"]
    assert night("reverted", "-k", "wide") == ["REGRESSION"]

    monkeypatch.setattr("moeval.refresh.probes.TOKENS", 3)
    refresh(*ROW, "--reason", "back")
    with pytest.raises(BadInput, match="has other probes than night reverted scored"):
        refresh("--from", "results", "--reason", "stale")


def test_a_first_reference_comes_from_a_measured_night_but_never_from_a_fault(repository, refresh, monkeypatch):
    (repository / "test_suite.py").write_text(SUITE)
    assert night("first", "--moeval-no-reference", "-k", "narrow") == ["MEASURED"]
    assert "new row" in refresh("--from", "results").output
    assert night("second", "-k", "narrow") == ["PASS"]

    read = PytestRun.run
    monkeypatch.setattr(
        PytestRun, "run", lambda self, name: read(self, name).model_copy(update={"fault": "dead_expert"})
    )
    with pytest.raises(BadInput, match="holds no run that can become a reference"):
        refresh("--from", "results", "--reason", "even so")


def test_a_passing_case_is_taken_into_its_suites_own_folder_with_the_given_floor(repository, refresh, monkeypatch):
    def probes():
        [file] = repository.glob("own/evidence/*/*[0-9a-f].json")
        return Evidence.model_validate_json(file.read_bytes()).drift.probes

    (repository / "test_suite.py").write_text(SUITE.replace('"canary"', '"canary"; references = "own"'))
    refresh(*ROW, "--references", "own")
    assert None not in {probe.floor_log_odds for probe in probes()}
    night("mixed", "-k", "narrow")
    with shifted():
        assert night("mixed", "-k", "wide") == ["PASS", "REGRESSION"]

    taken = refresh("--from", "results", "--reason", "fewer", "--healthy-distance", "0.05").output
    assert "taken from test_suite.py::TestCanary::test_narrow" in taken
    assert "recorded in own/canary_choice.yaml" in taken
    assert {probe.floor_logprob for probe in probes()} == {0.05}
    assert all(probe.top and probe.floor_log_odds and probe.floor_top_k > 0.05 for probe in probes())
    with pytest.raises(BadInput, match=r"at most 0\.2 nats"):
        refresh("--from", "results", "--healthy-distance", "5")

    monkeypatch.chdir("results")
    with pytest.raises(BadInput, match="read own, which is not here"):
        refresh("--from", ".")
    assert refresh("--from", ".", "--references", "../own", "--dry-run").exit_code == 0
    monkeypatch.chdir(repository)
    (repository / "test_other.py").write_text(SUITE)
    night("mixed", "test_other.py", "-k", "narrow", "--moeval-no-reference")
    with pytest.raises(BadInput, match="read own, references; --references cannot stand for all"):
        refresh("--from", "results", "--references", "own")


def test_a_row_without_evidence_does_not_shrink_without_a_reason(repository, refresh):
    (repository / "references/canary_choice.yaml").write_text(
        "canary:\n- {accuracy: 50, dtype: float32, num_samples: 20}"
    )
    assert "it lacks 4 of the old row's items" in refresh(*ROW).output
