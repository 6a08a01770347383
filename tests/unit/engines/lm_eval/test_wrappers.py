"""lm-eval's own classes for TensorRT-LLM and SGLang, around stand-ins for the engines."""

import importlib
import shutil
from types import SimpleNamespace

import pytest
import torch

from moeval import Generate, LmEval, Score
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.util.errors import BadInput, EngineError, Unavailable
from unit.engines.cases import answer, checkpoint

CONTEXT = 32768


class Engine:
    def __init__(self, **arguments):
        self.arguments = arguments
        self.tokenizer_manager = SimpleNamespace(tokenizer=checkpoint().tokenizer)

    def generate(self, inputs, **how):
        return [SimpleNamespace(outputs=[SimpleNamespace(text="12")]) for _ in inputs]


def run_out_of_memory(*arguments, **how):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.fixture
def install(monkeypatch):
    def install(name, **imported):
        wrapper = importlib.import_module(f"lm_eval.models.{name}_causallms")
        for key, value in {"find_spec": lambda package: True, **imported}.items():
            monkeypatch.setattr(wrapper, key, value, raising=False)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    install("trtllm", LLM=Engine, KvCacheConfig=dict, SamplingParams=dict)
    install("sglang", sgl=SimpleNamespace(Engine=Engine))
    return install


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    from transformers import AutoConfig

    folder = tmp_path_factory.mktemp("long")
    for file in checkpoint().folder.glob("token*"):
        shutil.copy(file, folder)
    AutoConfig.from_pretrained(checkpoint().folder, max_position_embeddings=CONTEXT).save_pretrained(folder)
    return Checkpoint(Model(name="long", path=folder))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("trtllm", {"moe_backend": "CUTLASS", "moe_expert_parallel_size": 2}, "'moe_backend', 'moe_expert_parallel"),
        ("trtllm", {"tensor_paralel_size": 2}, "did you mean 'tensor_parallel_size'"),
        ("trtllm", {"max_beam_width": 4}, "ignore 'max_beam_width'"),
        ("trtllm", {"pretrained": "org/model"}, "it takes `model`"),
        ("local-completions", {"moe_backend": "triton"}, "ignore 'moe_backend'"),
    ],
)
def test_a_keyword_that_the_class_would_drop_is_refused(install, name, settings, message):
    with pytest.raises(BadInput, match=message):
        answer(LmEval(name, **settings))


def test_trtllm_gets_the_checkpoint_and_generates(install):
    prompt = tuple(checkpoint().tokenizer.encode("1 + 1"))
    with LmEval("trtllm", tensor_parallel_size=2).open(checkpoint()) as session:
        given = session.model.llm.arguments
        assert (given["model"], given["tensor_parallel_size"]) == (str(checkpoint().folder), 2)
        assert session.answer([Generate(prompt, 8)], lambda count: None)[0].text == "12"


def test_trtllm_is_not_asked_to_score(install):
    with pytest.raises(BadInput, match=r"one row off.*trtllm-serve"):
        answer(LmEval("trtllm"), Score((2, 40), (50,)))


@pytest.mark.parametrize(
    ("name", "settings", "length"),
    [
        ("trtllm", {}, CONTEXT - 512),
        ("trtllm", {"max_input_len": 100}, 100),
        ("sglang", {}, CONTEXT),
        ("sglang", {"max_model_len": 100}, 100),
        ("sglang", {"context_length": 100}, 100),
    ],
)
def test_the_length_is_the_models_unless_it_is_given(install, long_context, name, settings, length):
    with LmEval(name, **settings).open(long_context) as session:
        assert session.max_length == length


@pytest.mark.parametrize("settings", [{}, {"trust_remote_code": True}, {"moe_runner_backend": "triton"}])
def test_sglang_gets_its_keywords_and_runs_remote_code_only_on_request(install, settings):
    with LmEval("sglang", **settings).open(checkpoint()) as session:
        assert session.model.model.arguments.items() >= ({"trust_remote_code": False} | settings).items()


def test_an_engine_that_is_installed_and_then_fails_is_an_error(install, monkeypatch):
    def failure(engine, *requests):
        with pytest.raises(EngineError) as raised:
            answer(engine, *requests)
        assert not isinstance(raised.value, Unavailable)
        return str(raised.value)

    monkeypatch.setattr(Engine, "generate", run_out_of_memory)
    assert "out of memory" in failure(LmEval("trtllm"), Generate(tuple(checkpoint().tokenizer.encode("1")), 8))
    install("trtllm", LLM=run_out_of_memory)
    assert "out of memory" in failure(LmEval("trtllm"))
    monkeypatch.delattr("lm_eval.models.sglang_causallms.sgl")  # as when its import fails, which lm-eval passes over
    assert "broken installation" in failure(LmEval("sglang"))
