"""Which checks a case runs, and when it ends."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from moeval import EngineReport, Reply, Score, Task, canary, gate
from moeval.engines.checkpoint import Model
from moeval.engines.protocol import Engine
from moeval.formats.result import StatedFinding
from moeval.gate.case import Case
from moeval.report import terminal
from moeval.util.errors import BadInput, EngineError
from moeval.verdict import registry, selection
from moeval.verdict.check import Check, Judgement, Needs, NotChecked, Round

MATH, CHOICE = "canary_math", "canary_choice"


class Flat(Engine):
    """Far from any reference."""

    @contextmanager
    def open(self, checkpoint, *, strict, fault=None):
        def answer(requests, _):
            return [
                Reply(r.tokens, (-9.0,) * len(r.tokens)) if isinstance(r, Score) else Reply((), (), text="")
                for r in requests
            ]

        yield SimpleNamespace(max_length=1024, answer=answer, report=lambda: EngineReport(name="flat", device="cpu"))


class Extra(Check):
    name = "extra"
    needs = Needs(reference=False)
    once_a_case = True
    fails, refusal = False, None

    def ask(self, context):
        if self.refusal:
            raise NotChecked(self.refusal)
        yield Round([("own", Score(tuple(context.checkpoint.end_tokens), (7,)))])
        if self.reads_answers:
            yield Round([], among_items=True)
        return f"{context.asked_for} {context.first} {len(context.answers)}"

    def judge(self, context):
        return Judgement([StatedFinding(failed=self.fails, label=self.name, text=context.run.observed[self.name])])


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    built_in = {name: registry.CHECKS[name] for name in ("score", "paired", "drift")}
    monkeypatch.setattr(registry, "CHECKS", built_in | {"extra": f"{__name__}:Extra"})


def check(*words, references=canary.REFERENCES, **more):
    tasks = (Task(MATH, samples=2), Task(CHOICE, samples=2))
    return gate.check(Case(Model(name="canary"), Flat(), tasks, references=references, checks=words, **more))


def said(result):
    return {name: [finding.text for finding in task.stated] for name, task in result.tasks.items()}


@pytest.mark.parametrize(
    ("words", "default", "names"),
    [
        ("default", True, "score paired drift extra"),
        ("default", False, "score paired drift"),
        ("quick", True, "drift extra"),
        ("quick", False, "drift"),
        ("all", False, "score paired drift extra"),
        ("quick extra", False, "drift extra"),
        ("score paired drift", True, "score paired drift"),
    ],
)
def test_words_stand_for_checks(monkeypatch, words, default, names):
    monkeypatch.setattr(Extra, "default", default)
    assert [each.name for each in selection.candidates(words.split())] == names.split()


def test_an_unknown_word_is_refused():
    with pytest.raises(BadInput, match="extra, all, default, quick, not"):
        check("every")


def test_a_check_of_the_engine_runs_once_unless_it_reads_each_task_s_answers(monkeypatch):
    alone = check("extra")
    assert (alone.outcome, said(alone)) == ("PASS", {MATH: ["True True 0"]})
    assert said(check("score", "extra")) == {MATH: ["True True 0"], CHOICE: []}
    monkeypatch.setattr(Extra, "reads_answers", True)
    assert said(check("score", "extra")) == {MATH: ["True True 2"], CHOICE: ["True False 8"]}


@pytest.mark.parametrize(("fails", "outcome", "status"), [(False, "MEASURED", 0), (True, "REGRESSION", 1)])
def test_quick_works_with_no_reference(monkeypatch, tmp_path, fails, outcome, status):
    monkeypatch.setattr(Extra, "fails", fails)
    result = check("quick", references=tmp_path, no_reference=True)
    assert (result.outcome, result.exit_status) == (outcome, status)
    assert said(result) == {MATH: ["False True 0"], CHOICE: []}
    assert check("extra", references=tmp_path).exit_status == (status or 2)


def test_it_does_not_pass_a_row_that_gates_nothing(tmp_path):
    for name in (MATH, CHOICE):
        (tmp_path / f"{name}.yaml").write_text("canary:\n  - accuracy: 0\n")
    for word in ("default", "quick"):
        assert check(word, references=tmp_path).tasks[MATH].outcome == "MEASURED"


def test_what_the_engine_cannot_serve_is_listed_and_is_an_error_only_by_name(monkeypatch, tmp_path):
    monkeypatch.setattr(Extra, "refusal", "it has no chat")
    result = check("all", references=tmp_path, no_reference=True)
    assert (result.exit_status, result.tasks[MATH].not_checked) == (0, {"extra": "it has no chat"})
    assert "extra    not checked: it has no chat" in terminal.render(result)
    with pytest.raises(EngineError, match="extra check was asked for by name, and it has no chat"):
        check("all", "extra", references=tmp_path, no_reference=True)


def test_a_check_that_the_row_holds_back_is_listed_and_all_adds_it(monkeypatch, tmp_path):
    monkeypatch.setattr(Extra, "default_with", lambda self, reference: False)
    default, everything = (check(word, references=tmp_path, no_reference=True) for word in ("default", "all"))
    assert "--checks all adds it" in default.tasks[MATH].not_checked["extra"]
    assert (said(default)[MATH], said(everything)[MATH]) == ([], ["True True 0"])


def test_fail_fast_ends_at_the_first_failed_check():
    result = check("default", fail_fast=True)
    [task] = result.tasks.values()
    assert (result.outcome, task.items, list(task.not_checked)) == ("REGRESSION", 0, ["score", "paired", "extra"])
    assert all(finding.failed for finding in task.drift)
    assert f"no verdict on {CHOICE}" in task.notes[-1]


def test_fail_fast_changes_nothing_where_nothing_fails(tmp_path):
    fast, whole = (check("default", references=tmp_path, no_reference=True, fail_fast=each) for each in (True, False))
    assert (fast.tasks, fast.tokens) == (whole.tasks, whole.tokens)
