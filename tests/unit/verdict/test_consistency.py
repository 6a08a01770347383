"""The consistency check, on a simulated engine."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from moeval import Generate
from moeval.formats.capabilities import Capabilities
from moeval.formats.causes import Accepted
from moeval.formats.precision import Precision
from moeval.formats.requests import length
from moeval.formats.serving import Serving
from moeval.verdict.check import NotChecked
from moeval.verdict.consistency import rules, search
from moeval.verdict.consistency.conditions import CONDITIONS
from moeval.verdict.consistency.differences import Series, Trial
from unit.verdict.serving import BLOCK, ROUNDING, STACK, STEP, Simulated, judged, observe

GROSS = 3.0
SERVER = Serving(block_tokens=BLOCK, most_at_once=64)


def kinds(judgement):
    assert judgement.failed == bool(judgement.causes)
    return [cause.kind for cause in judgement.causes]


def tokens(engine):
    return sum(map(length, engine.requests))


def test_a_healthy_engine_passes_at_its_first_look_with_every_condition_confirmed():
    observed = observe(Simulated())
    assert {series["condition"] for series in observed["series"]} == set(CONDITIONS) - {"long_prompt"}
    assert {len(series["trials"]) for series in observed["series"]} == {4}
    assert (kinds(judged(observed)), judged(observed).notes) == ([], [])


@pytest.mark.parametrize("row", [True, False])
def test_rounding_that_changes_with_the_batch_is_no_fault(row):
    assert kinds(judged(observe(Simulated(by_shape=True, rounding=1.3 * ROUNDING), row))) == []


@pytest.mark.parametrize(
    ("when", "kind", "words"),
    [
        (lambda s: s.cached, "cached", "only with a cached prefix"),
        (lambda s: s.cached and s.shared % BLOCK, "cached", "ends off a block's edge"),
        (lambda s: s.chunked, "chunked", "only in chunked prefill"),
        (lambda s: s.chunked and s.batch > 1, "chunked", "a full step cuts the prompt"),
        (lambda s: s.batch > 16, "crowd", "only in a crowd"),
        (lambda s: s.decode and s.batch == 3, "small_steps", "steps of 1 to 3 tokens"),
        (lambda s: s.decode and s.batch == 1, "small_steps", "steps of 1 token"),
        (lambda s: s.cached_in_batch > 8192, "cached_crowd", "exceed 8,192 tokens"),
        (lambda s: s.evicting, "evicted", "after eviction"),
        (lambda s: s.beside_masks, "neighbours", "neighbours with other settings"),
        (lambda s: s.after_a_crowd, "repeat", "only when asked again, alone"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gross_fault_is_named_by_its_condition_without_a_row(when, kind, words):
    [cause] = judged(observe(Simulated(lambda state: GROSS * bool(when(state))), row=False)).causes
    assert (cause.kind, words in cause.text) == (kind, True)


def test_a_fault_of_roundings_size_takes_a_row_and_more_probes():
    def fault(state):
        return 1.2 * ROUNDING * bool(state.cached)

    engine = Simulated(fault, by_shape=True)
    observed = observe(engine)
    assert kinds(judged(observed)) == ["cached"]
    assert max(len(series["trials"]) for series in observed["series"]) >= rules.LEAST_PAIRS
    assert tokens(engine) <= search.BUDGET
    assert kinds(judged(observe(Simulated(fault), row=False))) == []


def test_long_probes_keep_to_the_budget_and_what_stays_suspect_is_said():
    engine = Simulated(lambda state: 2 * ROUNDING * bool(state.cached), replace(STACK, step_tokens=8192))
    engine.max_length = 4096
    judgement = judged(observe(engine, size=3000))
    assert 0.8 * search.BUDGET < tokens(engine) <= search.BUDGET
    assert (kinds(judgement), judgement.notes[0][:7]) == ([], "suspect")


def test_an_engine_that_stays_within_the_noise_floor_may_lose_its_lead():
    assert kinds(judged(observe(Simulated(lambda s: 0.7 * ROUNDING * bool(s.cached), rounding=ROUNDING / 10)))) == []


def test_a_fault_in_every_condition_is_not_this_checks():
    assert kinds(judged(observe(Simulated(rounding=5 * ROUNDING)))) == []


def test_a_wrong_choice_from_right_values_fails():
    class Masked(Simulated):
        def reply(self, request, state):
            reply = super().reply(request, state)
            return replace(reply, tokens=(3,) * len(reply.tokens)) if state.beside_masks else reply

    assert kinds(judged(observe(Masked()))) == ["neighbours"]


@pytest.mark.parametrize(("error", "expected"), [(0, []), (1e-9, ["crowd"])])
def test_a_batch_invariant_engine_must_give_equal_bits_within_a_phase(error, expected):
    assert kinds(judged(observe(Simulated(lambda s: error * (s.batch > 16)), False, batch_invariant=True))) == expected


def test_without_a_row_the_limits_follow_the_precision():
    def outcome(**precision):
        engine = Simulated(lambda state: 0.4 * (state.batch > 16))
        return kinds(judged(observe(engine, False, precision=Precision(**precision))))

    assert (outcome(dtype="bfloat16"), outcome(dtype="bfloat16", quant_algo="FP8")) == (["crowd"], [])


def test_a_cause_is_accepted_up_to_its_size_and_hides_no_other():
    observed = observe(Simulated(lambda state: GROSS * bool(state.cached or state.beside_masks)), row=False)
    cached, _ = judged(observed).causes

    def accepting(share):
        return judged(observed, [Accepted(cause="cached", up_to=share * cached.size, reason="an 8-bit cache")])

    assert (kinds(accepting(1)), kinds(accepting(0.1))) == (["neighbours"], ["cached", "neighbours"])
    assert any("accepted" in note and "an 8-bit cache" in note for note in accepting(1).notes)


@pytest.mark.parametrize(
    ("when", "phases", "kind"),
    [
        (lambda s: s.chunked, ("prefill", "decode"), "chunked"),
        (lambda s: s.cached and s.decode, ("prefill", "decode"), "cached"),
        (lambda s: s.decode, ("prefill", "decode"), "decode"),
        (lambda s: s.chunked, ("decode",), "chunked"),
    ],
)
def test_an_engine_that_takes_no_caps_is_driven_there_by_its_requests(when, phases, kind):
    engine = Simulated(lambda state: GROSS * bool(when(state)), SERVER)
    engine.capabilities = Capabilities(phases)
    assert kinds(judged(observe(engine)))[0] == kind


@pytest.mark.parametrize("at_once", [4, 64])
@pytest.mark.parametrize(("error", "expected"), [(0, []), (1e-9, ["chunked"])])
def test_a_batch_invariant_servers_chunks_must_give_the_bits_of_a_whole_prefill(at_once, error, expected):
    serving = replace(SERVER, most_at_once=at_once, step_tokens=STEP)
    engine = Simulated(lambda state: error * state.chunked, serving)
    assert kinds(judged(observe(engine, batch_invariant=True))) == expected


@pytest.mark.parametrize(("error", "expected"), [(0, []), (6 * ROUNDING, ["chunked"])])
def test_a_fault_in_a_servers_chunks_that_makes_no_outlier_fails_the_paired_rule(error, expected):
    serving = replace(SERVER, step_tokens=STEP)
    observed = observe(Simulated(lambda state: error * state.chunked, serving, by_shape=True))
    [cut] = [series["trials"] for series in observed["series"] if series["condition"] == "full_step"]
    assert len({trial["probe"] for trial in cut}) == len(cut)
    assert max(trial["mean_excess"] for trial in cut) < 1
    assert kinds(judged(observed)) == expected


def test_a_server_whose_requests_cannot_fill_a_step_is_said_to():
    notes = judged(observe(Simulated(serving=replace(SERVER, most_at_once=3)))).notes
    assert any("where a full step cuts the prompt: the requests that the engine" in note for note in notes)


def test_copies_fit_a_context_that_requests_share():
    engine = Simulated(serving=replace(SERVER, most_at_once=4, shares_context=True, step_tokens=512))
    observe(engine, size=1500)
    copied = [first for first, second in itertools.pairwise(engine.requests) if first == second and first.top]
    assert copied
    assert 4 * max(map(length, copied)) <= engine.max_length


@pytest.mark.parametrize("size", [200, 1250])
@pytest.mark.parametrize(("error", "expected"), [(0, []), (1e-3, ["chunked"])])
def test_equal_phases_are_held_to_equal_bits_wherever_both_runs_were_read(size, error, expected):
    class Unread(Simulated):
        def reply(self, request, state):
            reply = super().reply(request, state)
            if not STEP < len(request.prompt) < STEP + 32 or not request.top:
                return reply
            return replace(reply, logprobs=tuple(value - error for value in reply.logprobs), unread=(0,))

    engine = Unread(serving=SERVER, rounding=0)
    assert kinds(judged(observe(engine, size=size, batch_invariant=True))) == expected


def test_within_a_phase_a_position_that_only_one_run_could_read_is_a_difference():
    class Unread(Simulated):
        def reply(self, request, state):
            reply = super().reply(request, state)
            return replace(reply, unread=(0,)) if state.beside_masks else reply

    assert kinds(judged(observe(Unread(), batch_invariant=True))) == ["neighbours"]


def test_a_fault_in_a_servers_prefill_chunks_is_not_taken_for_one_in_a_crowd():
    engine = Simulated(lambda s: GROSS * (s.chunked and not s.decode), replace(SERVER, step_tokens=STEP))
    assert kinds(judged(observe(engine, size=400))) == ["chunked"]


def test_a_servers_copies_leave_the_budget_to_other_conditions():
    engine = Simulated(lambda state: 1.5 * ROUNDING * state.beside_masks, SERVER)
    assert kinds(judged(observe(engine, size=1050))) == ["neighbours"]


@pytest.mark.parametrize("counts_hits", [True, False])
def test_a_block_that_is_larger_than_the_rows_probes_is_filled_with_others(counts_hits):
    engine = Simulated(lambda state: GROSS * bool(state.cached), SERVER if counts_hits else Serving())
    engine.block, engine.counters = 256, engine.counters if counts_hits else dict
    assert kinds(judged(observe(engine, size=40))) == ["cached"]


def test_an_older_engine_gets_only_plain_requests_and_its_conditions_are_unconfirmed():
    inner = Simulated(lambda state: GROSS * bool(state.cached))
    older = SimpleNamespace(max_length=400, answer=inner.answer, capabilities=Capabilities())
    judgement = judged(observe(older, row=False, asked_for=True))
    assert kinds(judgement)[0] == "cached"
    assert "did not confirm that it ran: alone with an empty cache; with a cached prefix" in judgement.notes[0]
    assert max(map(length, inner.requests)) <= 400
    generated = [request for request in inner.requests if isinstance(request, Generate)]
    assert generated == [Generate(r.prompt, r.max_tokens, r.stop, r.ignore_eos) for r in generated]


def test_what_the_engine_cannot_do_is_listed():
    engine = Simulated(serving=replace(STACK, prefix_caching=False, most_at_once=1))
    notes = "\n".join(judged(observe(engine)).notes)
    assert "after eviction from the cache: prefix caching is off" in notes
    assert "other settings: the engine takes one request at a time" in notes
    engine.capabilities = Capabilities(phases=())
    with pytest.raises(NotChecked, match="no log-probabilities"):
        observe(engine)


def series_of(distances):
    same = {"probe": "p", "equal": False, "change": 0, "worst": 0, "token_excess": 0, "plain_distance": 1, "floor": 1}
    trials = [Trial(distance=distance, mean_excess=distance / 10, **same) for distance in distances]
    return Series(condition="crowd", phase="prefill", confirmed=True, trials=trials)


def test_enlarging_an_error_never_turns_a_failure_into_a_pass():
    rng, failed = np.random.default_rng(0), 0
    for _ in range(100):
        distances = np.exp(rng.normal(0.4, 0.2, 16))
        if rules.verdict(series_of(distances), False).failed:
            failed += 1
            larger = distances * np.exp(rng.exponential(1, 16) * (rng.random(16) < 0.2))
            assert rules.verdict(series_of(larger), False).failed
    assert 10 < failed < 90
