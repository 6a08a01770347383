"""One mock server against another."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from moeval import Score, Task, canary
from moeval.formats.causes import Cause
from moeval.formats.result import Result, StatedFinding
from moeval.refresh import probes
from moeval.refresh.recording import Options, refresh
from moeval.util.errors import BadInput, EngineError
from moeval.verdict import registry
from moeval.verdict.check import Check, Judgement, Needs, Round
from pasting import follow, paste
from unit.engines.cases import case
from unit.engines.fake_server import Fake, listening
from unit.engines.toy import Toy

CHECK = "moeval check canary --task canary_choice --samples 16 --set num_fewshot=0 --set concurrency=2 --engine server"


class AskedTwice(Check):
    """Stands in for the consistency check, which sends a mock over a thousand requests."""

    name, needs, default = "consistency", Needs(reference=False), False

    def prompts(self, reference, sample):
        return sample(1)

    def ask(self, context):
        asked = Round([(item, Score(prompt, (7,), True)) for item, prompt in context.prompts.items()])
        return (yield asked) != (yield asked)

    def judge(self, context):
        differs = context.run.observed[self.name]
        found = StatedFinding(failed=differs, label=self.name, text="asked twice")
        return Judgement([found], causes=[Cause(kind="repeat", text="it differs when asked again")] * differs)


@pytest.fixture
def against(tmp_path, monkeypatch):
    """The command that judges a new mock against an old one, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(probes, "TOKENS", 4)
    monkeypatch.setattr(probes, "LEAST_PROBES", 8)
    monkeypatch.setitem(registry.CHECKS, "consistency", f"{__name__}:AskedTwice")
    with ExitStack() as stack:
        yield lambda new, old: " ".join(
            [CHECK, "--url", stack.enter_context(listening(new)), "--baseline-url", stack.enter_context(listening(old))]
        )


def judged(typed):
    return Result.model_validate_json(paste(f"{typed} --json")[1]).tasks["canary_choice"]


def test_items_are_paired_with_no_weights_no_known_architecture_and_nothing_stored(against):
    shutil.copytree(canary.CHECKPOINT, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps({"model_type": "unheard_of", "text_config": config}))
    task = judged(f"{against(Fake('vllm'), Fake('llama'))} --path model")
    assert (task.outcome, task.items, task.paired.lost, len(task.drift)) == ("PASS", 16, [], 2)
    assert task.score.reference == pytest.approx(task.measured)
    assert any("fails only on what rounding cannot explain" in note for note in task.notes)
    assert [path.name for path in Path().iterdir()] == ["model"]


@pytest.mark.slow
def test_without_a_floor_only_a_gross_change_fails_and_its_commands_reproduce_it(against):
    assert judged(f"{against(Fake('llama', noise=0.2), Fake('llama'))} --checks drift").outcome == "PASS"
    outcomes = follow(f"{against(Fake('llama', noise=4), Fake('llama'))} --checks drift")
    assert [(status, "--baseline-url" in command) for command, (status, _) in outcomes.items()] == [(1, True)] * 3


@pytest.mark.slow
def test_a_floor_is_given_or_taken_from_a_row_and_allows_for_both_sides(against, monkeypatch):
    monkeypatch.setattr(probes, "LEAST_PROBES", 32)
    typed = f"{against(Fake('llama', noise=0.2), Fake('llama'))} --checks drift"
    given = judged(f"{typed} --healthy-distance 0.02")
    refresh(case(Toy(), Path("references"), Task("canary_choice", samples=2, num_fewshot=0)), Options(noise_floor=0.02))
    from_row, overridden = judged(typed), judged(f"{typed} --noise-floor 0.2")
    assert [task.outcome for task in (given, from_row, overridden)] == ["REGRESSION", "REGRESSION", "PASS"]
    assert any("canary_choice.yaml" in note for note in from_row.notes)
    for task in (given, from_row):
        assert task.drift[0].tail_limit == pytest.approx(30 * 10 * 0.02 * 2**0.5)


def test_a_baseline_that_disagrees_with_itself_judges_nothing(against):
    def grow_noisier(body, reply):
        old.noise += 0.1

    old = Fake("llama", tamper=grow_noisier)
    with pytest.raises(EngineError, match=r"the baseline at .*: it fails the consistency check.*when asked again"):
        paste(against(Fake("llama"), old))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--baseline-url http://127.0.0.1:1", "goes with --engine server"),
        ("--engine server --noise-floor 0.01", "goes with --baseline-url"),
        ("--engine server --baseline-url localhost", "--baseline-url: url: expected http"),
        ("--engine server --baseline-url http://127.0.0.1:1 --noise-floor 0.5", "at most 0.2"),
    ],
)
def test_bad_options_are_named(words, message):
    with pytest.raises(BadInput, match=message):
        paste(f"moeval check canary {words}")
