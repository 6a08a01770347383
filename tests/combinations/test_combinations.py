"""Each combination in the census, on a tiny model: refresh records a row, a healthy engine passes and a fault fails.

`make coverage` runs them all, and benchmarks/coverage.py counts what they record. `make slow` runs a few.
"""

import functools
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import every_model
import tiny_drafters
import tiny_models
import tiny_tokenizer
from combinations import census, heads, weights
from moestack.runtime.drafting import ByHead
from moeval import Stack, Task, Transformers, gate
from moeval.engines.checkpoint import Model
from moeval.engines.transformers import changes, mistakes
from moeval.gate.case import Case
from moeval.refresh import recording
from moeval.refresh.replacing import Options

NO_REFERENCE = {
    **dict.fromkeys(["kimi_k3", "deepseek_v41"], "transformers lacks the architecture"),
    "diffusion_gemma": "the model does not predict the next token",
}
NOT_IN_THE_STACK = ("qwen4_exp", "glm5_next")
IN_MAKE_SLOW = ("nemotron_h+modelopt_mixed+fp8+mtp", "gpt_oss+mxfp4+bf16+eagle3", "llama4+fp8_tensor+fp8+none")
ROUTED_SCALE = 4
ROUTED_SCALE_IN_FP4 = 16  # 4-bit activations can move a random model nearly as far as a factor of 4 does
TOO_NOISY = ("gpt_oss+nvfp4+bf16+none", "gpt_oss+nvfp4+fp8+none", "step3p7+nvfp4+fp8+none")
# Layers then adjust the residual stream, as trained ones do. If they replace it, 4-bit rounding hides any fault.
EMBEDDING_GAIN = 16
TASK = Task("canary_choice", num_fewshot=0)
DRAFTS = {"max_draft_len": 2}


def why_untested(combination):
    model_type, stored, _, speculation = combination
    if model_type in NO_REFERENCE:
        return NO_REFERENCE[model_type]
    if not weights.can_write(model_type, stored):
        return f"no test writes `{model_type}` in {stored}"
    if speculation == "mtp" and model_type not in heads.LAYOUTS:
        return "no engine here drafts with this architecture's MTP head"
    if speculation not in ("none", "mtp", "eagle3"):
        return f"no engine here drafts with {speculation}"
    if speculation != "none" and (lacking := why_not_on_the_stack(combination)):
        return f"only the stack drafts here, and {lacking}"
    return None


def why_not_on_the_stack(combination):
    if combination.model_type in NOT_IN_THE_STACK:
        return "the stack lacks the architecture"
    return "the stack has no NVFP4 cache" if combination.cache == "nvfp4" else None


