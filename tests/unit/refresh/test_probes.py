from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace

import numpy as np
import pytest

from moeval import Stack, Task, Transformers, gate
from moeval.canary import tasks as canary_tasks
from moeval.engines.checkpoint import Model
from moeval.engines.transformers import loading
from moeval.engines.transformers.tracing import Trace
from moeval.formats.evidence import Evidence, NoiseFloor
from moeval.gate.case import Case
from moeval.refresh import probes, self_recorded
from moeval.util.errors import BadInput, EngineError
from moeval.util.progress import silent
from moeval.util.yamlfile import read_yaml
from unit.verdict import builders

ROW = ("canary", "--task", "canary_choice", "--samples", "4")
QUICK = Case(Model(name="canary"), Stack(), (Task("canary_choice"),), checks=("drift",))
FULL = Case(Model(name="canary"), Stack(), (Task("canary_choice", samples=4),))
FP8 = "FP8_BLOCK_SCALES"


def evidence(repository):
    [file] = repository.glob("references/evidence/*/*[0-9a-f].json")
    return Evidence.model_validate_json(file.read_bytes())


def recorded(repository):
    return evidence(repository).drift


def judged(case, **changes):
    return gate.check(replace(case, **changes)).tasks["canary_choice"]


def test_a_spare_prompt_becomes_a_probe_if_it_reaches_a_new_expert(monkeypatch):
    def trace(_, prompts, *__):
        return [Trace([], experts={(0, expert) for expert in prompt}) for prompt in prompts]

    monkeypatch.setattr(probes.tracing, "trace", trace)
    monkeypatch.setattr(probes.tracing, "all_experts", lambda _: {(0, expert) for expert in range(4)})
    first, *spares = (SimpleNamespace(requests=[SimpleNamespace(prompt=p)]) for p in [(0,), (0,), (0, 2), (2,)])
    assert [probe.question for probe in probes._for_coverage(None, [first], spares, "", silent)] == [first, spares[1]]


def test_a_model_that_does_not_fit_gets_probes_alone_in_float32(repository, refresh, monkeypatch):
    refresh(*ROW)
    fitting = recorded(repository)
    (repository / "references/canary_choice.yaml").unlink()
    next(repository.glob("references/evidence/*/*.json")).unlink()
    with monkeypatch.context() as patch:
        for memory in ("free_memory", "total_memory"):
            patch.setattr(loading, memory, lambda _: 2**22)
        patch.delattr(Transformers, "open")
        with pytest.warns(UserWarning, match="does not fit"):
            output = refresh(*ROW).output
    assert "new row, probes alone" in output
    streamed = recorded(repository)
    assert (streamed.dtype, streamed.digest, streamed.coverage) == ("float32", fitting.digest, fitting.coverage)
    assert np.allclose(*([probe.logprobs for probe in each.probes] for each in (streamed, fitting)), rtol=0, atol=1e-5)
    healthy = judged(FULL)
    assert (healthy.outcome, healthy.items, healthy.paired, healthy.score.could_fail) == ("PASS", 4, None, False)
    assert any("so the score is not gated" in note for note in healthy.notes)
    assert judged(FULL, fault="shared_lost").outcome == "REGRESSION"
    assert judged(FULL, checks=("score", "paired")).outcome == "MEASURED"


@pytest.mark.slow
def test_probes_take_their_tokens_from_any_engine_and_keep_the_rows_number_and_later_its_items(repository, refresh):
    file = repository / "references/canary_choice.yaml"
    file.write_text("canary:\n  - accuracy: 80\n")
    assert refresh(*ROW, "--probes-only", "--engine", "stack").exit_code == 0
    [row], first = read_yaml(file)["canary"], recorded(repository)
    assert (row["accuracy"], row["moeval"]["source"], first.dtype) == (80, "transformers", "float32")
    assert judged(FULL).score.reference == 80

    assert [refresh(*ROW, "--engine", "stack").exit_code for _ in range(2)] == [0, 0]
    with_items = evidence(repository)
    assert (with_items.drift, len(with_items.by_id)) == (first, 4)
    assert refresh(*ROW, "--probes-only", "--engine", "server").exit_code == 0  # no server is asked
    assert (evidence(repository).items, recorded(repository)) == (with_items.items, first)
    with pytest.raises(BadInput, match=r"transformers cannot run bfloat16 \+ INT8"):
        refresh(*ROW, "--probes-only", "--engine", "server", "--set", "kv_cache_quant_algo=INT8")


