"""Granite on llama.cpp's real server. LLAMA_SERVER names the program; MMLU comes from MOEVAL_DATA or the hub."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from moeval import MMLU, AccuracySuite, Generate, Score, Server
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.report.terminal import render
from moeval.util.errors import EngineError

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROGRAM = os.environ.get("LLAMA_SERVER")
THREADS = os.environ.get("OMP_NUM_THREADS", "-1")

pytestmark = pytest.mark.skipif(not PROGRAM, reason="set LLAMA_SERVER to llama.cpp's llama-server")


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint(Model(name=GRANITE))


@pytest.fixture(scope="module")
def llama(checkpoint, tmp_path_factory):
    gguf = tmp_path_factory.mktemp("llama") / "granite.gguf"
    subprocess.run([sys.executable, Path(__file__).with_name("granite_gguf.py"), checkpoint.folder, gguf], check=True)

    def server(*extra, context=4096):
        command = [PROGRAM, "--model", gguf, "--host", "127.0.0.1", "--port", "{port}", "--offline", *extra]
        command += ["--ctx-size", context, "--threads", THREADS, "--parallel", 1, "--cache-ram", 0]
        # This build lacks vector instructions, so attention is fastest through BLAS. A long prompt still takes minutes.
        command += ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
        return Server(command=command, concurrency=1, timeout=3600, log=gguf.with_suffix(".log"))

    yield server
    gguf.unlink()


def test_its_quirks_are_met(llama, checkpoint, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "a-test-key")
    monkeypatch.setenv("MOEVAL_API_KEY", "a-test-key")

    def tokens(text):
        return tuple(checkpoint.tokenizer.encode(text))

    chat = tokens(
        "<|start_of_role|>user<|end_of_role|>Say only OK<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
    )
    foxes = tokens(" \N{FOX FACE}\N{FOX FACE} ok" * 2)
    with llama(context=256).open(checkpoint) as session:
        assert session.drift_paths == ("decode",)
        counting, past_the_end, split = session.answer(
            [
                Generate(tokens("1, 2, 3,"), 9, (", 6",)),
                Generate(chat, 5, ignore_eos=True),
                Score(foxes, foxes, decode=True),
            ],
            lambda count: None,
        )
        assert (counting.text, counting.finish_reason) == (" 4, 5", "stop")
        assert checkpoint.tokenizer.eos_token_id in past_the_end.tokens[:-1]
        assert 0 < len(split.unread) < len(foxes) == len(split.logprobs)
        with pytest.raises(EngineError, match="exceed_context_size_error"):
            session.answer([Generate(foxes * 20, 1)], lambda count: None)


class TestGranite(AccuracySuite):
    model = GRANITE

    def test_healthy_passes(self, gate, llama):
        result = gate.check(llama(), MMLU(samples=8))
        print(render(result), result.engine.counters, f"{result.seconds:.0f} s")
        [decode] = result.tasks["mmlu"].drift
        assert decode.phase == "decode"
        assert not decode.failed

    def test_top_7_routing_fails(self, gate, llama):
        with pytest.raises(AssertionError) as failure:
            gate.check(llama("--override-kv", "granitemoe.expert_used_count=int:7"), MMLU(), checks=["drift"])
        result = failure.value.result
        print(render(result), result.engine.counters, f"{result.seconds:.0f} s")
        assert result.exit_status == 1
        assert result.tasks["mmlu"].drift[0].failed
