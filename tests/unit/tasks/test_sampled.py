"""Tasks with a temperature."""

from statistics import fmean

import pytest

from moeval import Server, Stack, Task, Transformers, canary, gate
from moeval.refresh.recording import Options, refresh
from moeval.tasks.loaded import LoadedTask
from moeval.util.errors import BadInput, EngineError
from unit.engines.cases import UNUSED, case, checkpoint
from unit.engines.fake_server import Fake, listening
from unit.engines.toy import Toy

SAMPLED = Task(
    "canary_math", samples=3, num_fewshot=0, max_gen_toks=48, temperature=1.5, top_p=0.99, top_k=8, repeats=3
)


def protocol(name="canary_math", **settings):
    return LoadedTask(Task(name, **settings), None, checkpoint().tokenizer).protocol


def test_only_settings_that_change_answers_change_the_key():
    assert protocol(temperature=0, top_p=1, top_k=0, repeats=1) == protocol()
    assert protocol("canary_choice", temperature=1, repeats=4) == protocol("canary_choice")
    changes = [{"temperature": 0.5}, {"top_p": 0.9}, {"top_k": 5}, {"repeats": 2}, {}]
    assert len({protocol(), *(protocol(**{"temperature": 1} | change) for change in changes)}) == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repeats": 4}, "repeats needs a temperature above 0"),
        ({"temperature": 0, "top_p": 0.9}, "top_p needs a temperature above 0"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": True}, "not true or false"),
        ({"temperature": 1, "top_p": 0}, "top_p is 0"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(BadInput, match=message):
        protocol(**settings)


def test_a_setting_goes_to_the_tasks_unless_the_engine_may_have_one_of_that_name():
    ours, theirs = (case(engine).with_defaults({"temperature": 0.5}) for engine in (Stack(), Toy()))
    assert (ours.tasks[0].temperature, ours.engine.settings) == (0.5, {})
    assert (theirs.tasks[0].temperature, theirs.engine.settings) == (None, {"temperature": 0.5})


def test_an_engine_that_does_not_sample_is_sent_no_sampled_task():
    with pytest.raises(EngineError, match="does not say that it samples"):
        gate.run(case(Toy(), UNUSED, SAMPLED))


def test_a_greedy_row_is_not_used():
    [task] = gate.check(case(Stack(), canary.REFERENCES, Task("canary_math", temperature=0.6))).tasks.values()
    assert (task.outcome, "temperature is None there and 0.6 here" in task.notes[-1]) == ("MEASURED", True)


def test_the_stack_and_the_reference_model_give_the_same_repeats_and_an_item_scores_their_mean():
    engines = (Stack(device="cpu", dtype="float32"), Transformers(device="cpu", dtype="float32"))
    ours, theirs = (gate.run(case(engine, UNUSED, SAMPLED)).tasks[SAMPLED.name].items for engine in engines)
    assert ours == theirs
    assert [item.score for item in ours] == [fmean(repeat.score for repeat in item.repeats) for item in ours]
    assert [len(item.repeats) for item in ours] == [3] * 3
    assert any(len({repeat.text for repeat in item.repeats}) > 1 for item in ours)


@pytest.mark.slow
def test_a_sampled_row_is_recorded_and_judged(tmp_path):
    task = SAMPLED.model_copy(update={"samples": 24, "temperature": 1.0, "num_fewshot": 1, "max_gen_toks": 96})
    refresh(case(Transformers(device="cpu"), tmp_path, task), Options(probes=0))
    assert "repeats: 3" in (tmp_path / "canary_math.yaml").read_text()
    results = [gate.check(case(Stack(), tmp_path, task, fault=fault)) for fault in (None, "routed_scale=0")]
    assert [result.outcome for result in results] == ["PASS", "REGRESSION"]


def sent(dialect, **settings):
    task = SAMPLED.model_copy(update={"samples": 1, "max_gen_toks": 2, "top_k": None})
    with listening(fake := Fake(dialect)) as url:
        gate.run(case(Server(url=url, **settings), UNUSED, task))
    return [body.get("sampling_params", body) for body in fake.bodies[-3:]]


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llama"])
def test_a_server_gets_every_sampling_field_and_no_seed(dialect):
    fields = [(b["temperature"], b["top_p"], b["top_k"], b["min_p"], "seed" in b) for b in sent(dialect)]
    assert fields == [(1.5, 0.99, -1, 0, False)] * 3


def test_a_seed_that_is_asked_for_differs_between_repeats():
    assert len({body["seed"] for body in sent("vllm", extra_body={"seed": 1})}) == 3
