"""What the gate asks of an engine, and which replies it refuses."""

import math
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from moeval import EngineReport, Generate, Reply, Score, Stack, Task, canary, gate
from moeval.canary import tasks as canary_tasks
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.engines.protocol import Engine
from moeval.formats.capabilities import Capabilities
from moeval.gate.asking import ask, generated_tokens
from moeval.gate.case import Case
from moeval.util.errors import EngineError
from moeval.util.progress import silent

CANARY = Model(name="canary")
SCORE, GENERATE = Score((1,), (2, 3)), Generate((1,), 2)


@pytest.mark.parametrize(
    ("request_", "reply", "message"),
    [
        (SCORE, Reply((2, 3), (-1.0, 0.01)), "log-probability of 0.01 on item; none can be above 0"),
        (GENERATE, Reply((2,), (3.0,)), "above 0"),
        (SCORE, Reply((2, 3), (-1.0, -1.0), top=({2: -1.0}, {3: 0.5})), "above 0"),
        (SCORE, Reply((2, 3), (-1.0, -1.0), top=({2: -1.0}, {3: math.nan})), "NaN"),
        (SCORE, Reply((2, 3), (-1.0, -1.0), top=({2: -1.0},)), "alternatives for 1 of 2"),
        (GENERATE, Reply((2, 3, 4), (-1.0,) * 3), "generated 3 tokens for item, and max_tokens is 2"),
        (GENERATE, Reply((2, 3, 4), (), text="with text too"), "generated 3 tokens"),
        (replace(GENERATE, ignore_eos=True), Reply((2,), (-1.0,)), "scored 1 of 2"),
    ],
)
def test_a_reply_that_no_working_engine_gives_is_an_error(request_, reply, message):
    with pytest.raises(EngineError, match=message):
        ask(SimpleNamespace(max_length=9, answer=lambda *_: [reply]), [("item", request_)], "", silent)


def test_text_alone_is_held_to_max_tokens_too():
    tokenizer, request = Checkpoint(CANARY).tokenizer, Generate((1,), 8)
    assert generated_tokens("item", request, Reply((), (), text=" A" * 8), tokenizer) == 8
    with pytest.raises(EngineError, match="has 16 tokens, and max_tokens is 8"):
        generated_tokens("item", request, Reply((), (), text=" A" * 16), tokenizer)


class Overheard(Engine):
    @contextmanager
    def open(self, checkpoint, *, strict, fault=None):
        def answer(requests, _):
            self.calls.append(list(requests))
            return [
                Reply(r.tokens, (-1.0,) * len(r.tokens)) if isinstance(r, Score) else Reply((), (), text="")
                for r in requests
            ]

        self.calls = []
        report = EngineReport(name="overheard", device="cpu")
        yield SimpleNamespace(
            max_length=1024,
            answer=answer,
            report=lambda: report,
            capabilities=Capabilities(flushes_cache=True),
            flush_cache=lambda: self.calls.append("flush"),
        )


def test_a_full_check_starts_with_exactly_the_quick_one_and_then_scores_probes_among_the_items():
    tasks = tuple(Task(name, samples=2) for name in canary.TASKS)
    quick, full = (Case(CANARY, Overheard(), tasks, references=canary.REFERENCES) for _ in range(2))
    gate.check(replace(quick, checks=("drift",)))
    gate.check(full)
    first, long_probes, second = quick.engine.calls  # the checkpoint's are asked once; short ones would need lists
    assert full.engine.calls[:4] == [first, long_probes, second, "flush"]
    assert [set(a) < set(among) for a, among in zip((first, second), full.engine.calls[4:], strict=True)] == [True] * 2


def test_a_flushed_stack_computes_a_prompt_again():
    with Stack().open(Checkpoint(CANARY)) as session:
        reused = []
        for flush in (False, True, False):
            session.answer([Score(tuple(range(5, 45)), (7,))], lambda _: None)
            reused.append(session.report().counters.get("reused_blocks", 0))
            if flush:
                session.flush_cache()
    assert reused == [0, 2, 2]


@pytest.mark.parametrize(
    ("name", "edit"), [("canary_choice", lambda gold: (gold + 1) % 4), ("canary_math", "{}1".format)]
)
def test_an_edited_answer_key_is_refused_before_anything_runs(name, edit, monkeypatch):
    splits = canary_tasks.splits(name)
    edited = splits | {"test": [doc | {"answer": edit(doc["answer"])} for doc in splits["test"]]}
    monkeypatch.setattr(canary_tasks, "splits", lambda _: edited)
    result = gate.check(Case(CANARY, Stack(), (Task(name, samples=8),), references=canary.REFERENCES))
    assert (result.outcome, result.engine) == ("NOT COMPARABLE", None)
    assert "the answer key changed" in result.tasks[name].notes[0]
