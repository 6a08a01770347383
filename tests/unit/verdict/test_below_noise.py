from dataclasses import replace

import numpy as np
import pytest

from moeval.formats import top_k
from moeval.formats.causes import Accepted
from moeval.verdict.judge import judge
from unit.verdict import builders
from unit.verdict.made_up import (
    ATTENTION,
    LAYER,
    ROUTED,
    TEXTS,
    TOO_FEW,
    along,
    from_length,
    noise,
    scored,
    stored,
    through_expert,
)

HEALTHY = noise(3)
ROW = builders.recorded([1.0], builders.probes())


def on_the_tasks_probes(ratio):
    return builders.task_run([], builders.token_logprobs(builders.moved(ratio)))


def judged(changes, *, decode=None, bias=0.0, accept=(), on_tasks=1.0, **engine):
    logprobs = scored(changes, **engine) + (scored(decode, "decode") if decode is not None else [])
    return judged_as(logprobs, bias, accept, on_tasks)


def judged_as(logprobs, bias=0.0, accept=(), on_tasks=1.0):
    run = on_the_tasks_probes(on_tasks).model_copy(
        update={"checkpoint_logprobs": logprobs, "checkpoint_probes": stored(bias).probes.digest}
    )
    return judge(run, replace(ROW, calibrated=stored(bias)), checks=["drift"], accept=accept)


def failed(result):
    return [finding.label for finding in result.stated if finding.failed]


def said(result):
    return [cause.text for cause in result.causes]


@pytest.mark.parametrize("size", [0, 1, 1.45])
def test_an_engine_with_noise_alone_passes_and_is_told_what_was_tested(size):
    result = judged(size * HEALTHY)
    assert (result.outcome, result.causes) == ("PASS", [])
    texts = {finding.label: finding.text for finding in result.stated}
    assert "smallest detectable: routed scale 0." in texts["causes"]
    assert "100.0% of (layer, expert) pairs tested" in texts["experts"]
    assert "tested up to 2,048 tokens" in texts["length"]


@pytest.mark.parametrize(
    ("mistake", "amount", "words"),
    [
        (ROUTED, -5, "routed scale about 1% too low"),
        (ATTENTION, 10, "attention scale about 2% too high"),
        (TOO_FEW, 1, "one expert too few"),
        (LAYER, 0.4, "the routed experts of layer 2: output about 20% too low"),
    ],
)
def test_a_known_mistake_fails_and_is_named_with_its_size(mistake, amount, words):
    result = judged(HEALTHY + along(mistake, amount))
    assert (result.outcome, said(result)) == ("REGRESSION", [words])
    assert (result.causes[0].kind, result.causes[0].layer) == (mistake.kind, mistake.layer)


def test_an_exact_engine_with_a_bias_under_the_smallest_effect_passes():
    assert judged(along(ATTENTION, 4)).outcome == "PASS"


def test_a_bias_that_healthy_implementations_have_too_passes():
    assert [judged(HEALTHY + along(ROUTED, 5), bias=bias).outcome for bias in (0, 4)] == ["REGRESSION", "PASS"]


def test_a_large_change_that_only_leans_towards_a_mistake_fails_with_no_cause():
    result = judged(noise(4, 4) + along(ROUTED, 10))
    assert ("causes" in failed(result), result.causes) == (True, [])


def test_a_change_with_no_direction_fails_by_its_size_or_by_two_outliers():
    assert failed(judged(noise(4, 1.8))) == ["causes"]
    worse = np.ones((len(HEALTHY), 1))
    for probe, outcome in ((5, "PASS"), (9, "REGRESSION")):
        worse[TEXTS.probes[probe].rows] = 20
        assert judged(worse * HEALTHY).outcome == outcome


def test_a_router_that_tips_in_two_probes_is_no_failing_expert():
    tipped = np.zeros((len(HEALTHY), 1))
    tipped[TEXTS.probes[20].rows] = tipped[TEXTS.probes[21].rows] = 1
    assert judged(HEALTHY + tipped * through_expert(3, 5, 50)).outcome == "PASS"


def test_a_fault_in_one_phase_says_which():
    assert said(judged(HEALTHY, decode=HEALTHY + along(ROUTED, -5))) == [
        "routed scale about 1% too low, only in decode"
    ]


def test_a_list_of_five_is_enough():
    assert judged(HEALTHY, listed=5).outcome == "PASS"
    assert [cause.kind for cause in judged(HEALTHY + along(ROUTED, 10), listed=5).causes] == ["routed_scale"]


def test_an_expert_is_named_by_its_decoder_layer():
    result = judged(HEALTHY + through_expert(3, 5, 0.8))
    assert failed(result) == ["experts"]
    assert [(cause.kind, cause.layer, cause.expert) for cause in result.causes] == [("expert", 3, 5)]


