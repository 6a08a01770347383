"""lm-eval's model classes as engines."""

import sys
from importlib.util import find_spec

import pytest
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from moeval import Generate, LmEval, Score, Task, Transformers, gate
from moeval.formats.result import Outcome
from moeval.refresh import probes
from moeval.refresh.checkpoint import texts
from moeval.refresh.recording import Options, refresh
from moeval.util.errors import BadInput, EngineError, Unavailable
from unit.engines.cases import UNUSED, answer, case, checkpoint

CHOICE, MATH = Task("canary_choice", samples=16, num_fewshot=0), Task("canary_math", samples=6, max_gen_toks=12)
FLOAT32 = {"dtype": "float32"}


@register_model("text-only-for-tests")
class TextOnly(LM):
    def loglikelihood(self, requests):
        return [(-1.0 if request.args[1] == " C" else -2.0, False) for request in requests]

    def loglikelihood_rolling(self, requests):
        raise NotImplementedError

    def generate_until(self, requests):
        raise NotImplementedError


@register_model("importing-for-tests")
class Importing(TextOnly):
    def __init__(self):
        try:
            from an_engine import LLM
        except Exception as error:
            raise ModuleNotFoundError("please install an_engine") from error

        self.llm = LLM()


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probes, "TOKENS", 6)  # each costs lm-eval a prefill
        for name, value in {"TOKENS": 2, "_FEWEST": 2, "_EACH_EXPERT": 1}.items():
            patch.setattr(texts, name, value)
        refresh(case(Transformers(**FLOAT32), folder, CHOICE), Options(longest_probe=256))
    return folder


def test_hf_passes_the_reference_reference_with_drift_in_prefill(references):
    result = gate.check(case(LmEval("hf", batch_size=32, **FLOAT32), references, CHOICE))
    task = result.tasks[CHOICE.name]
    assert (result.outcome, task.changes) == (Outcome.PASS, [])
    assert [(finding.path, finding.distance < 1e-4) for finding in task.drift] == [("prefill", True)]
    assert any("not checked in decode" in note for note in task.notes)
    assert any("long probes were skipped: the engine would read a whole prompt again" in note for note in task.notes)


def test_hf_with_one_expert_too_few_fails(references, tmp_path):
    from transformers import AutoConfig

    for file in checkpoint().folder.iterdir():
        if file.name != "config.json":
            (tmp_path / file.name).symlink_to(file)
    AutoConfig.from_pretrained(checkpoint().folder, top_k_experts=3).save_pretrained(tmp_path)
    result = gate.check(case(LmEval("hf", pretrained=str(tmp_path), batch_size=32, **FLOAT32), references, CHOICE))
    assert (result.outcome, result.tasks[CHOICE.name].drift[0].failed) == (Outcome.REGRESSION, True)


def test_hf_generates_what_the_reference_engine_does():
    engines = (Transformers(**FLOAT32), LmEval("hf", batch_size=6, **FLOAT32))
    ours, theirs = (gate.run(case(engine, UNUSED, MATH)).tasks[MATH.name].items for engine in engines)
    assert theirs == ours
    assert {item.finish_reason for item in theirs} == {"length"}


def test_a_choice_of_several_tokens_is_summed():
    request = Score((2, 40, 41), (50, 51, 52))
    [ours], [theirs] = answer(Transformers(**FLOAT32), request), answer(LmEval("hf", **FLOAT32), request)
    assert sum(theirs.logprobs) == pytest.approx(sum(ours.logprobs), abs=1e-3)


def test_a_prompt_that_lm_eval_would_change_or_cut_is_refused():
    with pytest.raises(BadInput, match="other tokens"):
        answer(LmEval("hf"), Generate((40, 41), 2))  # it would add BOS
    with pytest.raises(BadInput, match="the engine holds 16"):
        gate.run(case(LmEval("hf", max_length=16)))


def test_a_class_that_takes_only_text_runs_what_it_can(references):
    engine = LmEval("text-only-for-tests", **FLOAT32)
    [task] = gate.run(case(engine, UNUSED, CHOICE)).tasks.values()
    assert {tuple(item.choices) for item in task.items} == {(-2, -2, -1, -2)}
    with pytest.raises(EngineError, match="cannot generate text"):
        gate.run(case(engine, UNUSED, MATH))
    with pytest.raises(EngineError, match="drift probes"):
        gate.check(case(engine, references, CHOICE))


@pytest.mark.parametrize("name", ["importing-for-tests", "vllm", "sglang", "trtllm"])
def test_a_package_that_is_not_installed_is_a_skip(name):
    if find_spec(name):
        pytest.skip(f"{name} is installed")
    with pytest.raises(Unavailable, match="cannot be loaded here"):
        answer(LmEval(name))


@pytest.mark.parametrize(
    "source",
    [
        "raise ImportError('undefined symbol')",
        "import its_missing_kernels",
        "def LLM(): import its_missing_kernels",
        "raise OSError('libcuda.so: bad ELF header')",
    ],
)
def test_a_broken_package_is_an_error(source, tmp_path, monkeypatch):
    (tmp_path / "an_engine.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with pytest.raises(EngineError, match="broken"):
            answer(LmEval("importing-for-tests"))
    finally:
        sys.modules.pop("an_engine", None)


def test_bad_settings_are_named():
    with pytest.raises(BadInput, match="did you mean 'vllm'"):
        answer(LmEval("vlm"))
    with pytest.raises(BadInput, match="through the environment"):
        LmEval("local-completions", api_key="secret")