def marked():
    for each in census.combinations():
        marks = [pytest.mark.slow if str(each) in IN_MAKE_SLOW else pytest.mark.nightly]
        if str(each) in TOO_NOISY:
            reason = "the tiny model's noise floor at 4 bits hides the fault"
            marks.append(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
        yield pytest.param(each, id=str(each), marks=marks)


@pytest.fixture(autouse=True)
def few_short_probes(monkeypatch):
    for name, value in {"TOKENS": 16, "LEAST_PROBES": 12, "_POOL": 24, "_ROUNDS": 0}.items():
        monkeypatch.setattr(f"moeval.refresh.probes.{name}", value)
    monkeypatch.setattr("moeval.refresh.checkpoint.sharing.found_or_recorded", lambda *_: None)


@pytest.fixture(autouse=True)
def drafts_that_are_often_right(monkeypatch):
    """An untrained head's are all rejected, and then no probe would read a draft's row or keep its cache."""
    propose = ByHead.propose

    def mended(sequence, drafts):
        right = sequence.request.forced[len(sequence.chosen_tokens) :]
        return [*right[: len(sequence.tokens) % 3], *drafts[len(sequence.tokens) % 3 :]][: len(drafts)]

    monkeypatch.setattr(ByHead, "propose", lambda *given: {s: mended(s, own) for s, own in propose(*given).items()})


@pytest.mark.parametrize("combination", list(marked()))
def test_it_passes_and_fails_with_a_fault(combination, record_property):
    if reason := why_untested(combination):
        pytest.skip(reason)
    case = recorded(*combination[:3])
    if reason := why_not_on_the_stack(combination):
        record_property("reason", reason)
        healthy, faulty = case, replace(case, engine=WithFault(**case.engine.settings))
    else:
        healthy = replace(case, engine=stack(case.engine.settings, combination.speculation))
        scale = ROUTED_SCALE_IN_FP4 if "fp4" in combination[1] else ROUTED_SCALE
        faulty = replace(healthy, fault=f"routed_scale={scale}")
    for name, each, outcome in (("healthy", healthy, "PASS"), ("faulty", faulty, "REGRESSION")):
        result = gate.check(each)
        drift = result.tasks[TASK.name].drift
        ratios = [round(finding.ratio, 2) for finding in drift]
        assert result.outcome == outcome, (ratios, result.tasks[TASK.name].notes)
        assert [finding.failed for finding in drift] == [each is faulty] * 2, ratios
        drafted, accepted = (result.engine.counters.get(name, 0) for name in ("draft_tokens", "probe_drafts"))
        assert (0 < accepted < drafted) == (combination.speculation != "none")
        record_property(name, max(ratios) if each is healthy else min(ratios))
    record_property("engine", result.engine.name)
    record_property("device", result.engine.device)
    record_property("torch", version("torch").partition("+")[0])


def stack(reference_settings, speculation):
    settings = dict(reference_settings, device=tiny_models.DEVICE, max_batch_size=16, max_num_tokens=256)
    settings["kv_cache_config"] = {"max_tokens": 2048}
    if settings.pop("kv_cache_quant_algo", None):
        settings["kv_cache_config"]["dtype"] = "fp8"
    if tiny_models.DEVICE == "cuda":
        settings |= {"moe_backend": "triton", "cuda_graph_config": False}
    if speculation == "mtp":
        settings["speculative_config"] = tiny_drafters.MTP | DRAFTS
    elif speculation == "eagle3":
        layers = {"eagle3_layers_to_capture": (0, 0, 1)}
        settings["speculative_config"] = tiny_drafters.RandomEagle3().settings | DRAFTS | layers
    return Stack(**settings)


class WithFault(Transformers):
    @contextmanager
    def open(self, checkpoint, **_):
        with super().open(checkpoint) as session, changes.applied(mistakes._routed_scale(session.model, ROUTED_SCALE)):
            yield session


@functools.cache
def recorded(model_type, stored, cache):
    folder, settings = Path(tempfile.mkdtemp()), {"dtype": "bfloat16", "device": "cpu"}
    source = _source(model_type, quantised_head=stored == "fp8_block")
    declared = cache == "fp8" and stored in weights.WITH_CACHE_SCALES
    path = weights.written(model_type, stored, source, folder / "model", cache="own" if declared else None)
    if stored in weights.ASKED:
        settings["quant_algo"] = weights.ASKED[stored]
    if cache != "bf16" and not declared:
        settings["kv_cache_quant_algo"] = cache.upper()
    model = Model(name="tiny", path=path, tokenizer=tiny_tokenizer.folder())
    case = Case(model, Transformers(**settings), (TASK,), references=folder / "references", checks=("drift",))
    [row] = recording.refresh(case, Options(probes_only=True))
    assert bool(row.key.precision.quant_algo) == (stored != "bf16")
    assert (row.key.precision.kv_cache_quant_algo or "bf16").lower() == cache
    return case


@functools.cache
def _source(model_type, *, quantised_head):
    """It has its MTP head whether or not the engine drafts, as the published checkpoint has."""
    saved, model = every_model.saved(model_type, 96)
    folder = shutil.copytree(saved, Path(tempfile.mkdtemp()) / "source")
    [file] = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    embedding = model.get_input_embeddings().weight
    if embedding is not (model.get_output_embeddings() or model.language_model.get_output_embeddings()).weight:
        next(tensor for tensor in tensors.values() if tensor.equal(embedding)).mul_(EMBEDDING_GAIN)
    save_file(tensors, file, {"format": "pt"})
    if model_type in heads.LAYOUTS:
        heads.add_mtp(model_type, folder, quantised=quantised_head)
    return folder
