"""Both canaries on a real vLLM, and canary-chat on llama.cpp at 16 bits."""

import pytest

from moeval import AccuracySuite, Task, canary
from moeval.canary import chat
from moeval.report.terminal import render
from servers import launch, qwen3_gguf


def passed_phases(gate, engine, tasks):
    result = gate.check(engine, *(Task(name, samples=128) for name in tasks))
    print(render(result), f"{result.seconds:.0f} s")
    return {drift.phase for task in result.tasks.values() for drift in task.drift if not drift.failed}


class TestCanary(AccuracySuite):
    model = canary.NAME

    @launch.needs_vllm
    def test_vllm(self, gate, tmp_path):
        engine = launch.vllm(canary.CHECKPOINT, log=tmp_path / "log")
        assert passed_phases(gate, engine, canary.TASKS) >= {"prefill", "decode"}


class TestCanaryChat(AccuracySuite):
    model = chat.NAME

    @launch.needs_vllm
    def test_vllm(self, gate, tmp_path):
        engine = launch.vllm(chat.CHECKPOINT, log=tmp_path / "log")
        assert passed_phases(gate, engine, chat.TASKS) >= {"prefill", "decode"}

    @launch.needs_llama
    @pytest.mark.parametrize("precision", ["f16", "bf16"])
    def test_llama(self, gate, tmp_path, precision):
        gguf = qwen3_gguf.convert(chat.CHECKPOINT, tmp_path / "canary-chat.gguf", precision)
        assert "decode" in passed_phases(gate, launch.llama(gguf, cache=precision, log=tmp_path / "log"), chat.TASKS)
