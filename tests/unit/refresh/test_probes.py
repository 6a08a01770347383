from types import SimpleNamespace

import pytest

from moeval import Stack, Task, gate
from moeval.case import Case
from moeval.engines.trusted.tracing import Trace
from moeval.models import Model
from moeval.references import from_night, probes
from moeval.references.evidence import Distances, Evidence
from moeval.report import text
from moeval.report.progress import silent
from unit.verdict import builders

ROW = ("canary", "--task", "canary_choice", "--samples", "4")


def recorded(repository):
    [file] = repository.glob("references/evidence/*/*[0-9a-f].json")
    return Evidence.model_validate_json(file.read_bytes()).drift


def test_a_spare_prompt_becomes_a_probe_if_it_reaches_a_new_expert_and_the_rest_are_named(monkeypatch):
    def trace(_, prompts, *__):
        return [Trace([], [], [], [], experts={(0, expert) for expert in prompt}) for prompt in prompts]

    monkeypatch.setattr(probes.tracing, "trace", trace)
    monkeypatch.setattr(probes.tracing, "all_experts", lambda _: {(0, expert) for expert in range(4)})
    first, *spares = (SimpleNamespace(requests=[SimpleNamespace(prompt=p)]) for p in [(0,), (0,), (0, 2), (2,)])
    traced, coverage = probes._trace_for_coverage(SimpleNamespace(max_length=99), [first], spares, "", silent)
    assert [question for question, _ in traced] == [first, spares[1]]
    assert text.coverage(coverage) == "reach 2 of 4 (layer, expert) pairs; never (0, 1), (0, 3)"


def test_where_float32_does_not_fit_refresh_says_so_and_uses_the_checkpoints_precision(
    repository, refresh, monkeypatch
):
    monkeypatch.setattr(probes, "psutil", SimpleNamespace(virtual_memory=lambda: SimpleNamespace(available=2**24)))
    assert "float32 does not fit" in refresh(*ROW, "--set", "device=cpu").output
    assert (recorded(repository).dtype, recorded(repository).healthy_unrounded) == ("bfloat16", None)


def test_a_self_recorded_row_keeps_the_distance_for_unrounded_logits(repository, refresh):
    assert "with unrounded logits" in refresh(*ROW).output
    before = recorded(repository).healthy_unrounded
    refresh(*ROW, "--engine", "stack")
    assert recorded(repository).healthy_unrounded == pytest.approx(before)
    result = gate.check(Case(Model(name="canary"), Stack(), (Task("canary_choice"),), checks=("drift",)))
    assert result.outcome == "PASS"
    assert result.tasks["canary_choice"].drift[0].healthy == pytest.approx(before)


@pytest.mark.parametrize(("unrounded", "given", "kept"), [(True, None, 0.001), (True, 0.05, 0.05), (False, None, None)])
def test_a_row_taken_from_a_night_asks_for_unrounded_logits_only_if_the_night_had_them(unrounded, given, kept):
    probe = builders.probes().probes[0].model_copy(update={"unrounded": Distances(healthy=0.001)})
    reading = builders.readings(builders.moved())[0].model_copy(update={"unrounded": unrounded})
    assert from_night._as_read(probe, [reading], given).unrounded == (kept and Distances(healthy=kept))