@pytest.mark.slow
def test_probes_alone_of_other_weights_need_a_reason_and_drop_the_items(repository, refresh, monkeypatch):
    refresh(*ROW)
    monkeypatch.setattr("moeval.engines.checkpoint.Checkpoint.fingerprint", lambda _: "other")
    assert "the weights differ from the old row's" in refresh(*ROW, "--probes-only").output
    assert refresh(*ROW, "--probes-only", "--reason", "new weights").exit_code == 0
    assert evidence(repository).items == {}


def test_tokens_from_a_broken_engine_do_not_become_probes(repository, refresh, monkeypatch):
    monkeypatch.setattr(Stack, "open", partialmethod(Stack.open, fault="wrong_pick=1"))
    with pytest.raises(EngineError, match="the engine that generated them is broken"):
        refresh(*ROW, "--probes-only", "--engine", "stack")


def test_another_answer_key_replaces_a_row_only_with_a_reason(repository, refresh, monkeypatch):
    refresh(*ROW)
    splits = canary_tasks.splits("canary_choice")
    edited = splits | {"test": [doc | {"answer": (doc["answer"] + 1) % 4} for doc in splits["test"]]}
    monkeypatch.setattr(canary_tasks, "splits", lambda _: edited)
    assert "4 of its items have other gold answers" in refresh(*ROW).output
    assert refresh(*ROW, "--reason", "a corrected key").exit_code == 0


def test_an_engine_that_cannot_be_asked_the_old_probes_needs_a_reason_to_replace_them(repository, refresh, monkeypatch):
    refresh(*ROW, "--probes-only")
    splits = canary_tasks.splits("canary_choice")
    monkeypatch.setattr(canary_tasks, "splits", lambda _: splits | {"train": splits["train"][::-1]})
    assert "it has not scored the old row's probes" in refresh(*ROW, "--engine", "stack").output


def test_an_unwritable_folder_is_noticed_before_anything_runs(repository, refresh, monkeypatch):
    (repository / "references/evidence").write_text("a file, where a folder is needed")
    monkeypatch.delattr(Transformers, "open")
    with pytest.raises(BadInput, match="cannot write"):
        refresh(*ROW)


def test_an_fp8_rows_reference_has_the_quantised_weights_and_its_floor_only_the_engines_rounding(repository, refresh):
    exact = ("--set", "dtype=float32", "--set", f"quant_algo={FP8}", "--probes-only")
    assert "quantising moves them by" in refresh(*ROW, *exact).output
    stored = recorded(repository)
    own, other = (
        np.mean([floor(p).floor_top_k for p in stored.probes]) for floor in (lambda p: p, lambda p: p.other_recipe)
    )
    assert stored.quantised.cost > 0
    assert other > 1.5 * own

    stack = Stack(dtype="float32", quant_algo=FP8)
    known = judged(QUICK, engine=stack)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("moeval.engines.stack.session.RECIPES", {})
        unknown = judged(QUICK, engine=stack)
    said = [any("spread between quantisers" in note for note in result.notes) for result in (known, unknown)]
    assert (known.outcome, unknown.outcome, said) == ("PASS", "PASS", [False, True])
    assert unknown.drift[0].ratio < known.drift[0].ratio


@pytest.mark.parametrize("floor", [(), ("--healthy-distance", "0.004")])
def test_a_self_recorded_row_gets_every_rule(repository, refresh, floor):
    if not floor:
        refresh(*ROW)
    assert refresh(*ROW, "--engine", "stack", *floor).exit_code == 0
    assert all(probe.top and probe.floor_log_odds and probe.floor_top_k for probe in recorded(repository).probes)
    assert judged(QUICK).outcome == "PASS"
    assert [finding.tail_failed for finding in judged(QUICK, fault="wrong_pick=2").drift] == [False, True]


def test_a_self_recorded_row_keeps_the_floor_for_float32_logits(repository, refresh):
    assert "with float32 logits" in refresh(*ROW).output
    before = recorded(repository).mean_float32_floor
    refresh(*ROW, "--engine", "stack")
    assert recorded(repository).mean_float32_floor == pytest.approx(before)
    assert judged(QUICK).outcome == "PASS"


@pytest.mark.parametrize(("unrounded", "given", "kept"), [(True, None, 0.001), (True, 0.05, 0.05), (False, None, None)])
def test_a_row_taken_from_a_night_asks_for_float32_logits_only_if_the_night_had_them(unrounded, given, kept):
    before = builders.probes()
    finer = [probe.model_copy(update={"float32_floor": NoiseFloor(floor_logprob=0.001)}) for probe in before.probes]
    token_logprobs = [
        scored.model_copy(update={"float32_logits": unrounded}) for scored in builders.token_logprobs(builders.moved())
    ]
    after = self_recorded.rescored(before.model_copy(update={"probes": finer}), token_logprobs, "bfloat16", given)
    assert after.mean_float32_floor == (kept and pytest.approx(kept))