@pytest.mark.parametrize(
    ("pairs", "named"),
    [
        ([(layer, 6) for layer in (1, 2, 3)], {"kind": "expert", "layer": None, "expert": 6}),
        ([(layer, expert) for layer in (1, 2, 3) for expert in (2, 3)], {"kind": "rank", "rank": 1, "ranks": 4}),
        ([(1, expert) for expert in range(8)], {"kind": "layer", "layer": 1}),
    ],
)
def test_experts_that_go_wrong_together_are_named_together(pairs, named):
    change = np.sqrt(sum(through_expert(*pair, 1) ** 2 for pair in pairs)) * np.sign(noise(21))
    assert judged(HEALTHY + change).causes[0].model_dump(include=set(named)) == named


@pytest.mark.parametrize("fault", [along(ROUTED, -5), through_expert(2, 1, 0.8), from_length(2048, 5)])
def test_neither_more_noise_nor_a_worse_probe_rescues_a_fault(fault):
    worse = np.ones((len(fault), 1))
    worse[TEXTS.probes[3].rows] = 30
    engines = [HEALTHY + fault + noise(5, size) for size in (0, 0.5, 1)] + [worse * (HEALTHY + fault)]
    assert {judged(changes).outcome for changes in engines} == {"REGRESSION"}


@pytest.mark.parametrize(("listed", "size"), [(20, 5), (0, 200)])
def test_a_failure_of_length_says_from_which(listed, size):
    result = judged(HEALTHY + from_length(1024, size), listed=listed)
    assert (failed(result), said(result)) == (["length"], ["drift from 1,024 tokens (512 passed)"])
    assert result.causes[0].length == 1024


def test_what_was_not_tested_is_said():
    result = judged(HEALTHY + from_length(1024, 200), longest=512, listed=0)
    assert result.outcome == "PASS"
    assert (
        "the long probes past 512 tokens were skipped: the engine revealed too few of their log-probabilities"
        in result.notes
    )
    assert "causes and experts were not tested: they need the engine's top-k alternatives" in result.notes


def test_an_older_row_is_judged_by_what_it_holds_and_told_what_a_refresh_adds():
    result = judge(on_the_tasks_probes(1.0), ROW, checks=["drift"])
    assert (result.outcome, result.stated) == ("PASS", [])
    assert any(note.startswith("a refresh with transformers would add signatures") for note in result.notes)


def accepting(cause, up_to):
    return [Accepted(cause=cause, up_to=up_to, reason="by design")]


def test_an_accepted_cause_passes_up_to_its_bound_and_is_always_shown():
    results = [judged(HEALTHY + along(ROUTED, n), accept=accepting("routed_scale", 0.02)) for n in (0, 10, 15)]
    assert [result.outcome for result in results] == ["PASS", "PASS", "REGRESSION"]
    assert all("accepted: routed_scale up to 0.02, because: by design" in result.notes for result in results)


@pytest.mark.parametrize(
    ("other", "kind"), [(along(ATTENTION, 10), "attention_scale"), (through_expert(3, 5, 1.5), "expert")]
)
def test_accepting_one_cause_hides_no_other(other, kind):
    result = judged(HEALTHY + along(ROUTED, 10) + other, accept=accepting("routed_scale", 0.05))
    assert (result.outcome, [cause.kind for cause in result.causes]) == ("REGRESSION", [kind])


def test_the_tasks_probes_are_allowed_what_an_accepted_cause_explains_and_no_more():
    accept, fault = accepting("top_k", 1), HEALTHY + along(TOO_FEW, 1)
    assert judged(fault, decode=fault, accept=accept, on_tasks=5).outcome == "PASS"
    assert judged(fault, decode=HEALTHY, accept=accept, on_tasks=5).outcome == "REGRESSION"
    assert judged(fault, decode=fault, accept=accept, on_tasks=15).outcome == "REGRESSION"
    assert judged(HEALTHY, accept=accept, on_tasks=5).outcome == "REGRESSION"


def test_an_accepted_cause_hides_neither_garbage_at_length_nor_a_smaller_mistake():
    fallen = np.where(from_length(2048, 1) != 0, -np.abs(noise(6, 500)), 0)
    assert failed(judged(HEALTHY + along(ROUTED, 5) + fallen, accept=accepting("routed_scale", 0.02))) == ["length"]
    both = HEALTHY + along(TOO_FEW, 1) + along(ATTENTION, 15)
    assert said(judged(both, accept=accepting("top_k", 1))) == ["attention scale about 3% too high"]


def test_a_long_probe_whose_lists_say_nothing_is_judged_by_its_own_token():
    unnamed = top_k.pack([{top_k.UNIDENTIFIED: -0.01, 99: -9.0}] * 48, 20)
    garbage = {"top": unnamed, "logprobs": [-14.0] * 48}
    logprobs = [each.model_copy(update=garbage) if "/2048/" in each.id else each for each in scored(HEALTHY)]
    assert said(judged_as(logprobs)) == ["drift from 2,048 tokens (1,024 passed)"]


def test_a_phase_that_was_tested_less_than_the_other_is_named():
    notes = judged_as(scored(HEALTHY) + scored(HEALTHY, "decode", listed=0, longest=512)).notes
    assert "causes and experts were not tested in decode: too few top-k alternatives were read" in notes
    assert "in decode, no long probe past 512 tokens could be read" in notes
    assert not [note for note in notes if "in prefill" in note and "top-k alternatives were not compared" not in note]
