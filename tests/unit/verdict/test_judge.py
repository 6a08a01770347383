"""No broken or incomplete run may come out as PASS."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeval.formats.precision import Precision
from moeval.formats.result import EXIT_STATUS, Outcome, Result
from moeval.formats.run import TaskRun
from moeval.util.errors import BadInput
from moeval.util.schema import parse
from moeval.verdict.comparable import incomparable
from moeval.verdict.judge import judge
from unit.verdict.builders import bare, evidence, items, moved, probes, recorded, right, task_run, token_logprobs

SCORES = right(160, 200)
FULL = recorded(SCORES, probes())
HEALTHY = token_logprobs(moved())
NO_SIGNATURES = (
    "a refresh with transformers would add signatures, routes and long probes, to see and name smaller faults"
)
NO_TOP_K = "top-k alternatives were not compared in prefill and decode: a refresh would add them to the row"


def test_a_healthy_run_passes_every_check():
    result = judge(task_run(items(SCORES), HEALTHY), FULL)
    assert (result.outcome, result.notes) == (Outcome.PASS, [NO_TOP_K, NO_SIGNATURES])
    assert [finding.could_fail for finding in (result.score, result.paired, *result.drift)] == [True] * 4


@pytest.mark.parametrize(
    ("run", "reference", "failing"),
    [
        (task_run(items(right(148, 200)), HEALTHY), FULL, "paired"),
        (
            task_run(items(SCORES), token_logprobs(moved(2), ["prefill"]) + token_logprobs(moved(), ["decode"])),
            FULL,
            "prefill",
        ),
        (
            task_run(items(SCORES), token_logprobs(moved(), ["prefill"]) + token_logprobs(moved(2), ["decode"])),
            FULL,
            "decode",
        ),
        (task_run(items(right(143, 200))), bare(80), "score"),
    ],
)
def test_any_one_check_fails_the_task(run, reference, failing):
    result = judge(run, reference)
    findings = {"score": result.score, "paired": result.paired} | {finding.phase: finding for finding in result.drift}
    assert result.outcome is Outcome.REGRESSION
    assert [name for name, finding in findings.items() if finding and finding.failed] == [failing]


@pytest.mark.parametrize(
    "incomplete",
    [
        [],
        HEALTHY[:-1],
        token_logprobs(moved(length=1)),  # numpy would broadcast it over the probe
        [scored.model_copy(update={"missing": list(range(17))}) for scored in HEALTHY],
        [HEALTHY[0].model_copy(update={"missing": list(range(64))}), *HEALTHY[1:]],
    ],
)
def test_missing_token_logprobs_are_an_error_unless_drift_is_left_out(incomplete):
    run = task_run(items(SCORES), incomplete)
    assert judge(run, FULL).outcome is Outcome.ERROR
    assert judge(run, FULL, checks=("score", "paired")).outcome is Outcome.PASS


def test_what_a_pass_did_not_cover_is_said():
    one_outlier = moved()
    one_outlier[4] = 2
    result = judge(task_run(items(SCORES), token_logprobs(one_outlier, ["decode"])), FULL)
    assert ["not checked in prefill" in result.notes[1], "task/4 is an outlier" in result.notes[2]] == [True, True]


@pytest.mark.parametrize(
    ("run", "reference", "checks"),
    [
        (task_run(items(SCORES)), None, ("score",)),
        (task_run(items(right(0, 200))), bare(0), ("score",)),
        (task_run(items(right(50, 200)), chance=25), bare(30), ("score",)),
        (task_run(items(right(50, 200)), chance=25), recorded(right(50, 200)), ("score", "paired", "drift")),
        (task_run(items(right(0, 200))), bare(80), ("paired", "drift")),
        (task_run([]), recorded(SCORES), ("score", "paired", "drift")),
    ],
)
def test_when_nothing_could_fail_it_is_only_measured(run, reference, checks):
    assert judge(run, reference, checks=checks).outcome is Outcome.MEASURED


def test_drift_judges_a_model_at_chance():
    reference = recorded(right(50, 200), probes())
    runs = (task_run(items(right(50, 200)), token_logprobs(moved(ratio)), chance=25) for ratio in (1, 2))
    assert [judge(run, reference).outcome for run in runs] == [Outcome.PASS, Outcome.REGRESSION]


def test_a_subset_is_judged_against_its_own_items():
    easy = items(right(140, 160))  # above the row's 80, and below its own 100
    assert judge(task_run(easy), recorded(SCORES), checks=("score",)).outcome is Outcome.REGRESSION
    result = judge(task_run(easy), recorded(SCORES, threshold=78), checks=("score",))
    assert (result.outcome, result.score.threshold) == (Outcome.REGRESSION, 98)


def test_lowering_the_number_by_hand_is_noted_and_fools_only_the_score():
    result = judge(task_run(items(right(120, 200))), recorded(SCORES, accuracy=60))
    assert (result.outcome, result.score.failed) == (Outcome.REGRESSION, False)
    assert any("edited, to -20.00" in note for note in result.notes)


def test_other_items_or_prompts_are_not_comparable():
    changed = [items(SCORES)[0].model_copy(update={"tokens_hash": "f" * 64}), *items(SCORES)[1:]]
    for chosen in (changed, items([*SCORES, 1.0])):
        assert judge(task_run(chosen, HEALTHY), FULL).outcome is Outcome.NOT_COMPARABLE
    assert "task/0" in incomparable([], changed[:32], FULL)


def test_an_edited_answer_key_is_not_comparable():
    marked = [item.model_copy(update={"gold_hash": "abcdef"}) for item in items(SCORES)]
    edited = [*marked[:-1], marked[-1].model_copy(update={"gold_hash": "123456", "score": 1.0})]
    reference = replace(FULL, evidence=evidence(marked, probes()))
    assert judge(task_run(marked, HEALTHY), reference).outcome is Outcome.PASS
    result = judge(task_run(edited, HEALTHY), reference)
    assert (result.outcome, "task/199: the answer key changed" in result.notes[0]) == (Outcome.NOT_COMPARABLE, True)


def test_a_row_without_gold_digests_still_notices_an_answer_that_is_marked_otherwise():
    reference = replace(FULL, answers={item.id: "42" for item in items(SCORES)})
    runs = [[item.model_copy(update={"text": "42"}) for item in items(scores)] for scores in (SCORES, right(200, 200))]
    assert [judge(task_run(run, HEALTHY), reference).outcome for run in runs] == [Outcome.PASS, Outcome.NOT_COMPARABLE]


@pytest.mark.parametrize(("gained", "outcome"), [(5, Outcome.PASS), (40, Outcome.NOT_COMPARABLE)])
def test_a_row_without_gold_digests_says_so_and_takes_no_windfall_for_a_pass(gained, outcome):
    marked = [item.model_copy(update={"gold_hash": "abcdef"}) for item in items(right(160 + gained, 200))]
    result = judge(task_run(marked, HEALTHY), FULL)
    assert (result.outcome, "no digests of its gold answers" in result.notes[0]) == (outcome, True)


@pytest.mark.parametrize("failing_among_items", [False, True])
def test_probes_fail_if_they_fail_alone_or_among_the_items(failing_among_items):
    both = [
        scored.model_copy(update={"among_items": among})
        for among in (False, True)
        for scored in token_logprobs(moved(2 if among == failing_among_items else 1))
    ]
    result = judge(task_run(items(SCORES), both), FULL)
    assert [(finding.failed, finding.among_items) for finding in result.drift] == [(True, failing_among_items)] * 2


def test_named_items_fail_on_one_loss():
    reference = recorded(SCORES)
    outcomes = [judge(task_run(items(scores)), reference, by_item=True).outcome for scores in ([1, 1], [1, 0])]
    assert outcomes == [Outcome.PASS, Outcome.REGRESSION]
    assert judge(task_run(items([0] * 20)), reference, checks=("score",), by_item=True).outcome is Outcome.REGRESSION


def test_tasks_share_the_paired_alpha():
    run = task_run(items(right(149, 200)))
    assert [judge(run, recorded(SCORES), tasks_in_case=count).paired.failed for count in (1, 2)] == [True, False]


def test_where_lower_is_better_a_rise_fails():
    reference = recorded(right(40, 200), higher_is_better=False)
    results = [judge(task_run(items(right(count, 200))), reference) for count in (0, 80)]
    assert [(result.score.failed, result.paired.failed) for result in results] == [(False, False), (True, True)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"score": 99.0}, "not the mean"),
        ({"score": None}, "go together"),
        ({"score": float("nan")}, "finite"),
        ({"items": [items([0.8])[0].model_dump()] * 2}, "twice"),
    ],
)
def test_a_run_that_contradicts_itself_is_refused(change, message):
    with pytest.raises(BadInput, match=message):
        parse(TaskRun, task_run(items(SCORES)).model_dump() | change)


def test_a_case_takes_its_worst_task_and_only_no_reference_mode_excuses_measured():
    def status(*outcomes, no_reference=False):
        fields = {"model": "m", "precision": Precision(), "engine": None, "tasks": {}}
        return Result(outcome=Outcome.worst(outcomes), no_reference=no_reference, **fields).exit_status

    assert [status(Outcome.PASS, outcome) for outcome in EXIT_STATUS] == [0, 2, 2, 1, 3]
    assert [status(Outcome.PASS, outcome, no_reference=True) for outcome in EXIT_STATUS] == [0, 0, 2, 1, 3]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.tuples(*[st.sampled_from([0, 1 / 3, 0.5, 1])] * 2), min_size=1, max_size=60), st.integers(0, 2**16))
def test_a_verdict_does_not_depend_on_order(pairs, seed):
    rng = np.random.default_rng(seed)
    old, new = zip(*pairs, strict=True)
    reference = recorded(old, probes(4, 8))
    ordered = items(new), token_logprobs(rng.exponential(0.03, (4, 8)))
    shuffled = [[column[index] for index in rng.permutation(len(column))] for column in ordered]
    assert judge(task_run(*shuffled), reference) == judge(task_run(*ordered), reference)
